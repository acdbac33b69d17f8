"""Payloads as the serializer rewrites them, and as somebody may have edited them."""

import math
import random
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import offramp
from cases import net
from offramp.sdk import Delegate, FormatError, Quantization, RunSettings, Serializer, Value, Weights
from offramp_xnnpack import XnnpackOptions, serializer
from offramp_xnnpack.rewrites.winograd import expand_winograd
from offramp_xnnpack.runtime.adapter import XnnpackAdapter
from offramp_xnnpack.validation.shapes import NODES


@pytest.fixture(scope="module")
def graph():
    """The partition of a model that has every kind of node."""

    def forward(m, x):
        y = m.depthwise(m.conv(x).relu())
        y = m.mix(F.pad(y, (1, 0, 0, 1)))
        y = F.avg_pool2d(F.max_pool2d(m.up(y), 2), 2, padding=1)
        y = F.interpolate(y, (3, 5), mode="bilinear").flatten(2)
        z = F.elu(m.fc(y)).softmax(-1) @ torch.cat([y, y], 1)[:, :6]
        return z.pow(2).mean(-1), F.leaky_relu(z) > 0

    module = net(
        forward,
        conv=nn.Conv2d(2, 4, 3),
        depthwise=nn.Conv2d(4, 4, 7, padding=3, groups=4),
        mix=nn.Conv2d(4, 4, 2),
        up=nn.ConvTranspose2d(4, 4, 3, 2),
        fc=nn.Linear(15, 6),
    )
    return partition_of(module, torch.randn(1, 2, 8, 9))


@pytest.fixture(scope="module")
def quantized_graphs():
    def forward(m, x):
        y = F.max_pool2d(m.conv(x).relu(), 2)
        return m.fc((m.mix(y) + y).flatten(1))

    torch.manual_seed(0)
    layers = {"conv": nn.Conv2d(8, 16, 3), "mix": nn.Conv2d(16, 16, 1), "fc": nn.Linear(64, 5)}
    module, x = net(forward, **layers), torch.randn(2, 8, 6, 6)
    return {s: partition_of(module, x, quantize=s, calibration=[(x,)]) for s in ("int8", "int4")}


def partition_of(module, x, **options):
    graphs, optimize = [], serializer.optimize
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serializer, "optimize", lambda *a: graphs.append(optimize(*a)) or graphs[-1])
        offramp.lower(module.eval(), (x,), backends=["xnnpack"], **options)
    (only,) = graphs
    return only


def run(graph, method=XnnpackAdapter.run):
    weights = Weights()
    delegate = Delegate(
        payload=Serializer(None).serialize(graph, weights),
        payload_version=1,
        weights=weights,
        options=XnnpackOptions(),
        inputs=graph.inputs,
        outputs=graph.outputs,
    )
    settings = RunSettings(threads=1, simulate=False, shared={})
    with closing(XnnpackAdapter(delegate, settings)) as adapter:
        return method(adapter, [np.ones(value.shape, value.dtype) for value in graph.inputs], {})


def test_rewrites(graph):
    first, *pieces, last = (op for op in graph.ops if op.type == "convolution_2d")
    assert first.attributes["output_min"] == 0
    assert last.attributes["padding"] == (0, 0, 1, 1)
    assert [op.inputs[1].shape[1:3] for op in pieces] == [(3, 7), (1, 7), (3, 7)]
    assert len({op.origin for op in pieces}) == 1
    assert all(op.origin for op in graph.ops)
    assert "reduce_mean_squared" in {op.type for op in graph.ops}


def test_wide_3x3_convolution_becomes_16_products():
    graph = partition_of(nn.Conv2d(128, 128, 3, padding=1), torch.randn(1, 128, 12, 12))
    assert [op.type for op in expand_winograd(graph).ops].count("fully_connected") == 16


def test_profile_names_each_operation(graph, quantized_graphs):
    for each in (graph, *quantized_graphs.values()):
        times = run(each, XnnpackAdapter.profile)
        assert [(time.type, time.origin) for time in times if time.type != "convert"] == [
            (op.type, op.origin) for op in each.ops if op.type != "convert"
        ]
        assert all(time.seconds >= 0 for time in times)


def with_op(graph, old, new):
    return replace(graph, ops=tuple(new if op is old else op for op in graph.ops))


