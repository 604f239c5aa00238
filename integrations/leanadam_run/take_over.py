"""What each Python process under `leanadam run` does as it starts: it waits for the modules that name optimizers."""

from __future__ import annotations

import sys

from leanadam_run.import_hook import ImportHook

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


def install() -> None:
    if _HOOK not in sys.meta_path:
        _HOOK.install()


def uninstall() -> None:
    """Undoes `install`. Names that the program has imported already keep their meaning."""
    from leanadam_hf import unregister
    from leanadam_run import libraries

    _HOOK.remove()
    libraries.restore()
    unregister()


def _patch_library(module: ModuleType) -> None:
    from leanadam_run import libraries

    libraries.patch(module)


def _patch_transformers(module: ModuleType) -> None:
    from leanadam_hf import registration

    registration.extend(module, take_over=True)


_HOOK = ImportHook(
    {
        "bitsandbytes.optim": _patch_library,
        "torchao.optim": _patch_library,
        "torchao.prototype.low_bit_optim": _patch_library,
        "transformers.training_args": _patch_transformers,
        "transformers.trainer": _patch_transformers,
    }
)
