"""Triton's interpreter, for CPU tensors."""

import importlib.util
import os
import sys


def turn_on():
    """Triton reads the variable when it is imported."""
    if not importlib.util.find_spec("triton"):
        return
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    # It patches its whole language anew for each call of a device function, which takes most of its time.
    stock, patched = interpreter._patch_lang, set()

    def once_in_a_launch(function):
        if isinstance(sys._getframe(1).f_locals["self"], interpreter.GridExecutor):
            patched.clear()
        elif (kind := function.__module__.startswith("triton") and function.__module__) in patched:
            return None
        else:
            patched.add(kind)
        return stock(function)

    interpreter._patch_lang = once_in_a_launch
