import re

import pytest

import corpus
import hf_finetune
from support.training import ROOT, run_python

CLEAN = "Un caf\u00e9.\n  Indented\nLast line"


def test_with_no_hub_it_says_so_and_trains_from_scratch(tmp_path):
    output = run_python(ROOT / "recipes/hf_finetune.py", "--steps", 8, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    before, after = map(float, re.search(r"loss: ([\d.]+) before, ([\d.]+) after", output).groups())
    assert "from scratch" in output
    assert after < before - 0.5
    assert re.search(r"fp32 Adam: .*int8 state, backend native", output, re.DOTALL)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n"])
def test_text_as_people_save_it_reads_as_clean_text(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes((CLEAN + "\n").replace("\n", newline).encode(encoding))
    assert corpus.read_text(tmp_path / "text") == CLEAN


def test_bad_input_names_its_cause(tmp_path):
    with pytest.raises(SystemExit, match="No such file"):
        hf_finetune.main(["--text", str(tmp_path / "missing")])
    for data in (CLEAN.encode("latin-1"), b"PK\x03\x04\x14\0\0\0"):
        (tmp_path / "text").write_bytes(data)
        with pytest.raises(SystemExit, match="save it as UTF-8"):
            corpus.read_text(tmp_path / "text")
    with pytest.raises(SystemExit, match="Can't load the model"):
        hf_finetune.load_model(str(tmp_path))
    with pytest.raises(SystemExit, match="at least 256"):
        hf_finetune.split([1] * 255)
