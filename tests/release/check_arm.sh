#!/usr/bin/env bash
# Cross-compiles the kernel for aarch64, and under qemu-user holds it to the torch backend and to the golden checkpoints,
# which were written on x86-64. It needs micromamba, and Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

CONDA_OVERRIDE_GLIBC=2.36 micromamba create --quiet --yes --prefix "$work/arm" --channel conda-forge --platform linux-aarch64 \
    python=3.11 pytorch-cpu
"$root/.venv/bin/pip" install --quiet --no-compile --target . pytest tqdm
cp -r "$root/core/leanadam" .
aarch64-linux-gnu-g++ -std=c++20 -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra -shared -fPIC -pthread \
    -DLEANADAM_KERNEL=baseline_kernel -Iarm/include/python3.11 "$root"/core/csrc/{kernel,module}.cpp -o leanadam/_native.so

tests=$root/tests
LEANADAM_TEST_DEVICE=none PYTHONPATH=$work qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu arm/bin/python3.11 \
    -m pytest -q -p no:cacheprovider "$tests/checkpoint/test_golden.py" "$tests/conformance/test_rounding.py" \
    -k "(golden or change_no_bit) and not triton"
