"""The SDK's own pieces, as a plugin uses them."""

import dataclasses
import weakref

import numpy as np
import pytest

from offramp._ir.dims import symbol
from offramp.sdk import (
    Builder,
    FormatError,
    Op,
    Quantization,
    Refused,
    Subgraph,
    Sym,
    Value,
    broadcast_shapes,
    evaluate,
    ops,
)

N = symbol("n")


def floats(*shape):
    return Value("float32", shape)


def max_pool():
    return ops.MaxPool(
        input=floats(1, 4, 8, 9),
        output=floats(1, 4, 4, 4),
        kernel=(2, 3),
        stride=(2, 3),
        padding=(0, 1),
        dilation=(2, 1),
        ceil_mode=True,
    )


def test_printing_a_view_handles_none_of_its_fields():
    node = ops.Clamp(input=floats(2), output=floats(2), maximum=6.0)
    assert "maximum=6.0" in f"{node}"
    assert node._unread() == {"maximum": 6.0}


def test_explicit_padding_handles_only_padding_and_ceil_mode():
    node = max_pool()
    assert node.explicit_padding == ((0, 1), (1, 2))
    assert list(node._unread()) == ["stride", "dilation"]


def test_the_overhang_is_the_same_with_channels_last():
    node = max_pool()._as_channels_last(floats(1, 8, 9, 4), floats(1, 4, 4, 4))
    assert node.overhang == dataclasses.replace(node).overhang == (1, 1)


def test_a_view_takes_no_function_that_released_visitors_have_not_heard_of():
    with pytest.raises(ValueError, match="must be one of max, min"):
        ops.ArgReduce(function="median", input=floats(2), axis=0, output=Value("int64", ()))


def test_sizes_in_a_payload_of_ones_own():
    assert evaluate(Sym.from_text((N * 3 // 2 + 1).to_text()), {"n": 5}) == 8
    with pytest.raises(FormatError):
        Sym.from_text("n +")


def test_evaluate_reaches_into_attributes():
    assert evaluate(((N, 2), "n", 0.5, None), {"n": 3}) == ((3, 2), "n", 0.5, None)
    assert Op("pad", (floats(2),), (floats(2),), {"ends": ((0, N),)}).is_dynamic
    assert Op("sum", (floats(N),), (floats(),)).is_dynamic
    assert not Op("sum", (floats(2),), (floats(),), {"axes": (0,)}).is_dynamic


def test_shapes():
    assert broadcast_shapes((N, 1, 3), (2, 1), ()) == (N, 2, 3)
    assert floats(2, 3).fixed_shape == (2, 3)
    with pytest.raises(Refused, match="dynamic"):
        _ = floats(N).fixed_shape


def test_like_keeps_one_scale_and_refuses_several():
    def quantized(*scales):
        how = Quantization(scale=np.float32(scales), zero_point=np.int32([3]), minimum=3)
        return Value("int8", (2,), np.int8([1, 2]), quantization=how)

    made = quantized(0.5).like((1, 4))
    assert (made.dtype, made.shape, made.is_constant) == ("int8", (1, 4), False)
    assert made.quantization.scale.shape == (1, 1)
    assert made.quantization.is_same_as(quantized(0.5).quantization)
    with pytest.raises(Refused, match="several scales"):
        quantized(0.5, 0.25).like((2,))


def test_constant_indices():
    graph, indices = Builder(None, "node", list, False, {}), Value.of(np.int8([-100, 0, 127]))
    made = graph.constant_indices(indices, 300, wraps=True)
    assert (made.dtype, made.data.tolist()) == ("int32", [200, 0, 127])
    for size, wraps in (300, False), (127, True):
        with pytest.raises(Refused, match="out of range"):
            graph.constant_indices(indices, size, wraps=wraps)
    with pytest.raises(Refused, match="32 bits"):
        graph.constant_indices(indices, 2**32, wraps=True)


def sample_graph():
    x, square, unused, low, high, total = (floats(2) for _ in range(6))
    steps = (
        Op("mul", (x, x), (square,)),
        Op("copy", (square,), (unused,)),
        Op("sort", (square, Value.of(np.float32([5, 5]))), (low, high)),
        Op("add", (low, high), (total,)),
    )
    return Subgraph((x,), (total, low), steps)


def test_readers_and_pruning():
    graph = sample_graph()
    readers, (mul, copy, sort, add) = graph.readers(), graph.ops
    assert readers[graph.inputs[0]] == [mul, mul]
    assert readers[mul.outputs[0]] == [copy, sort]
    assert readers[copy.outputs[0]] == []
    assert graph.pruned().ops == (mul, sort, add)


def test_interpret_frees_what_is_dead_and_gives_arrays_of_the_callers_own():
    made = {}

    def compute(op, operands):
        if op.type == "sort":
            return np.minimum(*operands), np.maximum(*operands)
        if op.type == "add":
            assert made["mul"]() is None
            assert made["copy"]() is None
        result = {"mul": np.multiply, "add": np.add, "copy": np.copy}[op.type](*operands)
        made[op.type] = weakref.ref(result := result.astype(np.float64))
        return result

    total, low = sample_graph().interpret([np.float32([2, 3])], compute)
    assert (total.tolist(), low.tolist(), total.dtype) == ([9, 14], [4, 5], np.float32)

    x, y, given = floats(2), floats(2), np.float32([1, 2])
    flip = Subgraph((x,), (y,), (Op("flip", (x,), (y,)),))
    (flipped,) = flip.interpret([given], lambda op, operands: operands[0][::-1])
    assert flipped.flags.c_contiguous
    assert not np.shares_memory(flipped, given)
