"""The callback that decides when swapped state starts for the device, and when its buffers are given back."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import Tensor

import leanadam
from leanadam_lightning.callback import Callback


class SwapScheduler(Callback):
    """Overlaps a swap's first copies with the backward pass, and frees its buffers between steps.

    Results are the same without it. After each batch that copied anything it logs `leanadam/to_device_bytes`,
    `leanadam/to_host_bytes` and `leanadam/waited_seconds`, for any placement.

    Args:
        prefetch_at: The share of an optimizer's gradients, by size, that exist when its prefetch starts: 0 is before
            the backward pass, and 1 after it. A higher value leaves more memory to activations, and hides less copying.
    """

    def __init__(self, prefetch_at: float = 0.75) -> None:
        if not isinstance(prefetch_at, int | float) or not 0 <= prefetch_at <= 1:
            raise ValueError(f"Invalid prefetch_at: {prefetch_at!r}. It must be a number from 0 to 1.")
        self.prefetch_at = prefetch_at
        self._watches: dict[leanadam.Optimizer, _Watch] = {}
        self._batch_steps = False

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        inner = (getattr(each, "optim", each) for each in trainer.optimizers)  # of a ZeRO wrapper
        for optimizer in inner:
            if isinstance(optimizer, leanadam.Optimizer) and optimizer not in self._watches:
                self._watches[optimizer] = _Watch(optimizer)
        count = batch_idx + 1
        self._batch_steps = (
            count % trainer.accumulate_grad_batches == 0
            or trainer.is_last_batch
            or count == trainer.num_training_batches
        )

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        for watch in self._watches.values():
            due = self._batch_steps if pl_module.automatic_optimization else watch.repeats_last_cycle()
            watch.begin_backward(self.prefetch_at if due else None)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        for watch in self._watches.values():
            watch.end_backward()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._evict()  # a step that a loss scaler skipped has not
        changes = [watch.new_traffic() for watch in self._watches.values()]
        totals = {name: float(sum(change[name] for change in changes)) for name in (changes[0] if changes else ())}
        if any(totals.values()):
            pl_module.log_dict({f"leanadam/{name}": total for name, total in totals.items()}, batch_size=1)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._evict()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._evict()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._let_go()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._let_go()

    def _evict(self) -> None:
        for watch in self._watches.values():
            watch.evict()

    def _let_go(self) -> None:
        while self._watches:
            self._watches.popitem()[1].close()


class _Watch:
    """Follows one optimizer through backward passes and steps."""

    def __init__(self, optimizer: leanadam.Optimizer) -> None:
        self._optimizer = optimizer
        self._traffic = optimizer.traffic()
        self._step_hook = optimizer.register_step_post_hook(self._after_step)
        self._gradient_hooks = contextlib.ExitStack()
        self._awaited: float | None = None
        """The gradient elements still to come before the prefetch."""
        self._passes, self._passes_before_last_step = 0, 0

    def repeats_last_cycle(self) -> bool:
        """Under manual optimisation, the best guess: it will step after as many backward passes as last time."""
        return self._passes + 1 == self._passes_before_last_step

    def begin_backward(self, prefetch_at: float | None) -> None:
        self._passes += 1
        if prefetch_at is None:
            return
        params = [param for group in self._optimizer.param_groups for param in group["params"] if param.requires_grad]
        self._awaited = prefetch_at * sum(param.numel() for param in params)
        if prefetch_at == 0:
            self._prefetch()
        elif prefetch_at < 1:
            for param in params:
                self._gradient_hooks.callback(param.register_post_accumulate_grad_hook(self._count).remove)

    def end_backward(self) -> None:
        self._gradient_hooks.close()
        if self._awaited is not None:
            self._prefetch()

    def evict(self) -> None:
        self._optimizer.evict()

    def new_traffic(self) -> dict[str, float]:
        before, self._traffic = vars(self._traffic), self._optimizer.traffic()
        return {name: total - before[name] for name, total in vars(self._traffic).items()}

    def close(self) -> None:
        self._gradient_hooks.close()
        self._step_hook.remove()
        self.evict()

    def _count(self, param: Tensor) -> None:
        if self._awaited is not None:
            self._awaited -= param.numel()
            if self._awaited <= 0:
                self._prefetch()

    def _prefetch(self) -> None:
        self._awaited = None
        self._optimizer.prefetch()

    def _after_step(self, *_: Any) -> None:
        self._passes, self._passes_before_last_step = 0, self._passes
        self.evict()
