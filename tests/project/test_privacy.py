"""Files that users pass on hold no folder of theirs, no source text and no comment."""

import importlib.util
import json
import re
import sys
from pathlib import Path

import pytest
import torch

import offramp
from offramp._compiler.importer.origins import _source
from offramp._ir.sources import file_and_line, without_folders
from toy_backend import toy_installed  # noqa: F401

MODEL = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        secret_name = super().forward(x).tanh()  # secret File "/secret/a.py", line 1, in secret
        torch._check(secret_name.sum().long().item() < 100)  # secret
        return secret_name.cumsum(0)
"""


@pytest.mark.usefixtures("toy_installed")
def test_no_written_file_holds_a_path_or_source_text(tmp_path):
    source = tmp_path / "secret földer" / "net.py"
    source.parent.mkdir()
    source.write_text(MODEL)
    spec = importlib.util.spec_from_file_location("net", source)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    torch.manual_seed(0)
    model, x = module.Net(4, 4).eval(), torch.randn(3, 4)

    program = offramp.lower(model, (x,), backends=["toy"], exclude_ops=["aten.cumsum"])
    assert {node.source for part in program.plan.partitions for node in part.nodes} >= {"net.py:6"}
    program.save(tmp_path / "m.offramp")
    offramp.to_pte(model, (x,), path=tmp_path / "m.pte", backends=["xnnpack"])
    wrong = offramp.lower(
        model, (x,), backends=[offramp.backend("toy", wrong="tanh")], verify=False
    )
    report = offramp.check(model, wrong, (x,), reproducer=tmp_path / "node.pt2")
    profile = program.profile(x)
    texts = [program.plan.to_html(profile=profile), profile.to_trace(), str(program.plan)]
    texts += map(json.dumps, (program.plan.to_dict(), report.to_dict() | {"reproducer": None}))
    files = [(tmp_path / name).read_bytes() for name in ("m.offramp", "m.pte", "node.pt2")]
    for contents in *files, *(text.encode() for text in texts):
        for private in "secret", str(tmp_path), sys.prefix, str(Path(offramp.__file__).parent):
            assert private.encode() not in contents


def test_a_version_1_file_loses_its_source_text_when_it_is_saved_again(tmp_path):
    old = Path(__file__).parents[1].joinpath("golden") / "v1-xnnpack.offramp"
    assert b"self.embed" in old.read_bytes()
    program = offramp.load(old)
    program.save(tmp_path / "new.offramp")
    assert b"self.embed" not in (tmp_path / "new.offramp").read_bytes()
    assert "self.embed" not in program.plan.to_html()
    assert re.fullmatch(r".*record\.py:\d+", program.plan.partitions[-1].nodes[0].source)


@pytest.mark.parametrize(
    ("path", "short"),
    [
        ("/home/ana/my work/net.py", "net.py"),
        ("../private/net.py", "net.py"),
        ("~/private/net.py", "net.py"),
        (r"C:\Users\ana\net.py", "net.py"),
        (r"\\server\share\net.py", "net.py"),
        ("/tmp/ipykernel_7/123.py", "123.py"),
        ("<stdin>", "<stdin>"),
        ("/home/ana/env/lib/site-packages/timm/vit.py", "timm/vit.py"),
        (r"D:\env\Lib\site-packages\timm\vit.py", "timm/vit.py"),
        ("/usr/lib/python3/dist-packages/timm/vit.py", "timm/vit.py"),
        ("/env/site-packages/../../private/net.py", "net.py"),
    ],
)
def test_a_source_is_a_file_and_a_line(path, short):
    trace = f'File "{path}", line 3, in forward\n    y = x[1:2]  # note\n'
    trace += '  File "/env/site-packages/torch/nn/modules/linear.py", line 9, in forward\n    f()'
    assert _source(trace) == file_and_line(f"{path}:3: y = x[1:2]  # a:4: b") == f"{short}:3"


@pytest.mark.parametrize(
    ("message", "short"),
    [
        ("cannot open /home/ana/sdk/libQnn.so: denied", "cannot open libQnn.so: denied"),
        ("no file '/home/ana/my own old work/a b.bin'", "no file 'a b.bin'"),
        (r"at C:\Program Files\sdk\op.cc:12 (bad)", "at op.cc:12 (bad)"),
        ("[/build/src/op.cc:7] and/or x / y, (a+b)/c/d", "[op.cc:7] and/or x / y, (a+b)/c/d"),
        ("see https://example.org/docs/ops", "see https://example.org/docs/ops"),
    ],
)
def test_a_message_loses_its_folders(message, short):
    assert without_folders(message) == short
