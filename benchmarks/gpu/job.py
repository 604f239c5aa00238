"""The main job, checked: a tiny bf16 Llama learns real text with 8-bit state on the Triton kernels.

It must clip, resume exactly from a checkpoint, and follow the losses of the same run on the `native` backend.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._pytree import tree_leaves

import leanadam
import leanadam_hf
from benchmarks import llama
from benchmarks.gpu.machine import Machine, check_backend, require
from benchmarks.gpu.text import read_batches

STEPS, SAVE_AT, BATCH, SEQUENCE = 24, 16, 4, 32
LEARNING_RATE, WEIGHT_DECAY, MAX_GRAD_NORM = 3e-3, 0.1, 0.5
SIZE = llama.toy(llama.SIZES["8B"])

# A GPU's fast root and division can tip a rounding the other way, after which two runs drift apart.
MOST_LOSS_GAP = 0.01


class Run(NamedTuple):
    optimizer: Any
    losses: list[float]
    norms: list[float]
    """Of the gradients, before clipping."""


def check(machine: Machine, loop: str) -> Iterator[dict[str, Any]]:
    # Before the first use of the GPU. The Trainer would spread over all of them, and exactness needs a fixed order.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    fit = {"HF Trainer": _fit_with_trainer, "plain loop": _fit_by_hand}[loop]
    on_gpu = {"backend": machine.backend}

    with tempfile.TemporaryDirectory() as folder:
        launcher = triton.runtime.driver.active.launcher_cls
        with mock.patch.object(launcher, "__call__", autospec=True, side_effect=launcher.__call__) as launch:
            unbroken = fit(machine, Path(folder, "unbroken"), on_gpu, None)
        check_backend(unbroken.optimizer, "triton")
        clipped = sum(norm > MAX_GRAD_NORM for norm in unbroken.norms)
        first, last = unbroken.losses[0], unbroken.losses[-1]
        yield {"steps": STEPS, "Triton launches": launch.call_count, "clipped steps": clipped, "loss": [first, last]}
        _expect(launch.call_count >= STEPS, "Triton launched fewer kernels than there were steps")
        _expect(clipped > 0, "no step was clipped")
        _expect(last < first - 1.5, "the loss fell too little")

        resumed = fit(machine, Path(folder, "resumed"), on_gpu, Path(folder, f"unbroken/checkpoint-{SAVE_AT}"))
        check_backend(resumed.optimizer, "triton")
        is_exact = _contents(resumed.optimizer) == _contents(unbroken.optimizer)
        yield {"resumes exactly": "yes" if is_exact else "no"}
        _expect(is_exact, "the resumed run ended with other weights or state than the unbroken one")

        on_host = {"backend": "native", "placement": "cpu", "weights": unbroken.optimizer.memory().tensors[0].weights}
        native = fit(machine, Path(folder, "native"), on_host, None)
        check_backend(native.optimizer, "native")
        gap = max(abs(own - other) for own, other in zip(unbroken.losses, native.losses, strict=True))
        yield {"largest gap to native's loss": gap}
        _expect(gap < MOST_LOSS_GAP, f"the loss strays over {MOST_LOSS_GAP} from the native backend's")


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def _contents(optimizer: Any) -> list[Any]:
    weights = [group["params"] for group in optimizer.param_groups]
    return [
        leaf.detach().cpu().flatten().view(torch.uint8).tolist() if isinstance(leaf, torch.Tensor) else leaf
        for leaf in tree_leaves([weights, optimizer.state_dict()["state"]])
    ]


def _fit_with_trainer(machine: Machine, folder: Path, options: dict[str, Any], checkpoint: Path | None) -> Run:
    require("transformers", "accelerate")
    import transformers

    leanadam_hf.register()
    arguments = transformers.TrainingArguments(
        str(folder),
        optim="adamw_8bit",
        optim_args=", ".join(f"{key}={value}" for key, value in options.items()),
        max_steps=STEPS,
        save_steps=SAVE_AT,
        learning_rate=LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        max_grad_norm=MAX_GRAD_NORM,
        per_device_train_batch_size=BATCH,
        logging_steps=1,
        logging_nan_inf_filter=False,
        use_cpu=not machine.is_real,
        report_to=[],
        disable_tqdm=True,
    )
    config = transformers.LlamaConfig(
        vocab_size=SIZE.vocabulary,
        hidden_size=SIZE.width,
        intermediate_size=SIZE.inner,
        num_hidden_layers=SIZE.layers,
        num_attention_heads=SIZE.heads,
        num_key_value_heads=SIZE.key_heads,
    )
    torch.manual_seed(1 if checkpoint else 0)  # so that only the checkpoint can supply the right weights
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="eager")
    examples = [{"input_ids": row, "labels": row} for row in read_batches(STEPS, BATCH, SEQUENCE).flatten(0, 1)]
    trainer = transformers.Trainer(model, arguments, train_dataset=examples)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    optimizer = trainer.optimizer.optimizer  # accelerate wraps it
    return Run(optimizer, [entry["loss"] for entry in logs], [entry["grad_norm"] for entry in logs])


def _fit_by_hand(machine: Machine, folder: Path, options: dict[str, Any], checkpoint: Path | None) -> Run:
    """The same for a machine without transformers. Here the optimizer clips, so its kernels also take the norm."""
    model = llama.Llama(SIZE).filled(torch.bfloat16, machine.device, seed=1 if checkpoint else 0)
    optimizer = leanadam.AdamW8bit(
        model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, max_grad_norm=MAX_GRAD_NORM, **options
    )
    if checkpoint:
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    run, batches = Run(optimizer, [], []), read_batches(STEPS, BATCH, SEQUENCE).to(machine.device)
    folder.mkdir()
    for step in range(SAVE_AT if checkpoint else 0, STEPS):
        if step == SAVE_AT:
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / f"checkpoint-{step}"
            )
        loss = model(batches[step])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.losses.append(loss.item())
        run.norms.append(float(optimizer.grad_norm or 0))
    return run
