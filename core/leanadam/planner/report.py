"""What `plan()` returns."""

from __future__ import annotations

from dataclasses import dataclass

from leanadam.config import VARIANTS
from leanadam.options.checks import readable_size
from leanadam.planner.times import ASSUMED


@dataclass(frozen=True)
class Estimate:
    """One configuration. Device figures are for one GPU, and host and disk figures for the machine."""

    options: dict[str, str]
    """The optimizer's keywords."""
    fits: bool
    device_bytes: int
    host_bytes: int
    disk_bytes: int
    weight_bytes: int
    gradient_bytes: int
    estimated_activation_bytes: int
    optimizer_device_bytes: int
    optimizer_host_bytes: int
    optimizer: str = "lean_adamw"
    """A name from `leanadam.VARIANTS`."""
    scratch_bytes: int = 0
    """The most that a step adds on the `torch` backend. No total has it, since it shrinks with the free memory."""
    estimated_added_seconds: float = 0.0
    """That offloading adds to a step of one micro-batch."""

    def lines(self) -> dict[str, str]:
        """What to paste, by framework."""
        keywords = ", ".join(f'{key}="{value}"' for key, value in self.options.items())
        text = ", ".join(f"{key}={value}" for key, value in self.options.items())
        flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in self.options.items())
        arguments = f'optim_args="{text}"' + ", max_grad_norm=0" * (self.options.get("gradients") == "release")
        name = self.optimizer
        lines = {
            "PyTorch": f"leanadam.{VARIANTS[name].config.optimizer_class.__name__}(model.parameters(), {keywords})",
            "HF Trainer": f'leanadam_hf.register(); TrainingArguments(optim="{name}", {arguments})',
            "Lightning": f'leanadam_lightning.configure_optimizers(self, "{name}", {keywords})',
        }
        return lines if "gradients" in self.options else lines | {"fairseq": f"--optimizer {name} {flags}"}


@dataclass(frozen=True)
class PlanReport:
    parameters: int
    trainable_parameters: int
    gpu_bytes: int
    ram_bytes: int
    gpus: int
    batch_size: int
    sequence_length: int
    activation_checkpointing: bool
    configurations: tuple[Estimate, ...]
    """By the time that they add. Those that can neither clip nor accumulate come last."""

    @property
    def best(self) -> Estimate | None:
        """The first that fits."""
        return next((each for each in self.configurations if each.fits), None)

    def __str__(self) -> str:
        first = self.configurations[0]
        trainable = f", {self.trainable_parameters:,} of them trained," * (self.trainable_parameters < self.parameters)
        gpus = "one GPU" if self.gpus == 1 else f"{self.gpus} GPUs (FSDP2)"
        lines = [
            f"{self.parameters:,} parameters{trainable} on {gpus} "
            f"of {readable_size(self.gpu_bytes)}, with {readable_size(self.ram_bytes)} of RAM.",
            f"On {'it' if self.gpus == 1 else 'each'}: weights {readable_size(first.weight_bytes)}, and activations "
            f"{readable_size(first.estimated_activation_bytes)} (an estimate, for {self.batch_size} x "
            f"{self.sequence_length} tokens {'with' if self.activation_checkpointing else 'without'} checkpointing).",
            "The totals allow 1 GB of GPU and 4 GB of RAM for each process's runtime.",
            f"On Ascend and Apple's GPUs a step also borrows up to {readable_size(first.scratch_bytes)}, if free.",
            f"Time is an estimate of what offloading adds to a step, with {ASSUMED}.",
            "",
            "fits  GPU GB  RAM GB disk GB  time s",
        ]
        for each in self.configurations:
            sizes = "".join(f"{size / 1e9:8.1f}" for size in (each.device_bytes, each.host_bytes, each.disk_bytes))
            options = " ".join(f"{key}={value}" for key, value in each.options.items() if key != "offload_dir")
            lines.append(f"{'yes' if each.fits else 'no':4}{sizes}{each.estimated_added_seconds:+8.2f}  {options}")
        if self.best is None:
            return "\n".join([*lines, "", "None fits. Try shorter sequences, more GPUs, or training fewer parameters."])
        limit = " It can neither clip nor accumulate." * (self.best.options.get("gradients") == "release")
        lines += ["", f"The first that fits:{limit}"]
        return "\n".join([*lines, *(f"  {name:11}{line}" for name, line in self.best.lines().items())])
