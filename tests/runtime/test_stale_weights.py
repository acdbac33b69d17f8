"""A program gives one model's answer or an error, whatever happens to its weights or its file."""

import copy
import os
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import offramp
from cases import net
from offramp._format.container import MAPPED_FROM

IDS = torch.tensor([0, 900])


def saved_table(path, seed, nbytes):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(nbytes // 128, 32), nn.Linear(32, 4)).eval()
    offramp.lower(model, (IDS * 0,), backends=["xnnpack"]).save(path)
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Three files, of which the first two are large enough to be mapped, and their models."""
    folder = tmp_path_factory.mktemp("versions")
    sizes = {"old": MAPPED_FROM, "new": MAPPED_FROM, "small": 1 << 17}
    return {
        name: (folder / name, saved_table(folder / name, seed, nbytes))
        for seed, (name, nbytes) in enumerate(sizes.items())
    }


def loaded_copy(files, name, folder):
    path = shutil.copyfile(files[name][0], folder / "model.offramp")
    return path, offramp.load(path, threads=1)


@pytest.mark.parametrize("replacement", ["new", "small"])
@pytest.mark.parametrize("called", [False, True])
def test_a_mapped_file_that_is_overwritten_is_an_error(files, replacement, called, tmp_path):
    path, program = loaded_copy(files, "old", tmp_path)
    twin = copy.copy(program)
    if called:
        program(IDS)
    before = os.stat(path)
    shutil.copyfile(files[replacement][0], path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    uses = (program, twin, program.profile, lambda _: program.save(tmp_path / "again.offramp"))
    for use in uses:
        with pytest.raises(offramp.FormatError, match=r"model\.offramp was overwritten"):
            use(IDS)
    assert not (tmp_path / "again.offramp").exists()
    torch.testing.assert_close(offramp.load(path)(IDS), files[replacement][1](IDS))


def test_a_small_file_may_be_overwritten(files, tmp_path):
    path, program = loaded_copy(files, "small", tmp_path)
    path.write_bytes(b"")
    torch.testing.assert_close(program(IDS), files["small"][1](IDS))


def test_a_mapped_file_may_be_touched_copied_again_and_renamed_over(files, tmp_path):
    path, program = loaded_copy(files, "old", tmp_path)
    for change in (
        path.touch,
        lambda: shutil.copyfile(files["old"][0], path),
        lambda: os.replace(shutil.copyfile(files["new"][0], tmp_path / "next"), path),
    ):
        change()
        torch.testing.assert_close(program(IDS), files["old"][1](IDS))


TRUNCATED_DURING_CALLS = """
import os, shutil, sys, threading, numpy as np, offramp
source, path = sys.argv[1:]
ids = np.int64([0, 30000])
for round in range(30):
    shutil.copyfile(source, path)
    program = offramp.load(path, threads=1)
    expected = offramp.load(source, threads=1)(ids)
    writer = threading.Timer(round * 1e-4, os.truncate, (path, 0))
    writer.start()
    try:
        while True:
            assert (program(ids) == expected).all()
    except offramp.FormatError:
        writer.join()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has leases")
def test_truncation_during_a_call_kills_no_process(files, tmp_path):
    command = [sys.executable, "-c", TRUNCATED_DURING_CALLS, files["old"][0], tmp_path / "m"]
    assert subprocess.run(command, timeout=120).returncode == 0


@pytest.mark.parametrize("name", ["m.pte", "m.PT2", "m.safetensors", "weights.bin"])
def test_save_takes_no_other_format_s_name_or_file(files, name, tmp_path):
    (tmp_path / "weights.bin").write_bytes(b"another kind of file")
    with pytest.raises(offramp.OfframpError, match=r"(hold|not) an Offramp program"):
        offramp.load(files["small"][0]).save(tmp_path / name)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"another kind of file"]


def test_a_copy_made_during_a_call_has_a_whole_state():
    def forward(m, x, at):
        m.keys.index_copy_(0, at, x)
        m.values.index_copy_(0, at, x)
        return m.keys[0] - m.values[0]

    model = net(forward, keys=torch.zeros(2000, 256), values=torch.zeros(2000, 256)).eval()
    first, later = torch.tensor([0]), torch.tensor([5])
    program = offramp.lower(model, (torch.randn(1, 256), first), backends=[], threads=1)
    done = threading.Event()

    def work():
        while not done.is_set():
            program(torch.randn(1, 256), first)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        torn = [copy.copy(program)(torch.randn(1, 256), later).any() for _ in range(40)]
    finally:
        done.set()
        thread.join()
    assert not any(torn)


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("0.weight", lambda model: model[0].weight.data[1].mul_(2)),
        ("0.bias", lambda model: model[0].bias.detach().numpy().fill(1)),
        ("1.running_mean", lambda model: model[1].running_mean.add_(1)),
    ],
)
def test_a_write_between_partition_and_lower_is_an_error(name, write, exported):
    model, x = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)).eval(), torch.randn(1, 2, 2, 2)
    given = (torch.export.export(model, (x,)),) if exported else (model, (x,))
    plan = offramp.partition(*given, backends=["xnnpack"])
    program, expected = plan.lower(), model(x)
    write(model)
    with pytest.raises(offramp.OfframpError, match=f"weight '{name}' has changed"):
        plan.lower()
    torch.testing.assert_close(program(x), expected)
