"""The one table of options. The checks, the configs, fairseq's flags and the manual all follow it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

from leanadam.formats import FORMATS
from leanadam.formats.buffers import moment_names
from leanadam.formats.coding import LARGEST_BLOCK, SMALLEST_BLOCK
from leanadam.options import keywords
from leanadam.options.checks import flag, integer, number, one_of
from leanadam.options.overrides import read_overrides
from leanadam.rules import RULES
from leanadam.rules.muon import NS_COEFFICIENTS

Check = Callable[[str, Any], Any]
"""From an option's name and value to the value as a primitive. It raises ValueError."""


class Option(NamedTuple):
    name: str
    default: Any
    """`Adam`'s. Where it is `None`, `None` is valid."""
    scope: Literal["rule", "group", "optimizer"]
    """A group has the keys of its rule and all of scope "group", and they are saved. The others are not."""
    check: Check
    help: str
    only_with: Mapping[str, tuple[str, ...]] = {}
    """It would do nothing unless one of these options has one of these values."""

    def checked(self, value: Any) -> Any:
        return None if value is None and self.default is None else self.check(self.name, value)


def norm_limit(name: str, value: Any) -> float:
    if isinstance(value, float) and value == math.inf:  # takes the norm, and skips non-finite steps, without clipping
        return math.inf
    if (limit := number(name, value)) == 0:
        raise ValueError(f"Invalid {name}: 0 would zero every gradient. Use None or inf for no clipping.")
    return limit


def _choice(names: Any) -> Check:
    return partial(one_of, valid=get_args(names) or names)


def _number_called(label: str, least: float = 0.0) -> Check:
    """Under the name that torch's errors give it."""
    return lambda _, value: number(label, value, least)


def _betas(name: str, betas: Any) -> tuple[float, ...]:
    is_sequence = hasattr(betas, "__len__") and not isinstance(betas, str | Mapping | Set)
    if not is_sequence or getattr(betas, "ndim", 1) != 1 or len(betas) != 2:
        raise ValueError(f"Invalid betas: {betas!r}. Give two numbers, such as (0.9, 0.999).")
    return tuple(number(f"beta parameter at index {index}", betas[index], below=1.0) for index in range(2))


def _coefficients(name: str, values: Any) -> tuple[float, ...]:
    if not isinstance(values, Sequence) or isinstance(values, str) or len(values) != 3:
        raise ValueError(f"Invalid {name}: {values!r}. Give three numbers, such as {NS_COEFFICIENTS}.")
    return tuple(number(name, value, least=-math.inf) for value in values)


def _block_size(name: str, value: Any) -> int:
    if (size := integer(name, value, SMALLEST_BLOCK, LARGEST_BLOCK)) % SMALLEST_BLOCK:
        raise ValueError(f"Invalid block_size: {size}. It must be a multiple of {SMALLEST_BLOCK}.")
    return size


def _share(name: str, value: Any) -> float:
    if not 0 < (share := number(name, value)) <= 1:
        raise ValueError(f"Invalid {name}: {value}. It must be over 0, up to 1.")
    return share


def _moments(name: str, keys: Any) -> tuple[str, ...]:
    known = dict.fromkeys(moment for rule in RULES.values() for moment in moment_names(rule.buffers))
    return tuple(one_of(f"name in {name}", key, known) for key in ([keys] if isinstance(keys, str) else keys))


def _refused(remedy: str) -> Check:
    def check(name: str, value: Any) -> bool:
        if value:
            raise ValueError(f"{name}=True is not supported: {remedy}.")
        return False

    return check


def _any(name: str, value: Any) -> Any:
    return value


