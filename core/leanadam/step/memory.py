"""The report behind `optimizer.memory()`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from leanadam.formats.stored import Stored
from leanadam.options.checks import readable_size
from leanadam.options.groups import Groups, Member, members, read_group, rule_of
from leanadam.placement import Placement
from leanadam.state.entry import ParamState
from leanadam.state.source import Source
from leanadam.state.table import State
from leanadam.step.reduce import reduction_scratch_bytes
from leanadam.step.stepper import Stepper
from leanadam.step.transform import transform_scratch_bytes
from leanadam.tensors.shards import local
from leanadam.tensors.subclasses import is_subclass

_COUNTER_BYTES = 8


@dataclass(frozen=True)
class TensorReport:
    """One parameter's state on this rank."""

    name: str
    shape: tuple[int, ...]
    elements: int
    format: str
    weights: str | None
    """The weight mode of a 16-bit parameter."""
    backend: str
    device_bytes: int
    host_bytes: int
    disk_bytes: int

    @property
    def state_bytes(self) -> int:
        return self.device_bytes + self.host_bytes + self.disk_bytes


@dataclass(frozen=True)
class MemoryReport:
    """All that an optimizer keeps between steps, on this rank. The state of CPU parameters counts as host memory."""

    tensors: tuple[TensorReport, ...] = field(repr=False)
    """A report for each parameter, with its `name`, `shape`, `format`, `weights`, `backend` and the four sizes."""
    allocated: bool
    """False before the first step, when the report is a forecast. For lossless state that is an upper bound."""
    device_buffer_bytes: int = 0
    """The device's buffers, which offloaded steps and the monitor reuse. `device_bytes` includes them."""
    host_buffer_bytes: int = 0
    """The host's buffers of the same kinds. `host_bytes` includes them."""
    gradient_bytes: int = 0
    """The host memory of `gradients="offload"`, which `host_bytes` includes too."""
    scratch_bytes: int = 0
    """The most temporary memory of the `torch` backend, Muon's iteration and new factors. No total includes it."""

    @property
    def state_bytes(self) -> int:
        """The total on the device, the host and the disk."""
        return self.device_bytes + self.host_bytes + self.disk_bytes

    @property
    def device_bytes(self) -> int:
        """The total on the device."""
        return self.device_buffer_bytes + sum(tensor.device_bytes for tensor in self.tensors)

    @property
    def host_bytes(self) -> int:
        """The total in host memory."""
        return self.host_buffer_bytes + self.gradient_bytes + sum(tensor.host_bytes for tensor in self.tensors)

    @property
    def disk_bytes(self) -> int:
        """The total in files."""
        return sum(tensor.disk_bytes for tensor in self.tensors)

    def __str__(self) -> str:
        elements = sum(tensor.elements for tensor in self.tensors)
        lines = [
            f"Optimizer state{'' if self.allocated else ', from the first step'}: {readable_size(self.state_bytes)} "
            f"for {elements:,} parameters, {self.state_bytes / max(elements, 1):.2f} bytes each "
            f"(fp32 Adam: {readable_size(8 * elements)})",
            f"  device {readable_size(self.device_bytes)}, host {readable_size(self.host_bytes)}, "
            f"disk {readable_size(self.disk_bytes)}",
        ]
        kinds = defaultdict(list)
        for tensor in self.tensors:
            weights = f", {tensor.weights} weights" if tensor.weights else ""
            kinds[f"{tensor.format} state{weights}, backend {tensor.backend}"].append(tensor.state_bytes)
        lines += [
            f"  {kind}: {len(sizes)} tensor{'s' * (len(sizes) != 1)}, {readable_size(sum(sizes))}"
            for kind, sizes in kinds.items()
        ]
        if buffers := self.device_buffer_bytes + self.host_buffer_bytes:
            lines.append(f"  buffers: {readable_size(buffers)}")
        if self.gradient_bytes:
            lines.append(f"  sums of gradients: {readable_size(self.gradient_bytes)}")
        if self.scratch_bytes:
            lines.append(f"  scratch during a step: at most {readable_size(self.scratch_bytes)}")
        return "\n".join(lines)


def bytes_by_tier(state: Stored, placement: Placement) -> Counter[str]:
    """Of its tensors, wherever they are now. If it has none yet, of the declared ones."""
    tiers = Counter(host=_COUNTER_BYTES)
    for spec in state.coding.specs:
        if spec.name not in state.tensors:
            tiers[placement.tier(spec, state)] += spec.nbytes(state.layout)
            continue
        for tensor in spec.tensors(state.tensors[spec.name]):
            elsewhere = "host" if tensor.is_cpu else "device"
            tiers[placement.tier(spec, state) if placement.holds(tensor, spec, state) else elsewhere] += tensor.nbytes
    return tiers


