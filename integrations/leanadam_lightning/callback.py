"""A `Callback` that both of Lightning's packages take for their own."""

from __future__ import annotations

from typing import TYPE_CHECKING

from leanadam_lightning.packages import INSTALLED

if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", tuple(package.Callback for package in INSTALLED), {})

__all__ = ["Callback"]