# fmt: off
_TABLE = (
    # A schedule that ends at zero may round to just under it, which must not stop a run.
    Option("lr", 1e-3, "rule", _number_called("learning rate", least=-math.inf), "The learning rate."),
    Option("betas", (0.9, 0.999), "rule", _betas, "How much of its past each average keeps at a step."),
    Option("eps", 1e-8, "rule", _number_called("epsilon value"), "Added to the root of the second moment."),
    Option("weight_decay", 0.0, "rule", _number_called("weight_decay value"), "The weight decay."),
    Option("amsgrad", False, "rule", flag, "Divides by the greatest second moment so far."),
    Option("maximize", False, "rule", flag, "Maximizes the objective instead of minimizing it."),
    Option("decoupled_weight_decay", False, "rule", flag, "Decays the weights apart from the gradient, as AdamW does."),
    Option("bias_correction", True, "rule", flag, "`False` sets both of Adam's corrections to 1."),
    Option("momentum", 0.95, "rule", partial(number, below=1.0), "How much of its past Muon's momentum keeps."),
    Option("nesterov", True, "rule", flag, "Mixes the gradient into Muon's momentum once more."),
    Option("ns_coefficients", NS_COEFFICIENTS, "rule", _coefficients, "The Newton-Schulz polynomial's coefficients."),
    Option("ns_steps", 5, "rule", partial(integer, least=0, greatest=99), "The Newton-Schulz iterations in a step."),
    Option("adjust_lr_fn", None, "rule", _choice(keywords.AdjustLrName),
           "How Muon's rate depends on a matrix's shape. With `match_rms_adamw`, AdamW's rates suit it."),
    Option("stacked", None, "rule", flag,
           "Whether a tensor is a stack of matrices in its last two dimensions, and not a convolution."),
    Option("transposed", False, "rule", flag, "Whether a matrix has a row for each input, and not for each output."),
    Option("factor_embeddings", False, "rule", flag,
           "Factors the second moment of the token embeddings and the head too, which otherwise keep theirs whole."),
    Option("rule", "adam", "group", _choice(RULES), "The maths, which the class sets."),
    Option("state", "fp32", "group", _choice(FORMATS), "The format of the moments."),
    Option("weights", "auto", "group", _choice(keywords.WeightsName),
           "How the result of a step goes back into a bf16 or fp16 parameter."),
    Option("block_size", None, "group", _block_size,
           "The elements that share scales: a multiple of 32 up to 2,048. "
           "`None` is 256, but 128 for `int4`, 64 for factored `int4` and 512 for Muon."),
    Option("seed", 0, "group", partial(integer, least=0, greatest=2**63 - 1),
           "Seeds the random bits for rounding, which never come from torch's generator."),
    Option("state_overrides", None, "optimizer", read_overrides,
           "Another `state` for some parameters, by tensor, name or pattern, as in `{'embed_tokens': 'fp32'}`."),
    Option("placement", "device", "optimizer", _choice(keywords.PlacementName),
           "Where the state rests between steps, and what updates it."),
    Option("buffer_bytes", None, "optimizer", partial(integer, least=2**20, greatest=2**50),
           "The budget for the buffers that offloaded state and gradients pass through. `None` is 256 MiB.",
           only_with={"placement": ("swap", "auto", "cpu", "disk"), "gradients": ("offload",)}),
    Option("resident_bytes", None, "optimizer", partial(integer, least=0, greatest=2**50),
           "How much state a swap leaves on each device. `placement='auto'` finds the number.",
           only_with={"placement": ("swap",)}),
    Option("mem_fraction_static", 0.8, "optimizer", _share,
           "Caps a swap's budget, and the state that `auto` keeps, at this share of the device's free memory."),
    Option("state_keys", None, "optimizer", _moments,
           "The moments that a swap takes off the device, by their names in torch. `None` is all.",
           only_with={"placement": ("swap",)}),
    Option("cpu_threads", None, "optimizer", partial(integer, least=1, greatest=4096),
           "The CPU kernel's threads. `None` follows `torch.get_num_threads()`."),
    Option("offload_dir", None, "optimizer", _any, "The folder for state on disk.", only_with={"placement": ("disk",)}),
    Option("gradients", "keep", "optimizer", _choice(keywords.GradientsName),
           "What becomes of each gradient during the backward pass."),
    Option("accumulate_in", "fp32", "optimizer", _choice(keywords.AccumulateName),
           "The dtype of the sums of offloaded gradients.", only_with={"gradients": ("offload",)}),
    Option("max_grad_norm", None, "optimizer", norm_limit,
           "Clips the global gradient norm inside the step. A non-finite norm skips the step."),
    Option("process_group", None, "optimizer", _any,
           "The ranks to take the gradient norm over, if each has its own parameters."),
    Option("backend", "auto", "optimizer", _choice(keywords.BackendName), "What runs the step."),
    Option("monitor", False, "optimizer", flag,
           "Follows a small sample in fp32, for the step error, gain and weight noise of `health()`."),
    Option("announce", False, "optimizer", flag,
           "Logs one line at the first step, on rank 0, that says what runs and how much memory it saves."),
    Option("foreach", None, "optimizer", _any, "Ignored, since `backend` picks the implementation."),
    Option("fused", None, "optimizer", _any, "Ignored, as `foreach` is."),
    Option("capturable", False, "optimizer", flag, "Lets a CUDA graph capture the step."),
    Option("differentiable", False, "optimizer", _refused("use torch.optim to differentiate through a step"),
           "Refused if true."),
)
# fmt: on

OPTIONS = {option.name: option for option in _TABLE}
