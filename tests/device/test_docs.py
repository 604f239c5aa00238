"""The manual's examples that need a GPU."""

import contextlib
import copy

import pytest
import torch

import leanadam
from support.manual import DOCS, PAGES, examples, run_examples
from support.training import assert_same, randn
from support.waits import SIMULATED


@pytest.fixture
def cuda(gpu, monkeypatch):
    """The device, behind the names in `torch.cuda` that an example uses."""
    if SIMULATED:
        from support.simulated import accelerator
        from support.simulated.graphs import Graph

        for name in ("Stream", "stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, getattr(accelerator.MODULE, name))
        monkeypatch.setattr(
            torch.cuda.Stream, "wait_stream", lambda self, other: self.wait_event(other.record_event()), raising=False
        )
        allocate, pool = accelerator.Block.__init__, []

        @contextlib.contextmanager
        def graph(recording):
            """A real graph keeps the temporary memory of the forward and backward passes."""
            with monkeypatch.context() as patches:
                patches.setattr(accelerator.Block, "__init__", lambda *given: pool.append(given) or allocate(*given))
                with recording.capture():
                    yield

        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph", graph)
    return gpu


def test_the_cuda_graph_example_trains_as_an_eager_loop_does(cuda):
    assert [page.name for page in PAGES for _ in examples(page, needs_gpu=True)] == ["hardware.md"]
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64)
    model, eager = copy.deepcopy(model).to(cuda), model.to(cuda)
    batches = [randn((4, 64), seed).to(cuda) for seed in range(3)]
    run_examples(DOCS / "hardware.md", needs_gpu=True, leanadam=leanadam, model=model, batches=batches, device=cuda)

    lr = torch.tensor(1e-3).to(cuda)
    optimizer = leanadam.AdamW8bit(eager.parameters(), lr=lr, max_grad_norm=1.0)
    for batch in batches:
        eager(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        lr.mul_(0.9)
    assert_same(*([param.detach().cpu() for param in each.parameters()] for each in (model, eager)))
