#!/usr/bin/env bash
# Cross-compiles the kernel for aarch64, and under qemu-user holds it to the torch backend, and to the golden
# checkpoints, which were written on x86-64. It is for Debian 12, with g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Debian's Python for Arm, unpacked here, with package lists of its own.
mkdir -p lists/partial
apt=(apt-get -qq -o APT::Architectures=arm64 -o APT::Architecture=arm64 -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o APT::Sandbox::User=root)
"${apt[@]}" update
"${apt[@]}" download python3.11-minimal libpython3.11-{minimal,stdlib,dev} libc6 libgcc-s1 libstdc++6 zlib1g libexpat1 \
    libffi8 libssl3 libbz2-1.0 liblzma5 libuuid1 libsqlite3-0
for package in *.deb; do dpkg-deb --extract "$package" arm; done

pip=("$root/.venv/bin/pip" install --quiet --target site)
"${pip[@]}" --no-deps --only-binary :all: --platform manylinux_2_28_aarch64 torch==2.8.0 # a CPU build, of 100 MB
"${pip[@]}" pytest sympy typing-extensions
cp -r "$root/core/leanadam" site
aarch64-linux-gnu-g++ -std=c++20 -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra -shared -fPIC -pthread \
    -DLEANADAM_KERNEL=baseline_kernel -Iarm/usr/include{,/python3.11} "$root"/core/csrc/{kernel,module}.cpp \
    -o site/leanadam/_native.so

# Naming a test device keeps the tests from needing hypothesis.
LEANADAM_TEST_DEVICE=none PYTHONPATH=$work/site qemu-aarch64 -cpu neoverse-n1 -L arm arm/usr/bin/python3.11 \
    -m pytest -q -p no:cacheprovider "$root"/tests/{checkpoint/test_golden.py,conformance/test_rounding.py} \
    -k "golden or (change_no_bit and torch)"
