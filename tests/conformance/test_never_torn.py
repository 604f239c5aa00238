"""Law 10: after a signal or an exception, each parameter's weights, state and count belong to one and the same step."""

import contextlib
import faulthandler
import signal
import sys
import threading

import pytest
import torch

import leanadam
from support.interrupts import assert_each_is_of_one_step, failing_launch
from support.training import assert_same, give_gradients, make_params, snapshot, train


@pytest.fixture
def small_tiles(monkeypatch):
    for name in ("backends.reference.TILE", "placement.disk._WINDOW"):
        monkeypatch.setattr(f"leanadam.{name}", 4000)
    monkeypatch.setattr("leanadam.placement.updater.TILE", 500)


def before_a_step(build):
    """Its first parameter is strided, so that every backend takes it in several launches."""
    params = make_params(torch.bfloat16)
    params[0].data = params[0].data.t().contiguous().t()
    optimizer = train(build(params), 1)
    give_gradients(params, 1)
    return optimizer


@pytest.mark.usefixtures("small_tiles")
def test_an_exception_leaves_each_parameter_whole(case):
    stepped = before_a_step(case.build)
    before = snapshot(stepped)
    stepped.step()
    for launches in (1, 2):
        optimizer = before_a_step(case.build)
        with failing_launch(after=launches), pytest.raises(torch.OutOfMemoryError):
            optimizer.step()
        # Muon's first launches change nothing. Its own tests go on to the later ones.
        assert assert_each_is_of_one_step(optimizer, before, snapshot(stepped)) > 0 or case.is_muon


@pytest.mark.parametrize("state", ["int4", "lossless"])
@pytest.mark.parametrize("raises", [False, True], ids=["saving", "raising"])
def test_a_signal_at_any_call_of_a_step_is_handled_between_steps(state, raises):
    def build(params):
        return leanadam.AdamW(params, state=state, weights="kahan")

    def handler(*_):
        if raises:
            raise KeyboardInterrupt
        seen.append(snapshot(optimizer))

    def step_with_a_signal(at):
        """Returns how many calls and returns it made."""
        events = 0

        def count(*_):
            nonlocal events
            events += 1
            if events == at:
                signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)

        sys.setprofile(count)
        try:
            optimizer.step()
        finally:
            sys.setprofile(None)
        return events

    optimizer, seen = before_a_step(build), []
    before, events = snapshot(optimizer), step_with_a_signal(at=0)
    after, stock = snapshot(optimizer), signal.signal(signal.SIGUSR1, handler)
    try:
        for at in range(1, events, events // 25):
            optimizer = before_a_step(build)
            with pytest.raises(KeyboardInterrupt) if raises else contextlib.nullcontext():
                step_with_a_signal(at)
            found = snapshot(optimizer) if raises else seen.pop()
            assert_same(found, after if found["state"][0]["step"] == 2 else before)
            assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, stock)
        torch.set_grad_enabled(True)  # which an exception at the wrong call of torch's own leaves off


def test_a_c_librarys_handler_outlasts_a_step(tmp_path):
    calls = []
    stock = signal.signal(signal.SIGUSR1, lambda *_: calls.append(1))
    with (tmp_path / "traceback").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        try:
            train(leanadam.AdamW(make_params()), 1)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, stock)
    assert calls == [1]
    assert "test_never_torn" in (tmp_path / "traceback").read_text()
