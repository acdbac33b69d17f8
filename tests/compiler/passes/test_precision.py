"""float16, bfloat16 and autocast models: where they run, how accurate they are, and their files."""

import copy
import mmap
import tempfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils import _pytree as pytree

import offramp
import pte_files
from cases import net
from lowering_checks import as_module, assert_close, owners, reloaded
from offramp._format import container, oplist
from offramp._ir import half
from offramp._ir.weights import Weights
from offramp._runtime.tensors import dtype_name, to_array
from tiny_architectures import ARCHITECTURES
from toy_backend import toy_installed  # noqa: F401

DTYPES = [torch.bfloat16, torch.float16]
both_dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def mlp(width=32):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width)).eval()


def conv_net():
    layers = [nn.Conv2d(16, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3)]
    model = nn.Sequential(*layers, nn.BatchNorm2d(64)).eval()
    for norm in model[1], model[4]:
        norm.running_var.uniform_(0.5, 2)
        norm.running_mean.normal_()
    return model


def lower(model, *args, backend="xnnpack", fallback=False, **options):
    return offramp.lower(
        as_module(model), args, backends=[backend], fallback=fallback, simulate=True, **options
    )


def engines(program):
    return [owner for owner in owners(program) if owner != "host"]


def in_float32(items):
    return pytree.tree_map_only(
        torch.Tensor, lambda x: x.float() if x.dtype in DTYPES else x, items
    )


def assert_as_accurate_as_eager(program, model, *args, **kwargs):
    exact = copy.deepcopy(model).float()(*in_float32(args), **in_float32(kwargs))
    results = program(*args, **kwargs), model(*args, **kwargs), exact
    for ours, eager, wanted in zip(*map(pytree.tree_leaves, results), strict=True):
        assert (ours.dtype, ours.shape) == (eager.dtype, eager.shape)
        assert (ours - wanted).norm() <= (eager - wanted).norm()


@both_dtypes
@pytest.mark.parametrize("make, shape", [(mlp, (4, 32)), (conv_net, (1, 16, 12, 12))])
def test_one_partition_in_half_the_file(make, shape, dtype, tmp_path):
    model, x = make(), randn(shape)
    lower(model, x).save(tmp_path / "wide.offramp")
    program = lower(model.to(dtype), x.to(dtype), verify=True)
    program.save(tmp_path / "narrow.offramp")
    assert engines(program) == ["xnnpack"]
    for each in program, offramp.load(tmp_path / "narrow.offramp"):
        assert_as_accurate_as_eager(each, model, x.to(dtype))
    saved = (tmp_path / "wide.offramp").stat().st_size - (
        tmp_path / "narrow.offramp"
    ).stat().st_size
    assert saved > 2 * sum(p.numel() for p in model.parameters()) - 4096


@both_dtypes
@pytest.mark.parametrize("backend", ["qnn", "mps", "enn"])
def test_other_engines(backend, dtype):
    model, x = mlp().to(dtype), randn(512, 32).to(dtype)
    program = lower(model, x, backend=backend, verify=True)
    assert engines(program) == [backend]
    assert_close(reloaded(program, simulate=True)(x), model(x), 2e-2)


def test_a_plugin_that_knows_only_float32(toy_installed):  # noqa: F811
    model, x = mlp().bfloat16(), randn(4, 32).bfloat16()
    program = lower(model, x, backend="toy")
    assert owners(program) == ["host", "toy", "host"]
    assert_as_accurate_as_eager(reloaded(program), model, x)


@pytest.mark.parametrize("name, dtype", [("qwen2", torch.bfloat16), ("bert", torch.float16)])
def test_transformers(name, dtype):
    model, kwargs = ARCHITECTURES[name]()
    model = copy.deepcopy(model).to(dtype)
    program = offramp.lower(model, (), kwargs, backends=["xnnpack"], fallback=False)
    assert engines(program) == ["xnnpack"]
    assert_as_accurate_as_eager(program, model, **kwargs)


