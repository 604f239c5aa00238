"""`leanadam run` as a process: what it passes on, and what it leaves alone. Few of these import torch."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import time
import venv

import psutil
import pytest

from leanadam import cli
from support.launches import LEANADAM_RUN, launch

NOTHING = "no optimizer was taken over"


def python(code, *flags):
    return (sys.executable, *flags, "-c", code)


def test_arguments_input_and_open_files_reach_the_command_and_its_status_comes_back(tmp_path):
    words = ["--state", "a b", "", "--", "-h", "$HOME", "\u00e9"]
    code = "import json, os, sys; print(json.dumps([sys.argv[2:], input()])); os.write(int(sys.argv[1]), b'x'); exit(7)"
    with (tmp_path / "file").open("w") as file:
        result = launch(*python(code), file.fileno(), *words, status=7, input="typed", pass_fds=[file.fileno()])
    assert json.loads(result.stdout) == [words, "typed"]
    assert (tmp_path / "file").read_text() == "x"


def test_nothing_is_imported_early_and_one_warning_speaks_for_the_whole_tree():
    code = "import sys; print(*sys.modules)"
    plain = subprocess.check_output(python(code), text=True)
    result = launch("sh", "-c", '"$@" && "$@"', "sh", *LEANADAM_RUN, *python(code))
    added = set(result.stdout.split()) - set(plain.split()) - {"sitecustomize"}
    # An editable install's finder imports some of the standard library.
    added = {name for name in added if name.partition(".")[0] not in sys.stdlib_module_names}
    assert added == {"leanadam_run", "leanadam_run.import_hook", "leanadam_run.take_over"}
    assert result.stderr.count(NOTHING) == 1
    assert "torch" not in launch("sh", "-c", "cat /proc/$PPID/maps").stdout


def test_spawned_and_forked_children_of_a_module_wait_for_the_libraries_too(tmp_path):
    """With no torch, to be quick. The full tests have such children take real steps."""
    (tmp_path / "job.py").write_text("""
import multiprocessing, sys
def finders():
    return [type(each).__name__ for each in sys.meta_path]
if __name__ == "__main__":
    for method in ("spawn", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(*pool.apply(finders))
""")
    assert launch("sh", "-c", "PYTHONPATH=.:$PYTHONPATH python -m job", cwd=tmp_path).stdout.count("ImportHook") == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL, signal.SIGSEGV])
def test_a_command_that_dies_by_a_signal_has_the_launcher_die_by_it(number):
    launch("sh", "-c", f"ulimit -c 0; kill -{number:d} $$", status=-number)


COUNTS = """
import os, signal, sys, time
got = []
for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP:
    signal.signal(number, lambda number, _: got.append(number))
if sys.argv[1:]:
    os.setpgid(0, 0)
print(os.getpid(), flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.5)
print("got", *got)
"""


@contextlib.contextmanager
def started(*command, **options):
    """Gives the launcher, once the command has printed a line."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True, **options) as launcher:
        try:
            assert launcher.stdout.readline()
            deadline = time.monotonic() + 60
            while len(psutil.Process(launcher.pid).children()) < 2:
                assert time.monotonic() < deadline
            yield launcher
        finally:
            launcher.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once_whether_the_launcher_or_its_group_is_sent_it(send, number):
    with started(*LEANADAM_RUN, *python(COUNTS)) as launcher:
        send(launcher.pid, number)
        assert (launcher.stdout.read(), launcher.wait()) == (f"got {number:d}\n", 0)


def test_a_command_that_has_left_the_group_still_gets_the_groups_signal():
    with started(*LEANADAM_RUN, *python(COUNTS), "leave") as launcher:
        os.killpg(launcher.pid, signal.SIGTERM)
        assert launcher.stdout.read() == "got 15\n"


def test_ctrl_c_at_a_terminal_arrives_once():
    keyboard, terminal = pty.openpty()
    attach = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
    with started(*python(attach), *LEANADAM_RUN, *python(COUNTS), stdin=terminal) as launcher:
        os.write(keyboard, b"\x03")
        assert (launcher.stdout.read(), launcher.wait()) == ("got 2\n", 0)
    os.close(keyboard)
    os.close(terminal)


def test_under_nohup_a_hang_up_stays_ignored():
    code = "import signal; print(signal.getsignal(signal.SIGHUP).name, signal.pthread_sigmask(signal.SIG_BLOCK, []))"
    assert subprocess.check_output(["nohup", *LEANADAM_RUN, *python(code)], text=True) == "SIG_IGN set()\n"


def test_killing_the_launcher_outright_ends_the_command(tmp_path):
    code = "import os, time; print(os.getpid(), flush=True); time.sleep(20); print('outlived')"
    with started(*LEANADAM_RUN, *python(code), env=os.environ | {"TMPDIR": str(tmp_path)}) as launcher:
        launcher.kill()
        assert launcher.stdout.read() == ""


def test_a_command_that_cannot_start_gets_a_shells_status_and_the_remedy(tmp_path):
    assert launch("no-such-program", status=127).stderr == "leanadam: there is no command 'no-such-program'.\n"
    (tmp_path / "train.py").write_text("print(1)")
    assert "leanadam run python train.py" in launch("train.py", status=126, cwd=tmp_path).stderr
    (tmp_path / "train.py").chmod(0o755)
    assert "leanadam run python ./train.py" in launch("./train.py", status=126, cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--state int5 true", "Did you mean 'int"),
        ("--placement disk true", "needs offload_dir"),
        ("--gradients release --max-grad-norm 1 true", "can't clip"),
        ("--block_size=33 true", "multiple of 32"),
        ("--state int4", "needs a command"),
        ("--monitor true python x.py", "--monitor takes no value"),
        ("--lr 0.1 true", "unrecognized arguments: --lr"),
    ],
)
def test_bad_options_are_refused_before_anything_starts(words, message, capsys, monkeypatch):
    monkeypatch.setattr("leanadam_run.launcher.launch", lambda *_: pytest.fail("it was launched"))
    with pytest.raises(SystemExit) as exit:
        cli.main(["run", *words.split()])
    assert message in f"{exit.value.code}{capsys.readouterr().err}"


