"""What becomes of gradients between the backward pass and the step. Each mode is a kind of `Stepper`."""

from __future__ import annotations

from leanadam.gradients.offload import OffloadingStepper
from leanadam.gradients.release import ReleasingStepper
from leanadam.stepper import Stepper

STEPPERS: dict[str, type[Stepper]] = {"keep": Stepper, "offload": OffloadingStepper, "release": ReleasingStepper}
