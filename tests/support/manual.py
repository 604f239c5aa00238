"""The manual's pages and their examples."""

import re

from support.training import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]


def examples(page, language="python", needs_gpu=False):
    """tests/device runs those that follow `<!-- needs a GPU -->`."""
    found = re.findall(r"^(<!-- needs a GPU -->\n)?```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)
    return [code for mark, kind, code in found if kind == language and bool(mark) == needs_gpu]


def run_examples(page, needs_gpu=False, **names):
    """In one namespace, which starts with `names`, and which is returned."""
    names["__name__"] = "__main__"
    for example in examples(page, needs_gpu=needs_gpu):
        exec(compile(example, page.name, "exec"), names)
    return names
