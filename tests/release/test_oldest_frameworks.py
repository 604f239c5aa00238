"""The adapters' own tests, on the oldest transformers, accelerate and Lightning that pyproject.toml allows."""

import os
import re
import sys
from pathlib import Path

from support.training import ROOT, run_python

SCRIPT = """
import sys
sys.modules["datasets"] = None  # the Trainer would import the current one, which needs a newer huggingface_hub
import accelerate, lightning, pytest, transformers
print(*(f"{each.__name__}=={each.__version__}" for each in (accelerate, lightning, transformers)))
sys.exit(pytest.main(sys.argv[1:]))
"""
FILES = [ROOT / "tests/hf_adapter/test_trainer.py", ROOT / "tests/lightning_adapter/test_lightning.py"]
SHORT = "(resumes_exactly and adamw_8bit) or taking_gradients or two_optimizers or the_trainers_arguments or short_name"


def test_the_oldest_frameworks_work_together(request):
    folders = [Path(sys.prefix) / "transformers-4", Path(sys.prefix) / "oldest-trainers", ROOT / "tests"]
    selection = "not transformers_4" if request.config.getoption("full") else SHORT
    environment = {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = run_python("-c", SCRIPT, *FILES, "-qp", "no:cacheprovider", "-k", selection, **environment)
    assert " passed" in output
    for name in ("accelerate", "lightning", "transformers"):
        (oldest,) = re.findall(rf'"{name}>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
        assert f"{name}=={oldest}." in output
