"""A stage between a rule and the weights that needs whole tensors, as an orthogonalisation does.

A rule that has one runs twice in a step. First it *proposes*: it writes its direction to scratch, and changes nothing
else. The transform then rewrites that scratch. Last the rule *commits*: it updates its state as any rule does, and the
weights move along the transformed direction. So whatever fails before the commit, nothing has changed.
"""

from __future__ import annotations

import abc
import copy
import functools

import torch
from torch import Tensor

from leanadam.rules.base import Hyperparameters, Rule

DIRECTION_DTYPE = torch.bfloat16


class Transform(abc.ABC):
    """It works on *units*: a whole tensor, or each of those in a stack. Equal transforms must compare equal."""

    @abc.abstractmethod
    def unit_of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The last dimensions of a parameter's shape, which make one unit. Raises ValueError if it has no such."""

    @abc.abstractmethod
    def apply(self, units: Tensor) -> None:
        """In place, on finite units that are stacked along a first dimension."""

    @abc.abstractmethod
    def scratch_bytes(self, unit: tuple[int, ...]) -> int:
        """The most that `apply` takes for each unit."""


class TransformedRule(Rule):
    """An element of its direction that is not finite is zero to the transform, and makes its own weight NaN."""

    needs_whole_tensors = True
    stage = "commit"

    @abc.abstractmethod
    def transform(self, h: Hyperparameters) -> Transform: ...

    @functools.cached_property
    def proposal(self) -> Rule:
        """The rule in its first stage, where the weights that it moves are the scratch."""
        proposal = copy.copy(self)
        vars(proposal).update(stage="propose", kernel=f"{self.kernel}_proposal")
        return proposal