def with_value(graph, old, shape, dtype="float32", qparams=None):
    new = Value(
        dtype, shape, np.ones(shape, dtype) if old.is_constant else None, quantization=qparams
    )

    def swap(values):
        return tuple(new if value is old else value for value in values)

    ops = tuple(replace(op, inputs=swap(op.inputs), outputs=swap(op.outputs)) for op in graph.ops)
    return replace(graph, inputs=swap(graph.inputs), outputs=swap(graph.outputs), ops=ops)


def test_edits_that_would_reach_outside_a_buffer(graph):
    conv = next(op for op in graph.ops if op.type == "convolution_2d")
    wider = replace(conv, attributes={**conv.attributes, "padding": (9, 9, 9, 9)})
    for edited, problem in [
        (with_value(graph, conv.inputs[1], (4, 3, 3, 1)), "weights do not fit"),
        (with_value(graph, conv.inputs[2], (3,)), "weights do not fit"),
        (with_value(graph, conv.inputs[1], conv.inputs[1].shape, "int8"), "does not take"),
        (with_value(graph, graph.outputs[0], (1, 1)), "it writes"),
        (with_op(graph, conv, wider), "it writes"),
        (with_op(graph, conv, replace(conv, type="rope")), "unknown"),
    ]:
        with pytest.raises(FormatError, match=problem):
            run(edited)


ODD = [0, 1, 2, 3, 7, -1, 2**31 - 1, 2**32 + 1, 2**62, 0.5, math.nan, math.inf, True, None, "x", ()]


def mutated(graph, rng):
    def odd(item):
        if isinstance(item, tuple) and item and rng.random() < 0.8:
            position = rng.randrange(len(item))
            return (
                *item[:position],
                *rng.choices(ODD, k=rng.choice([0, 1, 1, 1, 2])),
                *item[position + 1 :],
            )
        return rng.choice(ODD)

    op = rng.choice(graph.ops)
    earlier = graph.ops[: graph.ops.index(op) + 1]
    match rng.randrange(6):
        case 0:
            return with_op(graph, op, replace(op, type=rng.choice(list(NODES))))
        case 1:
            values = [value for other in earlier for value in other.inputs]
            inputs = (*op.inputs[: rng.randrange(3)], *rng.choices(values, k=rng.randrange(3)))
            return with_op(graph, op, replace(op, inputs=inputs))
        case 2:
            value = rng.choice(op.inputs + op.outputs)
            shape = [rng.choice([n, n, n, n, n + 1, 1, 0]) for n in value.shape][
                rng.random() < 0.2 :
            ]
            return with_value(graph, value, tuple(shape), rng.choice([value.dtype] * 4 + ["bool"]))
        case 3:
            value = rng.choice(op.inputs + op.outputs)
            counts = [rng.choice([1, 1, 1, 1, 2, n]) for n in value.shape]
            qparams = Quantization(
                scale=np.full(counts, rng.choice([0.1, 0.1, 1e-30, 1e30, 0, -1, math.nan]), "f"),
                zero_point=np.full([1] * value.rank, rng.choice([0, 0, 0, 8, 300]), np.int32),
                bits=rng.choice([4, 8]),
            )
            dtype = rng.choice([value.dtype] * 4 + ["int8", "uint8", "int32"])
            return with_value(graph, value, value.shape, dtype, qparams)
    name = rng.choice([*op.attributes, "output_min", "dynamic"])
    attributes = {**op.attributes, name: odd(op.attributes.get(name))}
    return with_op(graph, op, replace(op, attributes=attributes))


def sweep(graph, count):
    rng, outcomes = random.Random(count), Counter()
    for _ in range(count):
        edited = mutated(graph, rng)
        try:
            results = run(edited)
        except offramp.OfframpError:
            outcomes["refused"] += 1
        else:
            assert [array.shape for array in results] == [value.shape for value in edited.outputs]
            outcomes["ran"] += 1
    assert min(outcomes["refused"], outcomes["ran"]) > count // 50


@pytest.mark.parametrize("count", [150, pytest.param(2000, marks=pytest.mark.slow)])
def test_random_edits_run_or_are_refused(graph, quantized_graphs, count):
    for each in (graph, *quantized_graphs.values()):
        sweep(each, count)
