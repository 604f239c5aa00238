import argparse
import collections
import enum
import gzip
import io
import os
import pickle
import random
import zipfile

import numpy
import pytest
import torch

from leanadam.checkpoint.files import read_file, write_file
from support.training import assert_same, make_params, train

FORMS = [
    pytest.param({"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}, id=f"{name}-{protocol}")
    for name, is_zip in (("archive", True), ("legacy", False))
    for protocol in (1, 2, 4, 5)
]


class Outer:
    class Phase(enum.Enum):
        WARMUP = 1


class Keyworded(int):
    def __new__(cls, *, value):
        return super().__new__(cls, value)

    def __getnewargs_ex__(self):
        return (), {"value": int(self)}


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def state_dict():
    return train(torch.optim.AdamW(make_params()), 1).state_dict()


@pytest.fixture
def file(state_dict, tmp_path):
    torch.save(state_dict, tmp_path / "optimizer.pt")
    return tmp_path / "optimizer.pt"


@pytest.mark.parametrize("form", FORMS)
def test_what_trainers_save_is_read_and_written_back(state_dict, tmp_path, form):
    values = [
        collections.defaultdict(list, loss=[1.0]),
        collections.deque([1.0, 2.0], maxlen=3),
        collections.Counter("aab"),
        argparse.Namespace(lr=[1], folder=tmp_path),
        {b"", b"\xff", frozenset([1j])},
        [range(3), Outer.Phase.WARMUP, Keyworded(value=3), numpy.int64(7), torch.bfloat16, torch.device("cpu")],
    ]
    loop = argparse.Namespace()
    loop.itself = loop
    weight = torch.arange(6.0)
    tensors = [weight, weight[2:], torch.nn.Parameter(torch.ones(2)), torch.ones(0), torch.ones(2).bfloat16()]
    others = [random.Random(3), numpy.eye(2), torch.eye(2).to_sparse(), torch.nn.Linear(2, 2), loop]
    torch.save([state_dict, numpy.float64(0.25), tensors, values, others], tmp_path / "in.pt", **form)

    contents = read_file(tmp_path / "in.pt")
    assert_same(contents[:3], [state_dict, 0.25, tensors])
    write_file(contents, tmp_path / "out.pt")
    _, rate, views, same, (generator, array, sparse, module, loop) = torch.load(tmp_path / "out.pt", weights_only=False)
    assert [(type(each), each) for each in (rate, *same)] == [(type(x), x) for x in (numpy.float64(0.25), *values)]
    assert (same[0].default_factory, same[1].maxlen) == (list, 3)
    assert views[0][2:].data_ptr() == views[1].data_ptr()
    assert generator.random() == others[0].random()
    assert array.tolist() == sparse.to_dense().tolist() == [[1, 0], [0, 1]]
    assert_same(module.state_dict(), others[3].state_dict())
    assert loop.itself is loop


@pytest.mark.parametrize("form", FORMS)
def test_nothing_that_a_file_names_is_run_or_imported(tmp_path, monkeypatch, form):
    (tmp_path / "its_module.py").write_text(f"import os; os.mkdir({str(tmp_path / 'imported')!r})")
    monkeypatch.syspath_prepend(tmp_path)
    torch.save([MakesFolder(tmp_path / "ran"), collections.deque()], saved := io.BytesIO(), **form)
    data = saved.getvalue()
    if not form["_use_new_zipfile_serialization"]:  # which has no checksum to notice the other name
        data = data.replace(b"collections", b"its_module.")
    (tmp_path / "in.pt").write_bytes(data)
    write_file(read_file(tmp_path / "in.pt"), tmp_path / "out.pt")
    assert sorted(os.listdir(tmp_path)) == ["in.pt", "its_module.py", "out.pt"]


def test_newer_dtypes_are_read(tmp_path):
    torch.save(tensors := [torch.ones(3).to(dtype) for dtype in (torch.float8_e4m3fn, torch.uint16)], tmp_path / "file")
    assert_same(read_file(tmp_path / "file"), tensors)


def test_a_changed_bit_is_refused_unless_it_changes_nothing(state_dict, file, request):
    sound, generator, refusals = file.read_bytes(), random.Random(0), 0
    for _ in range(20_000 if request.config.getoption("full") else 300):
        data = bytearray(sound)
        reach = generator.choice([2000, len(data) // 2])  # the pickle and the table of contents, or anywhere
        data[generator.randrange(-reach, reach)] ^= 1 << generator.randrange(8)
        file.write_bytes(data)
        try:
            contents = read_file(file)
        except ValueError:
            refusals += 1
        else:
            assert_same(contents, state_dict)
    assert refusals > 150


def zipped(data, compression):
    with zipfile.ZipFile(result := io.BytesIO(), "w", compression) as archive:
        archive.writestr("run/optimizer.pt", data)
    return result.getvalue()


def legacy(data):
    torch.save(torch.load(io.BytesIO(data)), result := io.BytesIO(), _use_new_zipfile_serialization=False)
    return result.getvalue()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: legacy(data)[:-1], "cut short"),
        (lambda data: bytes(4096) + data[4096:], "starts with zeros"),
        (lambda data: data[:8192] + bytes(4096) + data[12288:], "Bad CRC"),
        (lambda data: b"version https://git-lfs", "git lfs pull"),
        (lambda data: pickle.dumps({}), "not written by torch.save"),
        (gzip.compress, "gzip"),
        (lambda data: zipped(data, zipfile.ZIP_DEFLATED), "compressed archive"),
        (lambda data: zipped(data, zipfile.ZIP_STORED), "unpack the checkpoint"),
    ],
)
def test_a_file_that_cant_be_read_is_refused_with_the_cause(file, change, cause):
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        read_file(file)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_model_is_not_loaded(tmp_path):
    torch.jit.trace(torch.nn.Identity(), torch.ones(1)).save(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="TorchScript"):
        read_file(tmp_path / "model.pt")
