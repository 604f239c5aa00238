"""What must work on every system: training with each format and placement but `disk`, resuming, and the commands.

It needs only leanadam and torch, so it also checks a new wheel. It prints a digest of each run, to compare systems by.
"""

import contextlib
import hashlib
import io
import os
import sys
import tempfile
from pathlib import Path

import torch

import leanadam
from leanadam import _native, cli

SHAPES = ((300, 520), (4099,), (7,))  # the first is enough for several threads


def values(shape, seed):
    """From integers, since torch's normal numbers differ among systems."""
    return torch.randint(-(2**12), 2**12, shape, generator=torch.Generator().manual_seed(seed)) / 2**14


def run(name, folder, dtype=torch.bfloat16, **options):
    """Three steps, the last of them by a new optimizer that resumes from a file."""
    params = [values(shape, 0).to(dtype).requires_grad_() for shape in SHAPES]
    config = leanadam.VARIANTS[name].config(lr=2**-7, **options)
    for steps in ((1, 2), (3,)):
        optimizer = config.build(params)
        if steps == (3,):
            optimizer.load_state_dict(torch.load(folder / "optimizer.pt", weights_only=True))
        for step in steps:
            sum((param * values(param.shape, step)).sum() for param in params).backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        tensors = [each.detach().float() for param in params for each in (param, *optimizer.moments(param))]
        del optimizer
    assert not torch.equal(params[0], values(SHAPES[0], 0).to(dtype))
    memory = bytearray(4 * sum(each.numel() for each in tensors))
    torch.frombuffer(memory, dtype=torch.float32).copy_(torch.cat([each.flatten() for each in tensors]))
    return hashlib.sha256(memory).hexdigest()[:16]


def train(folder, every_instruction_set):
    cases = [("lean_adamw", {"state": state}) for state in ("fp32", "bf16", "fp16", "fp8", "int4", "lossless")]
    cases += [("adamw_8bit", {"weights": weights}) for weights in ("stochastic", "kahan", "residual", "exact")]
    cases += [("adamw_8bit", {"dtype": dtype}) for dtype in (torch.float16, torch.float32)]
    cases += [("adamw_8bit", {"placement": placement}) for placement in ("swap", "cpu", "auto")]
    cases += [("adamw_8bit", {"gradients": gradients}) for gradients in ("offload", "release")]
    cases += [("lean_lion", {"state": "int8"}), ("adamw_8bit", {"amsgrad": True})]
    for name, options in cases:
        digests = {run(name, folder, backend="torch", **options)} if every_instruction_set else set()
        for isa in _native.instruction_sets()[: None if every_instruction_set else 1]:
            os.environ["LEANADAM_ISA"] = isa
            digests.add(run(name, folder, backend="native", cpu_threads=2, **options))
        assert len(digests) == 1, f"the backends differ for {name}, {options}"
        print(name, options, *digests)


def use_the_commands(folder):
    saved, converted = str(folder / "optimizer.pt"), str(folder / "caf\u00e9 \u6a21\u578b.pt")
    for arguments, expected in (
        (["info"], "backend native"),
        (["plan", "1B", "--gpu", "4090"], "this machine's RAM"),
        (["convert", saved, "--to", "int4", "-o", converted], "Wrote"),
        (["convert", saved, "--to", "fp8", "-o", converted, "--force"], "Wrote"),
        (["inspect", converted], "fp8"),
    ):
        # What Python gives a pipe on a Western Windows.
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as output:
            cli.main(arguments)
        output.seek(0)
        assert expected in output.read(), arguments
    assert sorted(folder.iterdir()) == [Path(converted), Path(saved)]


def main(every_instruction_set=True):
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder), every_instruction_set)
        use_the_commands(Path(folder))
        try:
            run("adamw_8bit", Path(folder), placement="disk", offload_dir=folder)
        except RuntimeError as error:
            if sys.platform != "win32" or "'disk' is not supported on Windows" not in str(error):
                raise
        else:
            assert sys.platform != "win32"


if __name__ == "__main__":
    main()