def test_options_are_read_as_people_type_them_and_stop_at_the_command(monkeypatch, tmp_path):
    launched = []
    monkeypatch.setattr("leanadam_run.launcher.launch", lambda *given: launched.extend(given))
    monkeypatch.chdir(tmp_path)
    command = ["python", "x.py", "--s", "1", "--state", "q", "--", "-h"]
    cli.main(["run", "--placement=DISK", "--offload_dir", "nvme", "--buffer-bytes", "64MiB", "--", *command])
    assert launched == [command, {"placement": "disk", "offload_dir": str(tmp_path / "nvme"), "buffer_bytes": 2**26}]
    cli.main(["run", "--state-overrides", "lm_head:fp32", "--monitor", "ls"])
    assert json.loads(json.dumps(launched[2:])) == [["ls"], {"state_overrides": {"lm_head": "fp32"}, "monitor": True}]


def test_the_users_own_sitecustomize_and_pythonpath_still_count(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('ran'); owner = 'user'")
    code = "import sitecustomize, sys; print(sitecustomize.owner, 'leanadam_run.take_over' in sys.modules)"
    result = launch(*python(code), PYTHONPATH=str(tmp_path))
    assert result.stdout.split() == ["ran", "ran", "user", "True"]  # the launcher is a Python too
    (tmp_path / "sitecustomize.py").write_text("import no_such_module")
    assert launch(*python("pass"), PYTHONPATH=str(tmp_path)).stderr.count("no_such_module") == 2


def test_a_python_without_leanadam_runs_and_speaks_up_only_if_it_meets_an_optimizer(tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "bitsandbytes/optim").mkdir(parents=True)
    other = tmp_path / "other/bin/python"
    assert launch(other, "-c", "pass").stderr.count("\n") == 1
    errors = launch(other, "-c", "import bitsandbytes.optim", cwd=tmp_path).stderr
    assert f"{other} keeps its own optimizers: install" in errors


@pytest.mark.parametrize("flag", ["-I", "-uE"])
def test_an_isolated_python_is_pointed_out_at_once(flag):
    errors = launch(*python("import sys; print('started', file=sys.stderr)", flag)).stderr
    assert errors.index(f"with {flag},") < errors.index("started") < errors.index(NOTHING)


def test_the_route_for_windows_needs_nothing_of_posix():
    """Here, with the calls that Windows lacks taken away."""
    code = """
import os, shutil, signal, subprocess, sys, tempfile, types
for module, names in ((os, "execv getpgid getpgrp"), (signal, "sigwait sigpending pthread_sigmask SIGCHLD SIGKILL")):
    for name in names.split():
        delattr(module, name)
signal.SIGBREAK, sys.modules["resource"], sys.modules["torch"] = signal.SIGUSR2, None, None
from leanadam_run import command, launcher, process
launcher.sys = process.sys = types.SimpleNamespace(**vars(sys) | {"platform": "win32"})
command.main()
"""
    result = subprocess.run(
        [*python(code), "run", "sh", "-c", "kill -INT $PPID; exit 5"], capture_output=True, text=True
    )
    assert (result.returncode, NOTHING in result.stderr) == (5, True)
