import re
import shlex

import pytest
import torch

import leanadam
import leanadam_hf
from benchmarks import publish
from leanadam import cli
from support.networks import batches
from support.training import ROOT, train

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_table_of_variants_is_the_librarys():
    section = (ROOT / "docs/options.md").read_text().split("## Variants")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `([a-z_0-9]+)` \| `([A-Z]\w+)` \|", section, re.MULTILINE)
    assert rows == [(name, each.config.optimizer_class.__name__) for name, each in leanadam.VARIANTS.items()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_run(page, tmp_path, monkeypatch):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles]

    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(64, 64)
    theirs = train(torch.optim.AdamW(model.parameters()), 1)
    theirs.zero_grad()
    torch.save(theirs.state_dict(), "optimizer.pt")
    names = {"leanadam": leanadam, "model": model, "theirs": theirs, "batches": batches(), "__name__": "__main__"}
    try:
        for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(example, names)
    finally:
        leanadam_hf.unregister()
    for command in re.findall(r"^leanadam ((?:plan|info|inspect|convert) .*)", text, re.MULTILINE):
        cli.main(shlex.split(command, comments=True))


@pytest.mark.parametrize("page", publish.PAGES, ids=lambda page: page.name)
def test_the_tables_are_those_of_the_measured_data(page):
    text = page.read_text(encoding="utf-8")
    assert "<!-- table:" in text
    assert publish.with_tables(text) == text
