#!/usr/bin/env bash
# Runs the core's and the trainers' tests on the oldest Python, torch and other dependencies that pyproject.toml allows.
# torch is conda-forge's CPU build, so this needs micromamba. Any arguments go to pytest, in place of the usual tests.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$root"

oldest() { grep -oP "\"$1>=\K[\d.]+" pyproject.toml | head -1; }

micromamba create --yes --quiet --prefix "$work/env" --channel conda-forge \
    "python=$(oldest '')" "pytorch-cpu=$(oldest torch)" pip
for name in torch tqdm typing-extensions transformers accelerate lightning; do
    echo "$name==$(oldest "$name").*"
done >"$work/oldest.txt"
"$work/env/bin/python" -m pip install --quiet --constraint "$work/oldest.txt" --no-binary torch ".[hf,lightning]" \
    pytest hypothesis ml-dtypes omegaconf bitsandbytes "jsonargparse[signatures]" "peft<0.18" "torchao<0.14"

(($#)) || set -- tests/{conformance,state,options,placement,gradients} \
    tests/checkpoint/test_{first_release,golden,resharding,templates}.py \
    tests/distributed/test_{engines,fsdp1,taken_gradients}.py \
    tests/hf_adapter/test_trainer.py tests/lightning_adapter/test_lightning.py
# Python 3.10 reads the keywords' type hints in another way, and Lightning 2.4's fit() takes no weights_only.
left_out="triton or transformers_4 or typed_keywords or a_lightning_checkpoint_with_a_config"
"$work/env/bin/python" -m pytest -p no:cacheprovider --quick -k "not ($left_out)" "$@"
