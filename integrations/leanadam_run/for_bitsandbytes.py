"""The classes of `leanadam_bnb.optim`, with the options of `leanadam run`.

This file's name counts: HF's Trainer gives embeddings 32-bit state if it finds "bitsandbytes" in the text of a class.
"""

from __future__ import annotations

import functools
from typing import Any

import leanadam
from leanadam_bnb import optim
from leanadam_run.stand_in import StandIn, report_on, taken_over


def _stand_in(base: Any) -> Any:
    @functools.wraps(base.__init__)  # trainers read the signature to see what they may pass
    def construct(self: Any, *arguments: Any, **keywords: Any) -> None:
        if isinstance(self, base):
            base.__init__(self, *arguments, **taken_over(keywords))
            report_on(self, keywords)
        else:  # a subclass that has stayed the library's, and calls its parent by name
            stand_in._stock.__init__(self, *arguments, **keywords)

    namespace = {"__init__": construct, "__module__": __name__, "__doc__": base.__doc__}
    stand_in: Any = type(base.__name__, (StandIn, base), namespace)
    return stand_in


_EXPORTED = {name: getattr(optim, name) for name in optim.__all__}
STAND_INS = {name: _stand_in(base) for name, base in _EXPORTED.items() if issubclass(base, leanadam.Optimizer)}
globals().update(STAND_INS)  # where pickle looks for them