def test_control_flow_and_a_mutated_input():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.layers(x), lambda x: x * 2, (x.add_(1),))

    model, x = net(forward, layers=mlp()).bfloat16(), randn(4, 32).bfloat16()
    program = lower(model, x.clone())
    assert set(engines(program)) == {"xnnpack"}
    for given in x, x - 2:
        ours, eager = given.clone(), given.clone()
        assert_close((program(ours), ours), (model(eager), eager), 2e-2)


def test_autocast_and_mixed_dtypes():
    def forward(m, x):
        with torch.autocast("cpu", torch.bfloat16):
            h = m.first(x)
            with torch.autocast("cpu", enabled=False):
                island = m.router(h.float())
        return m.last(h.half()), island, h

    model, x = net(forward, first=mlp(), router=nn.Linear(32, 4), last=mlp().half()), randn(4, 32)
    program = lower(model, x)
    assert engines(program) == ["xnnpack"]
    assert_close(program(x), model(x), 2e-2)


RELIES_ON_ROUNDING = {
    "to_int": lambda x: (x * 10.3 + 0.7).to(torch.int32),
    "floor": lambda x: (x / 0.013).floor(),
    "equal": lambda x: (x * 0 + 0.1 == 0.1, (x * 3) / 3 == x, x.abs() + 1 > 1.3),
    "round_trip": lambda x: (x.float() * 1.1).to(x.dtype).t().float(),
    "rounding_error": lambda x: ((y := x.float() * 1.1).to(x.dtype), y - y.to(x.dtype).float()),
    "overflow": lambda x: ((x * 60000).isinf(), (x * 60000).nan_to_num(), (x / 0).nan_to_num()),
    "bits": lambda x: (x * 1.1).view(torch.int16),
    "next": lambda x: torch.nextafter(x, x * 2),
    "random": lambda x: torch.rand_like(x),
    "remainder": lambda x: (x * 100) % 0.3,
}


@both_dtypes
@pytest.mark.parametrize("name", RELIES_ON_ROUNDING)
def test_roundings_that_the_model_relies_on_stay(name, dtype):
    function, x = RELIES_ON_ROUNDING[name], randn(32, 32).to(dtype)
    program = lower(function, x, fallback=name in ("bits", "next", "random", "overflow"))
    results = []
    for each in program, function:
        torch.manual_seed(1)
        results.append(each(x))
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


@both_dtypes
def test_a_row_that_is_masked_throughout(dtype):
    def attend(m, x, keep):
        mask = (~keep).to(x.dtype) * torch.finfo(x.dtype).min
        return (m.scores(x) + mask).softmax(-1)

    model = net(attend, scores=nn.Linear(8, 8)).to(dtype)
    args = randn(8, 8).to(dtype), torch.ones(8, 8, dtype=torch.bool).tril(-1)
    program = lower(model, *args)
    assert engines(program) == ["xnnpack"]
    assert_close(program(*args), model(*args), 1e-2)


@both_dtypes
def test_a_cache_is_updated_in_place(dtype):
    def forward(m, x, position):
        m.cache[:, position] = m.key(x)
        return (x @ m.cache[:, :8].mT).softmax(-1)

    model = net(forward, key=nn.Linear(16, 16))
    model.register_buffer("cache", torch.zeros(1, 64, 16))
    calls = [(randn(1, 1, 16).to(dtype), torch.tensor([n])) for n in range(3)]
    program = lower(model.to(dtype), *calls[0])
    for call in calls:
        assert_close(program(*call), model(*call), 3e-2)
    ops = host_ops(program)
    assert [op.attributes.get("in_place") for op in ops if op.type == "index_put"] == [True]
    assert not any(op.outputs[0].numel > 8 * 16 for op in ops if op.type in ("cast", "unary"))


def host_ops(program):
    (executable,) = saved(program).executables
    steps = [step for step in executable.main.steps if step.backend == "host"]
    graphs = [oplist.decode(s.payload, executable.weights, s.inputs, s.outputs) for s in steps]
    return [op for graph in graphs for op in graph.ops]


def saved(program):
    with tempfile.TemporaryDirectory() as folder:
        program.save(f"{folder}/model.offramp")
        return container.read(f"{folder}/model.offramp")


