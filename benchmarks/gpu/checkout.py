"""Makes this checkout, and the peers' wheels, importable on a machine where nothing may be installed."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK, WHEELS = ROOT / "build/gpu", ROOT / "build/peers"
PEERS = WORK / "peers"


def prepare(log: Path) -> None:
    folders = [ROOT, ROOT / "integrations", ROOT / "recipes", ROOT / "tests"]
    if not _would_import_from(ROOT / "core"):
        folders.insert(0, _copy_with_cpu_kernel(log))
    names = [str(folder) for folder in folders]
    sys.path[:0] = names
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*names, os.environ.get("PYTHONPATH")]))
    if not _would_import_from(ROOT / "core", WORK.resolve()):
        sys.exit("An editable install of another checkout hides this one: run `pip uninstall leanadam`.")

    if wheels := sorted(WHEELS.glob("*.whl")):
        shutil.rmtree(PEERS, ignore_errors=True)
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(PEERS)


def admit_peers() -> None:
    """Only in the rows that need them, since frameworks import whatever they find. An installed peer comes first."""
    sys.path.append(str(PEERS))


def _would_import_from(*folders: Path) -> bool:
    found = importlib.util.find_spec("leanadam")
    return bool(found and found.origin and any(map(Path(found.origin).resolve().is_relative_to, folders)))


def _copy_with_cpu_kernel(log: Path) -> Path:
    sources = [ROOT / "CMakeLists.txt", *sorted(path for path in (ROOT / "core/csrc").rglob("*") if path.is_file())]
    built = WORK / f"kernel-{hashlib.sha256(b''.join(path.read_bytes() for path in sources)).hexdigest()[:12]}"
    if not any(built.glob("leanadam/_native*")):
        print("Compiling the CPU kernel.", flush=True)
        _compile(built, log)
    target = WORK / "packages/leanadam"
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(ROOT / "core/leanadam", target, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for library in built.glob("leanadam/_native*"):
        shutil.copy(library, target)
    return target.parent


def _compile(folder: Path, log: Path) -> None:
    steps = (
        ["-S", str(ROOT), "-B", str(folder), "-DCMAKE_BUILD_TYPE=Release", f"-DPython_EXECUTABLE={sys.executable}"],
        ["--build", str(folder), "--parallel", str(os.cpu_count())],
        ["--install", str(folder), "--prefix", str(folder)],
    )
    try:
        with log.open("a") as output:
            for step in steps:
                subprocess.run(["cmake", *step], stdout=output, stderr=output, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"Without the CPU kernel, the rows that update on the host will fail: {error}")
