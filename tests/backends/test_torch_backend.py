"""A file names the ops of its torch partitions, so the interpreter trusts none of them."""

import pytest
import torch

from offramp import OfframpError
from offramp._backends.torch.interpreter import run_node
from offramp._ir.graph import Named, Node, Origin
from offramp._ir.values import Value


def constant(*elements, dtype=torch.float32):
    return Value.of(torch.tensor(elements, dtype=dtype).numpy())


def run(op, /, **args):
    return run_node(Node(op, args, (), Origin("edited")), {}, {})


@pytest.mark.parametrize("op", ["aten.from_file.default", "aten.from_file.", "aten.from_file"])
def test_no_spelling_of_an_op_touches_a_file(op, tmp_path):
    with pytest.raises(OfframpError):
        run(op, filename=str(tmp_path / "made"), shared=True, size=4)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "op",
    [
        *("aten.save.default", "aten.manual_seed.default", "aten.set_grad_enabled.default"),
        *("aten._reshape_alias.default", "aten.set.source_Tensor", "aten.mul.left_t"),
        *("aten._sparse_coo_tensor_unsafe.default", "aten.fbgemm_linear_fp16_weight.default"),
        *("aten.adaptive_max_pool2d_backward.default", "quantized.linear_prepack.default"),
        *("c10d.barrier.default", "profiler._record_function_enter.default"),
    ],
)
def test_unsafe_ops_are_denied(op):
    with pytest.raises(OfframpError, match="may not call"):
        run(op)


@pytest.mark.parametrize("op", ["python.eval", "load_library.__self__.aten", "os.system.default"])
def test_only_operators_have_names(op):
    with pytest.raises(OfframpError, match="has no operator"):
        run(op)


def test_nothing_writes_to_a_weight():
    weight = constant(1, 2)
    with pytest.raises(OfframpError, match="writes to its operands"):
        run("aten.zero_.default", self=weight)
    with pytest.raises(OfframpError, match="write to its operands"):
        run("higher_order.auto_functionalized", _op=Named("op", "aten.zero_.default"), self=weight)
    x = constant([1, 2], [3, 5])
    statistics = {"running_mean": weight, "running_var": weight}
    how = {"training": True, "momentum": 0.5, "eps": 0.1}
    run("aten.native_batch_norm.default", input=x, weight=None, bias=None, **statistics, **how)
    assert weight.data.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "operands"),
    [
        ("pow", (10, 10**9)),
        ("lshift", (1, 10**12)),
        ("round", (1, -(10**9))),
        ("mul", (2**2000, 2**2000)),
        ("mul", ("text", 10**12)),
        ("mul", ((1,), 10**12)),
    ],
)
def test_python_arithmetic_is_bounded(name, operands):
    with pytest.raises(OfframpError, match=r"too large|not a number"):
        run(f"python.{name}", a0=operands[0], a1=operands[1])


X = constant([1, 2], [3, 4])
OUT_OF_BOUNDS = {
    "aten.as_strided.default": {"self": X, "size": (9,), "stride": (1 << 20,)},
    "aten._unsafe_index.Tensor": {"self": X, "indices": (constant(1 << 40, dtype=torch.int64),)},
    "aten._fft_r2c.default": {"self": X, "dim": (1 << 30,), "normalization": 0, "onesided": True},
    "aten.native_batch_norm.default": {
        "input": X,
        "weight": None,
        "bias": None,
        "training": False,
        "momentum": 0,
        "eps": 1,
        "running_mean": constant(),
        "running_var": constant(),
    },
    "aten.segment_reduce.default": {
        "data": X,
        "reduce": "sum",
        "unsafe": True,
        "lengths": constant(1 << 30, dtype=torch.int64),
    },
    "aten.zeros.default": {"size": (2, 2), "layout": Named("layout", "sparse_coo")},
}


@pytest.mark.parametrize("op", OUT_OF_BOUNDS)
def test_arguments_that_reach_outside_a_tensor_are_errors(op):
    with pytest.raises(OfframpError, match="failed in PyTorch"):
        run(op, **OUT_OF_BOUNDS[op])
