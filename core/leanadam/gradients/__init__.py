"""Where a step's gradients come from: `.grad`, or what was taken from it during the backward pass."""

from __future__ import annotations

from leanadam.gradients.keep import GradientSource, GradOf, is_capturing, refuse_gradient
from leanadam.gradients.offload import Offload
from leanadam.gradients.release import Release

SOURCES: dict[str, type[GradientSource]] = {"keep": GradientSource, "offload": Offload, "release": Release}

__all__ = ["SOURCES", "GradOf", "GradientSource", "is_capturing", "refuse_gradient"]
