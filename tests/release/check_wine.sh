#!/usr/bin/env bash
# Runs everyday_use.py on torch's Windows wheel under Wine, and requires the bits that it gives on Linux.
# Its argument is the folder in which check_windows_and_macos.sh has worked. It is for Debian 12, with wine and wine64.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
python=$root/.venv/bin/python
cd "$1"

[[ -d windows ]] || micromamba create --quiet --yes --prefix "$PWD/windows" --platform win-64 --channel conda-forge python=3.11
[[ -d site ]] || "$python" -m pip install --quiet --target site --no-deps --only-binary :all: --platform win_amd64 \
    --python-version 3.11 --constraint "$root/constraints.txt" \
    torch colorama filelock fsspec jinja2 markupsafe mpmath networkx sympy tqdm typing-extensions
rm -rf package && mkdir package
cp -r "$root/core/leanadam" package
cp build-win-64/_native.pyd package/leanadam

"$python" "$root/tests/release/everyday_use.py" >linux.txt
# Wine lacks a call that Intel's OpenMP makes to place its threads. Python starts there only if its output goes to pipes.
WINEPREFIX=$PWD/wine WINEDEBUG=-all WINEDLLOVERRIDES="mscoree,mshtml=" WINEPATH=$PWD/windows/Library/bin \
    KMP_AFFINITY=disabled PYTHONPATH="$PWD/site;$PWD/package" \
    wine windows/python.exe "$root/tests/release/everyday_use.py" </dev/null 2> >(cat >&2) | tr -d '\r' >windows.txt
diff linux.txt windows.txt
echo "Windows, under Wine: $(wc -l <windows.txt) runs gave the bits of Linux"
