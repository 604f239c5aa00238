import re

import pytest
import torch

import leanadam
import leanadam_hf
from support.training import ROOT, train

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_table_of_variants_is_the_librarys():
    rows = re.findall(r"^\| `([a-z_0-9]+)` \| `([A-Z]\w+)` \|", (ROOT / "docs/options.md").read_text(), re.MULTILINE)
    assert rows == [(name, each.config.optimizer_class.__name__) for name, each in leanadam.VARIANTS.items()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_run(page, tmp_path, monkeypatch):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists(), target

    monkeypatch.chdir(tmp_path)
    model = torch.nn.Linear(64, 64)
    names = {"leanadam": leanadam, "model": model, "theirs": train(torch.optim.AdamW(model.parameters()), 1)}
    try:
        for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(example, names)
    finally:
        leanadam_hf.unregister()
