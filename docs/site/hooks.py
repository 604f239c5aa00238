"""Makes links that work in the repository work on the site: the README is its home, and linked sources get a page."""

from __future__ import annotations

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[2]
_SOURCE_LINK = re.compile(r"\]\(\.\./([^)]+)\)")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    sources = {path for page in files.documentation_pages() for path in _SOURCE_LINK.findall(page.content_string)}
    for path in sorted(sources):
        source = _ROOT / path
        listing = f"````{source.suffix[1:]}\n{source.read_text(encoding='utf-8')}````\n"
        files.append(File.generated(config, f"source/{path}.md", content=f"# {path}\n\n{listing}"))
    readme = (_ROOT / "README.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    return _SOURCE_LINK.sub(r"](source/\1.md)", markdown)
