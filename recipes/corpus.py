"""Text for the recipes, from files as people save them."""

from __future__ import annotations

import json
import re
from pathlib import Path
from pydoc_data.topics import topics


def read_lines(path: Path) -> list[str]:
    """UTF-8 or UTF-16, with or without a byte order mark, and with any line ends. Blank lines are kept."""
    try:
        data = path.expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))  # the standard library's way to tell the UTFs apart
    except OSError as error:
        raise SystemExit(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 or UTF-16 text (at byte {error.start}): save it as UTF-8.") from error
    if "\0" in text:
        raise SystemExit(f"{path} is not plain text: save it as UTF-8.")
    return [line.rstrip() for line in re.split(r"\r*\n|\r", text)]


def read_text(path: Path | None) -> str:
    """The file, or else Python's own reference manual, without blank lines."""
    # The topics repeat one another, which would put held-out lines into the training set.
    lines = read_lines(path) if path else dict.fromkeys("\n".join(topics.values()).splitlines())
    return "\n".join(line.rstrip() for line in lines if line.strip())
