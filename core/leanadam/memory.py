"""The report behind `optimizer.memory()`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from leanadam.choices import readable_size
from leanadam.placement import Need, Placement
from leanadam.slots import Member, Slot
from leanadam.stepper import Stepper
from leanadam.stored import Stored, tensors_in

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
    allocated: bool
    """False before the first step, when the report says what the trainable parameters will get: for lossless
    state, at most."""
    device_buffer_bytes: int = 0
    host_buffer_bytes: int = 0
    """The buffers that offloaded steps reuse. The totals include them."""
    gradient_bytes: int = 0
    """The host memory of `gradients="offload"`, which they include too."""

    @property
    def state_bytes(self) -> int:
        return self.device_bytes + self.host_bytes + self.disk_bytes

    @property
    def device_bytes(self) -> int:
        return self.device_buffer_bytes + sum(tensor.device_bytes for tensor in self.tensors)

    @property
    def host_bytes(self) -> int:
        return self.host_buffer_bytes + self.gradient_bytes + sum(tensor.host_bytes for tensor in self.tensors)

    @property
    def disk_bytes(self) -> int:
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
        return "\n".join(lines)


def bytes_by_tier(need: Need, placement: Placement, stored: Stored | None = None) -> Counter[str]:
    """With no state yet, the figures are the declared ones."""
    tiers = Counter(host=_COUNTER_BYTES)
    for spec in need.plan.specs:
        held = stored and sum(each.nbytes for each in tensors_in(stored.tensors[spec.name]))
        tiers[placement.tier(spec, need.device)] += spec.nbytes(need.layout) if held is None else held
    return tiers


def report(stepper: Stepper, states: Sequence[tuple[Member, Slot, Stored]], everyone: Iterable[Member]) -> MemoryReport:
    """Of `states`, or if there are none a forecast for the trainable parameters."""
    placement = stepper.placement
    buffers: Mapping[str, int]
    if states:
        tensors = [_report_tensor(member.label, slot, stored, placement) for member, slot, stored in states]
        buffers, gradients = placement.buffer_bytes(), stepper.gradient_bytes()
    else:
        slots = [(each.label, stepper.slots.inspect(each, None).slot) for each in everyone if each.param.requires_grad]
        tensors, needs = [_report_tensor(*each, None, placement) for each in slots], [slot.need for _, slot in slots]
        buffers, gradients = stepper.forecast_buffer_bytes(needs), stepper.forecast_gradient_bytes(needs)
    return MemoryReport(tuple(tensors), bool(states), buffers.get("device", 0), buffers.get("host", 0), gradients)


def _report_tensor(name: str, slot: Slot, stored: Stored | None, placement: Placement) -> TensorReport:
    tiers = bytes_by_tier(slot.need, placement, stored)
    return TensorReport(
        name=name,
        shape=slot.shard.shape,
        elements=slot.layout.size,
        format=slot.plan.format.name,
        weights=slot.plan.weights.name if slot.dtype.itemsize == 2 else None,
        backend=slot.backend.name,
        device_bytes=tiers["device"],
        host_bytes=tiers["host"],
        disk_bytes=tiers["disk"],
    )