def forecast_buffer_bytes(stepper: Stepper, states: Sequence[Stored]) -> Counter[str]:
    """What the placement's `buffer_bytes` will be, if its budget is not cut short by a full device."""
    sizes: Counter[str] = Counter()
    for device in {state.device for state in states if state.device.type != "cpu"}:
        own = [state for state in states if state.device == device]
        batches = [[state] for state in own] if stepper.gradients.steps_early else [own]
        sizes.update(stepper.placement.forecast_buffer_bytes(batches, stepper.settings["gradients"] != "offload"))
    return sizes


def scratch_bytes(stepper: Stepper, states: Sequence[Stored]) -> int:
    """If the `torch` backend steps these. Of several devices, on the one that needs the most."""
    by_device = defaultdict(list)
    for state in states:
        device = stepper.placement.updates_on(state.device)
        by_device[device].append(state._replace(device=device))
    steps = (
        [[each] for own in by_device.values() for each in own] if stepper.gradients.steps_early else by_device.values()
    )
    return max(map(stepper.backends.portable.scratch_bytes, steps), default=0)


def report(stepper: Stepper, groups: Groups, state: State) -> MemoryReport:
    """Of the state that exists, or if none does a forecast for the trainable parameters."""
    sources = [
        (member, _as_left(entry) or stepper.table.read(member, entry))
        for member in members(groups)
        if (entry := state.get(member.param))
    ]
    sources += _in_no_group(groups, state)
    is_allocated = bool(sources := [(member, source) for member, source in sources if source.names])
    sources = sources or [(member, Source()) for member in members(groups) if member.param.requires_grad]
    states = [
        source.stored
        or stepper.table.arrival(member, read_group(member.group), source._replace(is_made_up=False)).target
        for member, source in sources
    ]
    states = states if is_allocated else stepper.placement.share_out(states)
    buffers = Counter(stepper.placement.buffer_bytes()) if is_allocated else forecast_buffer_bytes(stepper, states)
    for tensor in stepper.monitor.tensors() if stepper.monitor else ():
        buffers["host" if tensor.is_cpu else "device"] += tensor.nbytes
    gradients = stepper.gradients.nbytes() if is_allocated else stepper.gradients.forecast_bytes(states)
    tensors = tuple(_report_tensor(member, each, stepper) for (member, _), each in zip(sources, states, strict=True))
    portable = [each for each, tensor in zip(states, tensors, strict=True) if tensor.backend.startswith("torch")]
    transforms = [(member.param, read_group(member.group).transform) for member, _ in sources if "lr" in member.group]
    scratch = scratch_bytes(stepper, portable) + transform_scratch_bytes(transforms, stepper.gradients.steps_early)
    scratch += reduction_scratch_bytes(states, stepper.gradients.steps_early)
    return MemoryReport(tensors, is_allocated, buffers.get("device", 0), buffers.get("host", 0), gradients, scratch)


def _in_no_group(groups: Groups, state: State) -> list[tuple[Member, Source]]:
    """Such state takes memory all the same. DeepSpeed's ZeRO-3 empties the groups between steps."""
    listed = {id(member.param) for member in members(groups)}
    return [
        (Member(param, {"rule": entry.rule.name}, 0, 0, "a tensor in no group"), source)
        for param, entry in state.items()
        if isinstance(param, Tensor) and id(param) not in listed and (source := _as_left(entry))
    ]


def _as_left(entry: object) -> Source | None:
    """Sizes need no values. To read those would wait for copies under way, and discard what was prefetched."""
    return (
        Source.of(entry.stored, 0, {}) if isinstance(entry, ParamState) and entry.stored and entry.is_intact() else None
    )


def _report_tensor(member: Member, state: Stored, stepper: Stepper) -> TensorReport:
    tiers, param, coding = bytes_by_tier(state, stepper.placement), member.param, state.coding
    device = stepper.placement.updates_on(param.device)
    with member.named_in_errors():
        backend = stepper.backends.choose(
            device,
            rule_of(member.group).keeping(coding.buffers),
            coding,
            param.dtype,
            param.dtype,
            is_subclass(local(param)),
        )
    return TensorReport(
        name=member.label,
        shape=tuple(param.shape),
        elements=state.layout.size,
        format=coding.format.name,
        weights=coding.weights.name if param.itemsize == 2 else None,
        backend=backend.name,
        device_bytes=tiers["device"],
        host_bytes=tiers["host"],
        disk_bytes=tiers["disk"],
    )
