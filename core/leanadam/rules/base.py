"""What a rule is: its keys in a parameter group, its buffers, its scalars and its maths."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

from torch import Tensor

from leanadam.formats.buffers import Buffers

Hyperparameters = SimpleNamespace
"""A group's checked values, by its rule's keys."""

DECAY, STEP_SIZE, MOVES_WEIGHTS = range(3)
"""The places of the scalars that every rule starts with."""
SQUARE_GAIN, SQUARE_DECAY = 3, 4
"""Of the next two, for a rule with a `Factored` buffer. Before its update, each factor is multiplied by the decay, and
gains its sum of `(grad * gain) ** 2`."""


class Rule(abc.ABC):
    """A rule gives a direction, and the step is then `weights * decay - direction * step_size`.

    Each of its operations rounds once, with no fused multiply-add, so that a kernel can match it bit for bit.
    """

    name: ClassVar[str]
    """The value of a group's `rule`."""
    kernel: ClassVar[str]
    """The name of its update in the backends. Rules that differ only in their scalars share one."""
    keys: ClassVar[tuple[str, ...]]
    """Never added to once released: `torch.distributed.checkpoint` needs each key to be in the file."""
    buffers: ClassVar[Buffers]
    ScalarRow: ClassVar[Any]
    """A NamedTuple of the numbers in one parameter's step, in the order that kernels take them."""
    momentum_beta: ClassVar[int]
    """Which of `betas` the momentum decays by."""
    needs_whole_tensors: ClassVar[bool] = False
    """Whether its step on a flattened model would differ from its steps on the model's tensors."""
    is_elementwise: ClassVar[bool] = False
    """Whether its step of a tile needs only that tile and the scalars, so that the monitor can follow a few tiles."""
    least_rms: ClassVar[float | None] = None
    """If set, the step size is multiplied by the RMS of the parameter's weights, or by this if that is less."""
    approximates: ClassVar[str | None] = None
    """The rule whose hyperparameters and checkpoints it shares, if it has none of its own."""
    stage: ClassVar[Literal["whole", "propose", "commit"]] = "whole"
    """The last two are those of a rule that has a transform: see `transform.py`."""

    def momentum(self, h: Hyperparameters) -> tuple[str, float]:
        """The name and the value of what the momentum decays by."""
        return f"beta{self.momentum_beta + 1}", h.betas[self.momentum_beta]

    @abc.abstractmethod
    def scalars(self, h: Hyperparameters, step: int, clip: float) -> tuple[float, ...]:
        """Of step number `step`, counted from 1, with the gradient multiplied by `clip`."""

    @abc.abstractmethod
    def update(self, weights: Tensor, grad: Tensor, moments: Sequence[Tensor], c: Any) -> tuple[Tensor, list[Tensor]]:
        """The direction and the new moments, given the `ScalarRow` `c`. It writes to none of its arguments."""

    @abc.abstractmethod
    def may_be_of(self, group: Mapping[str, Any]) -> bool:
        """Whether another library's parameter group, which names no rule, could be for this one."""

    def warn_of_format(self, state: str, h: Hyperparameters) -> None:  # noqa: B027
        """Warns if this format's rounding noise is known to change the length of the rule's steps."""

    def buffers_for(self, h: Hyperparameters) -> Buffers:
        return tuple(buffer for buffer in self.buffers if buffer.option is None or getattr(h, buffer.option))

    def keeping(self, buffers: Buffers) -> Rule:
        """What updates a parameter whose state has these, which may be others than `buffers_for` asked for."""
        return self

    def buffers_in(self, entry: Collection[Any]) -> Buffers:
        """Those of saved state, to go by its keys."""
        return tuple(
            buffer
            for buffer in self.buffers
            if buffer.option is None or any(str(key).startswith(buffer.names) for key in entry)
        )
