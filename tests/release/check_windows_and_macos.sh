#!/usr/bin/env bash
# Cross-compiles and links the kernel through CMakeLists.txt: for Windows with Zig's Clang, as its wheel is built, and
# for both kinds of Mac. It is for Debian 12, with clang-19, lld-19, llvm-19, cmake, ninja-build and micromamba.
# With a folder as its argument, it works there and keeps the results.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
python=$root/.venv/bin/python
work=${1:-$(mktemp -d)}
[[ $# == 1 ]] || trap 'rm -rf "$work"' EXIT
cd "$work"

[[ -d zig ]] || "$python" -m pip install --quiet --target zig "$(grep -o 'ziglang==[0-9.]*' "$root/pyproject.toml")"
export PYTHONPATH=$work/zig ZIG_GLOBAL_CACHE_DIR=$work/zig-cache PATH=/usr/lib/llvm-19/bin:$PATH

build() { # conda-forge's name for the platform, its packages, the folder of Python's headers, and CMake's arguments
    [[ -d $1 ]] || micromamba create --quiet --yes --prefix "$work/$1" --platform "$1" --channel conda-forge --no-deps $2
    cmake -S "$root" -B "build-$1" -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS=-Werror \
        -DPython_EXECUTABLE="$python" -DPython_INCLUDE_DIR="$work/$1/$3" "${@:4}" >"$1.log"
    cmake --build "build-$1" --target _native --parallel 2 >>"$1.log" || { cat "$1.log"; exit 1; }
}

build win-64 python=3.11 include -DCMAKE_SYSTEM_NAME=Windows -DPython_LIBRARY="$work/win-64/libs/python311.lib"
llvm-readobj --coff-exports build-win-64/_native.pyd | grep -q PyInit__native
# It may need only what every Windows has, and Python's stable ABI.
imports=$(llvm-readobj --coff-imports build-win-64/_native.pyd | grep -oP 'Name: \K.*')
[[ $(grep -viE '^(api-ms-win-.*|kernel32|ntdll|advapi32)\.dll$' <<<"$imports") == python3.dll ]]
echo "Windows: linked"

# Zig has the headers of macOS's C library and a stub of it, and conda-forge has the C++ library.
libc=$work/zig/ziglang/lib/libc
sed 's/arm64e\.x1-/arm64e-/g' "$libc/darwin/libSystem.tbd" >libSystem.tbd # a processor that LLVM 19 doesn't know
for architecture in arm64 x86_64; do
    platform=osx-${architecture#x86_}
    headers="-nostdlibinc -isystem $work/$platform/include/c++/v1 -idirafter $libc/include/any-darwin-any"
    headers+=" -Xclang -fno-cxx-modules" # as with Apple's Clang, or those headers would expect to be modules
    LDFLAGS="-fuse-ld=lld -L$work -L$work/$platform/lib" \
        build "$platform" "python=3.11 libcxx libcxx-headers=20" include/python3.11 -DCMAKE_SYSTEM_NAME=Darwin \
        -DCMAKE_INSTALL_NAME_TOOL=llvm-install-name-tool \
        -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_COMPILER_TARGET="$architecture-apple-macos11" -DCMAKE_CXX_FLAGS="-Werror $headers"
    module=build-$platform/_native.abi3.so
    [[ $(llvm-lipo -archs "$module") == "$architecture"* ]]
    llvm-nm --defined-only --extern-only "$module" | grep -q _PyInit__native
    echo "macOS, $architecture: linked"
done

unset PYTHONPATH
"$root/tests/release/check_wine.sh" "$work"
