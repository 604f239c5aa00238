"""The maths of each optimizer. A rule knows nothing of bytes or devices."""

from __future__ import annotations

from leanadam.rules.adam import ADAM, RmsScaled
from leanadam.rules.base import Hyperparameters, Rule
from leanadam.rules.factored import AdamFactored
from leanadam.rules.lion import Lion
from leanadam.rules.muon import Muon

RULES: dict[str, Rule] = {rule.name: rule for rule in (ADAM, RmsScaled(), Lion(), Muon(), AdamFactored())}

__all__ = ["RULES", "Hyperparameters", "Rule"]
