import os
from types import SimpleNamespace

import pytest
import torch

import leanadam
from leanadam.cli import main
from leanadam.planner.machine import read_gpu
from support.networks import make_network


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("RTX 4090 24GB", ["RTX4090", "rtx 4090", "4090", 4090, " NVIDIA GeForce RTX 4090\n", "rtx_4090-24g"]),
        ("RTX 4090 Laptop 16GB", ["NVIDIA GeForce RTX 4090 Laptop GPU", "4090 mobile"]),
        ("RTX 4070 Ti Super 16GB", ["4070TiSuper", "RTX 4070 Ti SUPER"]),
        ("A100 80GB", ["A100-80GB", "a100 80 gb", "NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe", "a100:80"]),
        ("A100 40GB", ["A100-PCIE-40GB", "A100SXM40GB"]),
        ("H100 80GB", ["h100", "NVIDIA H100 80GB HBM3", "H100 SXM5"]),
        ("A10G 24GB", ["A10G"]),
        ("T4 16GB", ["Tesla T4"]),
        ("RTX 6000 Ada 48GB", ["NVIDIA RTX 6000 Ada Generation"]),
        ("RX 7900 XTX 24GB", ["7900xtx", "AMD Radeon RX 7900 XTX"]),
    ],
)
def test_a_gpu_goes_by_its_name_as_people_and_drivers_write_it(name, spellings):
    assert {read_gpu(each, 1).name for each in spellings} == {name}


def test_every_choice_is_taken_and_has_less_than_its_nominal_memory():
    with pytest.raises(ValueError, match="choose from") as refusal:
        read_gpu("Voodoo", 1)
    names = str(refusal.value).split("choose from: ")[1].rstrip(".").split(", ")
    assert len(names) > 50
    for name in names:
        gpu = read_gpu(name, 1)
        assert gpu.name == name
        assert 0.89 < gpu.usable_bytes / 2**30 / int(name.split()[-1].removesuffix("GB")) < 1


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("A100", "several sizes. Choose from: A100 40GB, A100 80GB.$"),
        ("rtx 4060 ti", "RTX 4060 Ti 8GB, RTX 4060 Ti 16GB.$"),
        ("4090 48GB", "with its unit"),
        ("RTX 4091", "nearest names are .*RTX 4090 24GB.*Give"),
        ("8xH100", "one GPU's size"),
        ("", "with its unit"),
    ],
)
def test_an_ambiguous_or_unknown_name_gets_the_choices(typed, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["plan", "8B", "--gpu", typed])


def test_what_is_not_given_is_this_machines_and_the_report_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr("leanadam.placement.host_memory._CGROUP", tmp_path)
    report = leanadam.plan(make_network(), "L4")
    assert report.ram_bytes == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert "one L4 24GB with 23.7 GB to use" in str(report)
    assert "this machine's RAM: give --ram" in str(report)
    assert "this machine" not in str(leanadam.plan(make_network(), "L4", "8GB"))

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    with pytest.raises(ValueError, match="no GPU"):
        leanadam.plan(make_network())

    (tmp_path / "memory.max").write_text("2000000000\n")
    cards = [SimpleNamespace(name="Large", total_memory=8 * 10**9), SimpleNamespace(name="Small", total_memory=10**9)]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    one, two = leanadam.plan(make_network()), leanadam.plan(make_network(), gpus=2)
    assert (one.gpu_name, one.gpu_bytes, one.ram_bytes, two.gpu_name) == ("Large", 8 * 10**9, 2 * 10**9, "Small")
    assert "this machine's GPU and RAM" in str(one)