@both_dtypes
def test_a_large_tied_table_is_stored_once_and_stays_narrow(dtype, tmp_path):
    model = net(
        lambda m, ids: F.linear(m.table(ids), m.table.weight), table=nn.Embedding(9000, 256)
    )
    ids = torch.tensor([[3, 8999]])
    program = lower(model.to(dtype), ids)
    program.save(tmp_path / "tied.offramp")
    assert (tmp_path / "tied.offramp").stat().st_size < 1.01 * model.table.weight.nbytes
    (lookup,) = [op for op in host_ops(program) if op.type == "gather"]
    assert lookup.inputs[0].dtype == dtype_name(dtype)
    assert torch.equal(offramp.load(tmp_path / "tied.offramp")(ids), program(ids))

    # The float32 copy is a read-only mapping, whose pages an engine can release.
    weights = container.read(tmp_path / "tied.offramp").executables[0].weights
    (index,) = weights._narrowed
    owner = wide = weights.get(index, "float32", (9000, 256))
    assert np.array_equal(wide, model.table.weight.float().numpy())
    while not isinstance(owner, mmap.mmap):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj


@pytest.mark.parametrize("backend", ["qnn", "enn"])
@pytest.mark.parametrize("scale", [1e7, 1e-9])
def test_weights_beyond_float16_stay_off_an_fp16_engine(backend, scale):
    model, x = mlp().bfloat16(), randn(4, 32).bfloat16()
    model[2].weight *= scale
    model[2].bias *= 0
    program = lower(model, x, backend=backend, fallback=True)
    assert engines(program) == [backend, "torch"]
    assert any("16-bit floats cannot hold" in refusal.reason for refusal in program.plan.refusals)
    assert_close(program(x), model(x), 2e-2)


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic", "int4"])
def test_quantization(scheme):
    model, x = mlp().bfloat16(), randn(16, 32).bfloat16()
    program = lower(model, x, quantize=scheme, calibration=[(x,)])
    assert engines(program) == ["xnnpack"]
    assert program.plan.quantization.layers == 2
    assert_close(program(x), model(x), 0.2 if scheme == "int4" else 0.05)


def test_pte():
    model = nn.Sequential(nn.Embedding(10, 32), mlp()).bfloat16()
    plan = pte_files.assert_runs(model, torch.tensor([[1, 7]]), tolerance=2e-2)
    assert engines(plan) == ["xnnpack"]


def test_check():
    model, x = conv_net().bfloat16(), randn(1, 16, 8, 8).bfloat16()
    assert offramp.check(model, lower(model, x), (x,)).ok


@pytest.mark.parametrize("autocast", [False, True])
def test_torch_compile(autocast):
    torch.compiler.reset()
    model, x = mlp(), randn(4, 32)
    if not autocast:
        model, x = model.bfloat16(), x.bfloat16()
    options = {"backends": ["xnnpack"], "fallback": False}
    compiled = torch.compile(model, backend="offramp", options=options)
    with torch.autocast("cpu", enabled=autocast):
        assert_close(compiled(x), model(x), 2e-2)
    assert_close(compiled(x), model(x), 1e-4 if autocast else 2e-2)


@both_dtypes
def test_conversions_equal_pytorch(dtype):
    name = dtype_name(dtype)
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    np.testing.assert_array_equal(half.widen(to_array(every), name), every.float().numpy())
    bits = every.float().view(torch.int32)
    steps = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    floats = (bits[:, None] + steps.int()).view(torch.float32)
    with np.errstate(invalid="ignore"):
        rounded = half.widen(half.narrow(floats.numpy(), name), name)
    np.testing.assert_array_equal(rounded, floats.to(dtype).float().numpy())


def test_weights_narrow_only_what_is_exact():
    exact, inexact = randn(8, 8).bfloat16().float().numpy().T, randn(8, 8).numpy()
    weights, plain = Weights._of((), (), narrows=True), Weights()
    for array, nbytes in (exact, 128), (inexact, 256):
        index = weights.add(array)
        assert weights._blocks[index].nbytes == nbytes
        first, second = (weights.get(index, "float32", (8, 8)) for _ in range(2))
        assert np.array_equal(first, array)
        assert first.ctypes.data == second.ctypes.data
        assert first.ctypes.data % 64 == 0
        assert not first.flags.writeable
    assert plain._blocks[plain.add(exact)].nbytes == 256
