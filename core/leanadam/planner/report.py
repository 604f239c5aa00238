"""What `plan()` returns."""

from __future__ import annotations

import json
from dataclasses import dataclass

from leanadam.config import VARIANTS
from leanadam.options.checks import readable_size
from leanadam.planner.lora import ALL_LINEAR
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
        name, config = self.optimizer, VARIANTS[self.optimizer].config
        built = f"leanadam.{config.optimizer_class.__name__}(model.parameters(), {keywords})"
        if config.needs_model():
            built = f"config = leanadam.{config.__name__}({keywords}); optimizer = config.build(config.groups(model))"
        lines = {
            "PyTorch": built,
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
    gpu_name: str | None = None
    from_this_machine: tuple[str, ...] = ()
    """Which of `"gpu"` and `"ram"` were not given."""
    lora_rank: int | None = None
    lora_modules: tuple[str, ...] = ()
    qlora: bool = False

    @property
    def best(self) -> Estimate | None:
        """The first that fits."""
        return next((each for each in self.configurations if each.fits), None)

    @property
    def suggested_batch_size(self) -> int | None:
        """The largest smaller batch with which a row fits where none does, or which spares `release` or offloading."""
        return None if (found := self._smaller_batch()) is None else found[0]

    def __str__(self) -> str:
        return "\n\n".join("\n".join(part) for part in (self._premises(), self._table(), self._advice()))

    def _smaller_batch(self) -> tuple[int, Estimate] | None:
        """Only the activations depend on the batch, and they are proportional to it."""

        def largest_batch(row: Estimate) -> int:
            for_a_sample = row.estimated_activation_bytes // self.batch_size
            spare = self.gpu_bytes - row.device_bytes + row.estimated_activation_bytes
            return spare // for_a_sample if row.host_bytes <= self.ram_bytes else 0

        now = _NOTHING if self.best is None else _cost(self.best)
        better = [row for row in self.configurations if _cost(row) < now and largest_batch(row) >= 1]
        # A smaller batch calls for accumulation, so `release` is the last resort.
        row = max(better, key=lambda row: (_cost(row) != _RELEASES, largest_batch(row)), default=None)
        return (largest_batch(row), row) if row else None

    def _premises(self) -> list[str]:
        first = self.configurations[0]
        trainable = f", {self.trainable_parameters:,} of them trained," * (self.trainable_parameters < self.parameters)
        name = self.gpu_name or "GPU"
        gpus = f"one {name}" if self.gpus == 1 else f"{self.gpus} x {name} (FSDP2)"
        own = " and ".join(each.upper() for each in self.from_this_machine)
        flags = " and ".join(f"--{each}" for each in self.from_this_machine)
        return [
            f"{self.parameters:,} parameters{trainable} on {gpus} "
            f"with {readable_size(self.gpu_bytes)} to use, and {readable_size(self.ram_bytes)} of RAM.",
            *[f"That is this machine's {own}: give {flags} to plan for another."] * bool(own),
            f"On {'it' if self.gpus == 1 else 'each'}: weights {readable_size(first.weight_bytes)}, and activations "
            f"{readable_size(first.estimated_activation_bytes)} (an estimate, for {self.batch_size} x "
            f"{self.sequence_length} tokens {'with' if self.activation_checkpointing else 'without'} checkpointing).",
            "The totals allow 1 GB of GPU and 4 GB of RAM for each process's runtime.",
            f"On Ascend and Apple's GPUs a step also borrows up to {readable_size(first.scratch_bytes)}, if free.",
            f"Time is an estimate of what offloading adds to a step, with {ASSUMED}.",
        ]

    def _table(self) -> list[str]:
        lines = ["fits  GPU GB  RAM GB disk GB  time s"]
        for each in self.configurations:
            sizes = "".join(f"{size / 1e9:8.1f}" for size in (each.device_bytes, each.host_bytes, each.disk_bytes))
            lines.append(f"{'yes' if each.fits else 'no':4}{sizes}{each.estimated_added_seconds:+8.2f}  {_label(each)}")
        return lines

    def _advice(self) -> list[str]:
        smaller = self._smaller_batch()
        if self.best is None and smaller is None:
            remedies = {
                "activation checkpointing": not self.activation_checkpointing,
                "LoRA (--lora-rank 16)": self.trainable_parameters == self.parameters,
                "a 4-bit base (--qlora)": self.lora_rank and not self.qlora,
                "shorter sequences": True,
            }
            return [f"None fits. Try {', '.join(name for name, helps in remedies.items() if helps)} or more GPUs."]
        lines = self._to_paste("The first that fits:", self.best) if self.best else []
        if smaller:
            size, row = smaller
            if self.best is None:
                lines += self._to_paste(f"None fits a batch of {self.batch_size}. A batch of {size} fits with:", row)
            else:
                gain = "can clip" if _cost(self.best) == _RELEASES else "offloads nothing"
                lines += ["", f"A batch of {size} fits with {_label(row)}, which {gain}."]
            if _cost(row) != _RELEASES:
                lines.append(f"Accumulate gradients over micro-batches to make up the {self.batch_size}.")
        return lines

    def _to_paste(self, heading: str, row: Estimate) -> list[str]:
        lines = {}
        if self.qlora:
            lines["4-bit base"] = (
                'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)'
            )
        if self.lora_rank:
            modules = json.dumps(ALL_LINEAR if self.lora_modules == (ALL_LINEAR,) else self.lora_modules)
            lines["peft"] = f"LoraConfig(r={self.lora_rank}, target_modules={modules})"
        limit = " It can neither clip nor accumulate." * (_cost(row) == _RELEASES)
        return [heading + limit, *(f"  {name:11}{line}" for name, line in (lines | row.lines()).items())]


_RESIDENT, _OFFLOADS, _RELEASES, _NOTHING = range(4)


def _cost(row: Estimate) -> int:
    if row.options.get("gradients") == "release":
        return _RELEASES
    return _OFFLOADS if row.estimated_added_seconds else _RESIDENT


def _label(row: Estimate) -> str:
    return " ".join(f"{key}={value}" for key, value in row.options.items() if key != "offload_dir")
