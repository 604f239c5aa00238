import logging

import pytest

from support.fairseq_runs import train

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")


def test_it_says_once_what_runs_and_logs_the_monitors_report(data, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    train(data, tmp_path, "--optimizer adamw_4bit --monitor --max-update 10 --no-save")
    assert caplog.text.count("leanadam runs AdamW4bit: state int4") == 1
    assert caplog.text.count("followed for 10 steps") == 1
