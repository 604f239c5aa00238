"""Takes away what Windows lacks, and then imports every package and runs `everyday_use.py`.

Its arguments are frameworks to load first, each with the adapter that can't be imported without it.
"""

import ctypes
import importlib
import mmap
import os
import pkgutil
import signal
import sys
import warnings

# They ask the real system what it is.
import torch._dynamo  # noqa: F401
import tqdm.auto  # noqa: F401

MODULES = "fcntl grp pty pwd readline resource syslog termios tty"
IN_OS = """
    chown fchmod fdatasync fork getloadavg geteuid getpgid getpgrp getuid killpg mkfifo nice posix_fadvise
    posix_fallocate pread pwrite register_at_fork sched_getaffinity sched_setaffinity setsid sysconf uname O_DIRECT
    O_DIRECTORY O_NONBLOCK
"""
IN_SIGNAL = "alarm pause pthread_kill pthread_sigmask setitimer siginterrupt sigpending sigwait"
WINDOWS_SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM", "SIG_DFL", "SIG_IGN"}


class Kernel32:
    def __init__(self, name, **_):
        if name != "kernel32":
            raise OSError(f"Windows has no library {name}")

    def GlobalMemoryStatusEx(self, status):
        status[1], status[2] = 2**36, 2**35


def as_windows_would(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc", "/sys", "/dev")):
        raise FileNotFoundError(arguments[0])
    for path in arguments[: {"os.rename": 2, "os.remove": 1}.get(event, 0)]:
        held = (os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))
        if any(f"{each}/".startswith(f"{path}/") for each in held):
            raise PermissionError(f"{path} is open")


for framework in sys.argv[1:]:
    importlib.import_module(framework)
sys.modules.update(dict.fromkeys(MODULES.split()))
for module, names in {
    os: IN_OS.split(),
    mmap: [name for name in vars(mmap) if name.startswith(("MAP_", "PROT_", "MADV_"))],
    signal: [*IN_SIGNAL.split(), *({name for name in vars(signal) if name.startswith("SIG")} - WINDOWS_SIGNALS)],
}.items():
    for name in names:
        delattr(module, name)
sys.platform, ctypes.CDLL, ctypes.PyDLL = "win32", Kernel32, Kernel32
sys.addaudithook(as_windows_would)
warnings.filterwarnings("error", category=EncodingWarning, module="leanadam")

for adapter in ("bnb", "fairseq", "hf", "run.launcher", *sys.argv[1:]):
    importlib.import_module(f"leanadam_{adapter}")
for module in pkgutil.walk_packages(importlib.import_module("leanadam").__path__, "leanadam."):
    if "triton" not in module.name and not module.name.endswith("__main__"):
        importlib.import_module(module.name)
importlib.import_module("everyday_use").main(every_instruction_set=False)
