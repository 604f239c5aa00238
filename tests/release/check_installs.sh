#!/usr/bin/env bash
# Installs the committed tree three ways, outside the checkout, and runs the main job in each framework from each.
# The frameworks are borrowed from the checkout's environment, which `make test` has filled.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
python=$root/.venv/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$root" clone
"$python" -m pip install --quiet --target tools build abi3audit
PYTHONPATH=tools "$python" -m build --outdir dist -Cbuild-dir="$work/objects" clone >build.log # the wheel is built from the sdist
PYTHONPATH=tools "$python" -m abi3audit --strict dist/*-abi3-*.whl

# Outside the dispatched kernels: no VEX or EVEX instruction, which is all that the compiler's flags could have added.
# Inside them: nothing that runs on import, and no shared symbol that the linker could give to the baseline.
for object in $(find objects/CMakeFiles -name '*.cpp.o'); do
    if [[ $object == *avx* ]]; then
        [[ $(nm --defined-only --extern-only "$object" | grep -cv -e '_kernelE$' -e 'DW.ref') == 0 ]]
        [[ $(readelf --sections --wide "$object" | grep -c init_array) == 0 ]]
    else
        [[ $(objdump -d --no-show-raw-insn "$object" | grep -cP '^\s+[0-9a-f]+:\s+v|%[yz]mm') == 0 ]]
    fi
    echo "$object: sound"
done
cp -r clone/recipes recipes

check() { # a name, the backend to expect, and what to install
    "$python" -m venv "$1"
    "$1/bin/pip" install --quiet --no-deps --no-cache-dir "$3"
    site=$("$1/bin/python" -c "import site; print(site.getsitepackages()[0])")
    "$python" -c "import site; print(site.getsitepackages()[0])" >"$site/frameworks.pth"
    "$1/bin/python" -c "import leanadam; assert leanadam.__file__.startswith('$work/$1/')"
    for recipe in hf_finetune lightning_lm fairseq_translation; do
        "$1/bin/python" "recipes/$recipe.py" --steps 2 >"$1.log" 2>&1 || { cat "$1.log"; exit 1; }
        grep -q "backend $2" "$1.log" || { cat "$1.log"; exit 1; }
        echo "$1: $recipe ran on $2"
    done
}

check wheel native dist/*.whl
check git native "git+file://$work/clone"
CC=/missing CXX=/missing check no-compiler torch dist/*.tar.gz
