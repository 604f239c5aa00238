"""Parameter groups, read and checked. Schedulers and users write to groups, so this happens at every step."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from leanadam.formats import FORMATS, states_for
from leanadam.formats.coding import Storage
from leanadam.options.checks import number
from leanadam.options.table import OPTIONS
from leanadam.rules import RULES, Hyperparameters, Rule
from leanadam.rules.transform import Transform, TransformedRule
from leanadam.tensors.flat import is_flattened
from leanadam.weights import WEIGHT_MODES

Groups = Sequence[dict[str, Any]]

GROUP_KEYS = tuple(name for name, option in OPTIONS.items() if option.scope == "group")
"""Those that a group has beside its rule's."""

# torch's own groups have the first four, and wrappers copy the last.
_TOLERATED = ("foreach", "fused", "capturable", "differentiable", "process_group")

NOT_PER_GROUP = {
    **{
        name: "pass it to the optimizer"
        for name, option in OPTIONS.items()
        if option.scope == "optimizer" and name not in _TOLERATED
    },
    "use_fp16_stats": "give the group 'state'",
    "bf16_stochastic_round": "give the group 'weights'",
    "kahan_sum": "give the group 'weights'",
    "use_state_dtype": "give the group 'state'",
    "adam_betas": "give a group with rule='adam' its 'betas'",
    "adam_eps": "give a group with rule='adam' its 'eps'",
    "correct_bias": "give the group 'bias_correction'",
}


class GroupOptions(NamedTuple):
    rule: Rule
    hyperparameters: Hyperparameters
    storage: Storage
    seed: int

    @property
    def transform(self) -> Transform | None:
        return self.rule.transform(self.hyperparameters) if isinstance(self.rule, TransformedRule) else None


class Member(NamedTuple):
    """A parameter in its group."""

    param: Tensor
    group: dict[str, Any]
    group_number: int
    position: int
    """Among all the optimizer's parameters."""
    name: str | None

    @property
    def label(self) -> str:
        return self.name or f"parameter {self.position}"

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and type(error) is not RuntimeError:  # such as running out of memory
                raise
            kind, message = RuntimeError if isinstance(error, RuntimeError) else ValueError, str(error).rstrip(".")
            raise kind(f"{self.label}, of shape {tuple(self.param.shape)}: {message}.") from error


def members(groups: Groups) -> Iterator[Member]:
    """Every parameter once, even one that a group lists twice."""
    position = 0
    for number_, group in enumerate(groups):
        params, names, seen = group["params"], group.get("param_names") or (), set()
        for index, param in enumerate(params):
            if id(param) not in seen:
                seen.add(id(param))
                yield Member(
                    param, group, number_, position + index, names[index] if len(names) == len(params) else None
                )
        position += len(params)


def rule_of(group: Mapping[str, Any]) -> Rule:
    return RULES[OPTIONS["rule"].checked(group["rule"])]


def read_group(group: Mapping[str, Any]) -> GroupOptions:
    for key in ("capturable", "differentiable"):
        OPTIONS[key].checked(group.get(key) or False)
    rule = rule_of(group)
    h = Hyperparameters(**{key: OPTIONS[key].checked(group[key]) for key in rule.keys})
    state, weights, block_size, seed = (OPTIONS[key].checked(group[key]) for key in GROUP_KEYS if key != "rule")
    storage = Storage(FORMATS[state], WEIGHT_MODES.get(weights), block_size, rule.buffers_for(h))
    options = GroupOptions(rule, h, storage._replace(factors_embeddings=vars(h).get("factor_embeddings", False)), seed)
    refuse_format(options.storage, options)
    return options


def refuse_format(storage: Storage, options: GroupOptions) -> None:
    """Raises if its format can't hold its buffers, under the group's rule."""
    rule, state_format, buffer = options.rule, storage.format, storage.buffers[0]
    if state_format.name not in (fitting := states_for(buffer)):
        raise ValueError(
            f"state='{state_format.name}' can't hold the '{rule.name}' rule's state. Choose from: {', '.join(fitting)}."
        )
    state_format = fitting[state_format.name]
    name, beta = rule.momentum(options.hyperparameters)
    if beta > state_format.largest_decay(buffer):
        raise ValueError(
            f"state='{state_format.name}' takes a {name} of at most "
            f"{state_format.largest_decay(buffer)}, not {beta}: rounding noise would build up in the momentum. Use a "
            "wider format."
        )


def refuse_misplaced(group: Mapping[str, Any]) -> None:
    if not NOT_PER_GROUP.keys().isdisjoint(group):
        key = next(key for key in NOT_PER_GROUP if key in group)
        raise ValueError(f"'{key}' is not an option of a parameter group: {NOT_PER_GROUP[key]}.")


def refuse_muon_for_adam(group: Mapping[str, Any], named: Collection[str]) -> None:
    """Other libraries' Muons tell their AdamW groups by these keys. `named` are those that the group came with."""
    has_betas = "betas" in named and "rule" not in named
    if group["rule"] == "muon" and (has_betas or not group.get("use_muon", True)):
        raise ValueError(
            f"A group with {'betas' if has_betas else 'use_muon=False'} seems meant for AdamW, and would get Muon. "
            "Give it rule='adam', or else drop that key."
        )


def refuse_shapes(group: dict[str, Any]) -> None:
    """Of a new group's trainable parameters, if its rule's transform can't take one. Flat shards are refused apart."""
    if transform := read_group(group).transform:
        for member in members([group]):
            if member.param.requires_grad and not is_flattened(member.param):
                with member._replace(name=member.name or "A parameter").named_in_errors():
                    transform.unit_of(tuple(member.param.shape))


def completed(group: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a group the keys that it lacks, from `defaults` or else from the table.

    A default that is named by the group's rule and the key, such as `adam_eps`, comes before that of the key alone.
    A rule that approximates another takes that one's.
    """
    rule = RULES.get(group.setdefault("rule", defaults.get("rule", OPTIONS["rule"].default)))
    family = (rule and rule.approximates) or group["rule"]
    for key in (*(rule.keys if rule else ()), *GROUP_KEYS):
        if key not in group:
            group[key] = defaults.get(f"{family}_{key}", defaults.get(key, OPTIONS[key].default))
    return group


def tidy_group(group: dict[str, Any], new: bool = True) -> None:
    """Checks a group, and rewrites its options as the primitives that `weights_only=True` can load."""
    rule = read_group(group).rule
    if new:
        number("learning rate", group["lr"])
    for key in (*rule.keys, *GROUP_KEYS):
        if not (key == "lr" and isinstance(group[key], Tensor)):  # a scheduler updates a tensor in place
            group[key] = OPTIONS[key].checked(group[key])
