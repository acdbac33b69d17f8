"""Elementwise functions against eager, element by element, over all of float32."""

import math
import pickle
import platform
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import offramp
from cases import net
from offramp_xnnpack.runtime.hazards import Hazards

INF, NAN = math.inf, math.nan


def from_torch(names):
    return {name: getattr(torch, name) for name in names.split()}


UNARY = from_torch(
    "abs neg sign square reciprocal sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan "
    "asin acos atan sinh cosh tanh asinh acosh atanh erf floor ceil trunc round sigmoid relu "
    "isnan isinf logical_not"
) | {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "relu6": F.relu6,
    "elu": F.elu,
    "negative_elu": lambda x: F.elu(x, -2.0),
    "leaky_relu": lambda x: F.leaky_relu(x, 3.0),
    "crossed_clamp": lambda x: x.clamp(2, 1),
    "cube": lambda x: x**3,
    "root": lambda x: x**0.3,
    "as_bool": lambda x: x.bool(),
    "at_least": lambda x: torch.maximum(x, torch.tensor(0.5)),
    "guarded_log": lambda x: torch.where(x > 0, x.log(), x),
    "masked": lambda x: x.masked_fill(x.isnan(), -INF),
}
BINARY = from_torch(
    "add sub mul div floor_divide remainder fmod pow maximum minimum atan2 copysign "
    "eq ne lt le gt ge"
) | {
    "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "and": lambda a, b: (a > 0) & (b > 0),
    "or": lambda a, b: (a > 0) | (b > 0),
    "xor": lambda a, b: (a > 0) ^ (b > 0),
}
ABSOLUTE_ERROR = {
    # These cancel in their negative tail, in PyTorch's float32 kernels as well.
    **dict.fromkeys(["gelu", "gelu_tanh", "hardswish", "hardsigmoid"], 1e-6),
    # How well the reduced angle is known.
    **dict.fromkeys(["sin", "cos", "tan"], 1e-11),
    # Its sigmoid turns denormal first.
    "silu": 2e-36,
}


# XNNPACK picks its kernels as it is loaded, from the flags in cpuinfo's table.
WITH_SSE2 = """
import ctypes, pickle, sys
import offramp
from offramp_xnnpack.installation import locate
from offramp_xnnpack.runtime.hazards import Hazards

Hazards.in_inputs = Hazards.with_alarm = lambda *_: None
cpuinfo = ctypes.CDLL(locate().with_name("libofframp_et_threadpool.so"))
cpuinfo.cpuinfo_initialize()
ctypes.memset(ctypes.addressof(ctypes.c_bool.in_dll(cpuinfo, "cpuinfo_isa")), 0, 64)
pickle.dump(offramp.load(sys.argv[1])(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
"""


def lowered(table, *args):
    module = net(lambda _, *xs: {name: function(*xs) for name, function in table.items()})
    program = offramp.lower(module.eval(), args, backends=["xnnpack"])
    assert [partition.backend for partition in program.plan.partitions] == ["xnnpack"]
    return program


@pytest.fixture(scope="module", params=["native", "sse2", "numpy"])
def on_xnnpack(request, tmp_path_factory):
    """Each instruction set has its own kernels, which differ at the ends of their ranges.

    The adapter's checks would move these calls to NumPy, so each route is forced in turn.
    """

    def here(table, *args):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Hazards, "in_inputs", lambda *_: request.param == "numpy")
            patch.setattr(Hazards, "with_alarm", lambda *_: None)
            return lowered(table, *args)(*args)

    if request.param != "sse2":
        return here
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("needs Linux on x86-64")
    path = tmp_path_factory.mktemp("sse2") / "functions.offramp"

    def run(table, *args):
        lowered(table, *args).save(path)
        arrays = pickle.dumps([x.numpy() for x in args])
        output = subprocess.check_output([sys.executable, "-c", WITH_SSE2, path], input=arrays)
        return {name: torch.from_numpy(array) for name, array in pickle.loads(output).items()}

    return run


def assert_each_close(actual, expected, inputs, absolute=2e-38):
    close = torch.isclose(actual.double(), expected.double(), 1e-5, absolute, equal_nan=True)
    close &= (actual != 0) | (expected != 0) | (actual.double().signbit() == expected.signbit())
    assert close.all(), [tensor[~close][:8] for tensor in (*inputs, actual, expected)]


@pytest.fixture(scope="module")
def unary(on_xnnpack):
    near = torch.logspace(-7, -1, 50)
    size = torch.cat(
        [
            torch.logspace(-36, 38.5, 3000),
            torch.linspace(0, 100, 4001),
            torch.arange(1, 200) * (math.pi / 2),
            1 + near,
            1 - near,
            torch.tensor([INF, NAN, torch.finfo().max]),
        ]
    )
    x = torch.cat([size, -size])
    return x, on_xnnpack(UNARY, x)


@pytest.mark.parametrize("name", UNARY)
def test_unary(unary, name, request):
    x, results = unary
    expected = UNARY[name](x.double()).to(results[name].dtype)
    kept = torch.ones_like(x, dtype=torch.bool)
    # `test_large_angles` has the others.
    if name in ("sin", "cos", "tan"):
        kept = ((x.abs() < 1e6) & (expected.abs() < 1e7)) | ~x.isfinite()
    if name in ("elu", "leaky_relu") and "sse2" in request.node.name:
        kept = x != 0  # These kernels give +0.0 for -0.0.
    absolute = ABSOLUTE_ERROR.get(name, 2e-38)
    assert_each_close(results[name][kept], expected[kept], [x[kept]], absolute)


def test_large_angles(unary):
    x, results = unary
    large = (x.abs() >= 1e6) & (x.abs() < 1e12)  # The adapter runs larger ones in NumPy.
    for name in ("sin", "cos"):
        assert (results[name] - UNARY[name](x))[large].abs().max() < 1e-5
        assert results[name][x.isfinite()].abs().max() <= 1 + 1e-6


def test_square_roots_of_squares_are_exact(on_xnnpack):
    whole = torch.arange(4096.0)
    assert torch.equal(on_xnnpack({"root": torch.sqrt}, whole**2)["root"], whole)


@pytest.fixture(scope="module")
def binary(on_xnnpack):
    size = torch.tensor([0, 1e-10, 0.1, 0.3, 0.5, 1, 2, 3, 7.5, 1000, 1e10, INF, NAN])
    a, b = torch.cartesian_prod(*[torch.cat([size, -size])] * 2).T.contiguous()
    return a, b, on_xnnpack(BINARY, a, b)


@pytest.mark.parametrize("name", BINARY)
def test_binary(binary, name):
    a, b, results = binary
    actual, expected = results[name], BINARY[name](a, b)
    if name in ("maximum", "minimum"):
        # Which of two zeros PyTorch picks depends on its release.
        expected = expected.where((a != 0) | (b != 0) | (actual != 0), actual)
    assert_each_close(actual, expected, [a, b])
