"""Text for the recipes, from files as people save them."""

from __future__ import annotations

import codecs
import re
from pathlib import Path
from pydoc_data.topics import topics


def read_lines(path: Path) -> list[str]:
    """UTF-8 or UTF-16, with any line ends. Blank lines are kept, as empty ones."""
    try:
        data = path.expanduser().read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise SystemExit(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 or UTF-16 text (at byte {error.start}): save it as UTF-8.") from error
    if "\0" in text:
        raise SystemExit(f"{path} is not text, or is UTF-16 with no byte order mark: save it as UTF-8.")
    return [line.rstrip() for line in re.split(r"\r*\n|\r", text)]


def read_text(path: Path | None) -> str:
    """The file, or else Python's own reference manual, without blank lines."""
    # The topics repeat one another, which would put held-out lines into the training set.
    lines = read_lines(path) if path else dict.fromkeys("\n".join(topics.values()).splitlines())
    return "\n".join(line.rstrip() for line in lines if line.strip())
