import re
import sys

import pytest

from support.training import ROOT, run_python


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the open files in /proc")
@pytest.mark.parametrize("frameworks", [[], pytest.param(["lightning"], marks=pytest.mark.full)])
def test_importing_training_and_the_commands_need_nothing_that_windows_lacks(frameworks):
    script = ROOT / "tests/release/without_posix.py"
    assert "'placement': 'swap'" in run_python("-X", "warn_default_encoding", script, *frameworks)


def test_no_module_starts_by_importing_one_that_windows_lacks():
    """For the adapters' modules that load only with their frameworks."""
    paths = [path for folder in ("core", "integrations") for path in (ROOT / folder).rglob("*.py")]
    posix = re.compile(r"^(import|from) (fcntl|grp|pty|pwd|readline|resource|syslog|termios|tty)\b", re.MULTILINE)
    assert paths
    assert [path for path in paths if posix.search(path.read_text(encoding="utf-8"))] == []
