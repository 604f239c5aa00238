"""The core's shape, as docs/architecture.md gives it."""

import ast
import re

from support.training import ROOT

CORE = ROOT / "core/leanadam"


def layers():
    """From the table on that page, the highest first."""
    text = (ROOT / "docs/architecture.md").read_text()
    table = text[text.index("| Layer |") :].split("\n\n")[0]
    return [re.findall(r"`(\w+)(?:/|\.py)`", row.split("|")[1]) for row in table.splitlines()[2:]]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        names = [each.name for each in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
        for name in (f"{node.module}.{each}" for each in names) if isinstance(node, ast.ImportFrom) else names:
            if name.startswith("leanadam."):
                yield name.split(".")[1]


def test_imports_go_only_down_the_layers():
    depth = {part: number for number, parts in enumerate(layers()) for part in parts}
    paths = [path for path in CORE.rglob("*.py") if path.parent != CORE or not path.name.startswith("__")]
    parts = {path: path.relative_to(CORE).parts[0].removesuffix(".py") for path in paths}
    assert set(parts.values()) == set(depth)
    upwards = [
        (path, other) for path in paths for other in imported_parts(path) if depth.get(other, 99) < depth[parts[path]]
    ]
    assert not upwards


def test_one_file_reads_the_call_stack():
    readers = [
        path
        for path in CORE.rglob("*.py")
        if re.search(r"_getframe|f_back|inspect\.(stack|currentframe)", path.read_text())
    ]
    assert readers == [CORE / "state/callers.py"]


def test_the_core_scans_no_heap_and_only_the_engines_have_the_stack_read():
    sources = {path.relative_to(CORE).as_posix(): path.read_text() for path in CORE.rglob("*.py")}
    assert not [name for name, text in sources.items() if re.search(r"\bgc\.get_|from gc\b", text)]
    assert [name for name, text in sources.items() if "frames_of" in text] == ["state/callers.py"]
