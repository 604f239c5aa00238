"""Checkpoints: their entries, conversion between formats, export and loading. `docs/formats.md` is the contract."""
