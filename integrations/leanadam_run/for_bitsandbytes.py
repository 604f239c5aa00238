"""The classes of `leanadam_bnb.optim`, with the options of `leanadam run`."""

from __future__ import annotations

import functools
from typing import Any

import leanadam
from leanadam_bnb import optim
from leanadam_run.stand_in import StandIn, taken_over


def _stand_in(base: Any) -> type:
    @functools.wraps(base.__init__)  # trainers read the signature to see what they may pass
    def construct(self: Any, *arguments: Any, **keywords: Any) -> None:
        base.__init__(self, *arguments, **taken_over(keywords))

    return type(
        base.__name__, (StandIn, base), {"__init__": construct, "__module__": __name__, "__doc__": base.__doc__}
    )


_EXPORTED = {name: getattr(optim, name) for name in optim.__all__}
STAND_INS = {name: _stand_in(base) for name, base in _EXPORTED.items() if issubclass(base, leanadam.Optimizer)}
globals().update(STAND_INS)  # where pickle looks for them
