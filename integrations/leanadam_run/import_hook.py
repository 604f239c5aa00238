"""Acts on a module once the program imports it. This runs as Python starts, so it imports nothing itself."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from contextlib import AbstractContextManager
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportHook:
    """Calls `actions[name]` with each of these modules after it has run. With `during`, it runs in that context."""

    def __init__(
        self,
        actions: Mapping[str, Callable[[ModuleType], object]],
        during: Callable[[], AbstractContextManager[object]] | None = None,
    ) -> None:
        self._actions, self._during = actions, during
        self._searching: set[str] = set()

    def install(self) -> None:
        """Modules that are already imported are acted on now."""
        sys.meta_path.insert(0, self)
        for name, action in self._actions.items():
            if module := sys.modules.get(name):
                action(module)

    def remove(self) -> None:
        sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions or name in self._searching:
            return None
        self._searching.add(name)  # other hooks ask every finder too, and so ask this one again
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.origin is not None:  # a mere folder of that name has none
            spec.loader = _Loader(spec.loader, self._actions[name], self._during)  # type: ignore[assignment]
        return spec


class _Loader:
    """Wraps the real one, which may serve other modules too, and steps aside before the module runs."""

    def __init__(self, loader: Any, action: Any, during: Any) -> None:
        self._loader, self._action, self._during = loader, action, during

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        if self._during is None:
            self._loader.exec_module(module)
        else:
            with self._during():
                self._loader.exec_module(module)
        self._action(module)
