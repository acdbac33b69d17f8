"""Faults of MPSGraph that the simulator has too, and that the plugin works around."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn, tensor
from torch.export import Dim

import lowering_checks
import offramp
from offramp.sdk import InputError
from offramp_mps import limits
from offramp_mps.probes import probes
from offramp_mps.workarounds import convolution

assert_lowers = functools.partial(lowering_checks.assert_lowers, backend="mps")
FP16 = offramp.backend("mps", fp16=True)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def large_integers(dtype, *shape):
    info = torch.iinfo(dtype)
    x = torch.randint(info.min, info.max, shape, dtype=dtype)
    x.view(-1)[:6] = tensor([info.min, info.max, -1, 2**24 + 1, 2**24, 1832780943])
    return x


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_gathers_keep_large_integers(dtype):
    table, small = large_integers(dtype, 4, 3), torch.arange(12, dtype=dtype).reshape(4, 3)

    def gathers(x, rows, places):
        selected = x.index_select(0, rows), x[rows], x[rows, rows % 3], x.gather(1, places)
        embedded = [F.embedding(rows, weight) for weight in (x, table, small)]
        written = x.slice_scatter(x[:, 4:], 1, 0, None, 3), x.reshape(2, 1, 2, 3, 2)[..., rows % 2]
        padded = [F.pad(x, (2, 1), mode) for mode in ("constant", "reflect", "replicate")]
        return selected, embedded, written, padded, x.topk(3), x.topk(6, largest=False)

    args = large_integers(dtype, 4, 6), tensor([3, 0, 0, 1]), torch.randint(6, (4, 9))
    program = assert_lowers(gathers, *args)
    assert_equal(program(*args), gathers(*args))


def test_nearest_resizing_keeps_large_integers():
    def resized(x):
        return F.interpolate(x, (5, 7))

    # PyTorch has no CPU kernel for int32, but exports the call.
    x = large_integers(torch.int32, 1, 1, 3, 4)
    plan = lowering_checks.whole_graph_plan(lowering_checks.as_module(resized), (x,), "mps")
    assert lowering_checks.owners(plan) == ["mps"]
    places = resized(torch.arange(12.0).reshape(x.shape)).long()
    assert_equal(plan.lower(simulate=True, verify=False)(x), x.flatten()[places])


def test_a_gather_of_a_dynamic_number_of_integers():
    shapes = (({0: Dim("rows")}, {0: Dim("count")}),)
    x = large_integers(torch.int64, 7)
    program = assert_lowers(lambda x, i: x[i], x[:6].clone(), tensor([0, 3]), dynamic_shapes=shapes)
    assert_equal(program(x, torch.arange(7)), x)


@pytest.mark.parametrize("depth", [32767, 32768, 40000])
def test_deep_matmuls(depth):
    def matmuls(a, b):
        attention = F.scaled_dot_product_attention(b[None, :16], b[None], b[None] + 1)
        return a @ b, F.linear(a, a, b[0]), a[None].expand(2, -1, -1) @ b[None], attention

    assert_lowers(matmuls, randn(16, depth), randn(depth, 16))


def test_a_matmul_that_is_deep_only_in_a_later_call():
    shapes = (({1: Dim("depth")},),)
    program = assert_lowers(lambda a: a @ a.t(), randn(16, 5), dynamic_shapes=shapes)
    a = randn(16, 32767)
    lowering_checks.assert_close(program(a), a @ a.t())


def plan_for(function, *shapes):
    args = tuple(map(torch.zeros, shapes))
    return lowering_checks.whole_graph_plan(lowering_checks.as_module(function), args, "mps")


@pytest.mark.parametrize(
    ("function", "rows"), [(torch.mul, 2**15), (lambda a, b: (a > b).long(), 2**14)]
)
def test_a_tensor_of_4_gib_goes_to_the_next_backend(function, rows):
    assert not plan_for(function, (rows - 1, 1), (2**15,)).refusals
    (refusal,) = plan_for(function, (rows, 1), (2**15,)).refusals
    assert "4 GiB" in refusal.reason


def test_a_weight_counts_at_the_size_that_it_has_on_the_gpu(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 3000)
    model, tokens = nn.Embedding(100, 10), tensor([1, 99])
    lowering_checks.assert_refused(model, tokens, backend="mps", reason="4 GiB")
    lowering_checks.assert_refused(torch.sum, randn(1000), backend=FP16, reason="4 GiB")
    assert_lowers(model, tokens, backend=FP16)


def test_a_dynamic_size_that_makes_a_tensor_of_4_gib_is_an_error():
    shapes = (({0: Dim("size")},),)
    program = assert_lowers(lambda x: (x[:, None] * x).sum(), randn(3), dynamic_shapes=shapes)
    with pytest.raises(InputError, match=r"float32\[32768, 32768\].*4 GiB.*smaller inputs"):
        program(randn(32768))
    assert program(torch.ones(4)) == 16


def test_attention_with_4_gib_of_scores_stays_on_the_gpu():
    plan = plan_for(lambda x: F.scaled_dot_product_attention(x, x, x), (1, 32, 8192, 8))
    assert lowering_checks.owners(plan) == ["mps"] and not plan.refusals


def test_attention_in_blocks_of_queries(monkeypatch):
    def attentions(q, k, allowed, by_key):
        attend = functools.partial(F.scaled_dot_product_attention, q, k, k, enable_gqa=True)
        return attend(), attend(is_causal=True), attend(allowed), attend(by_key)

    monkeypatch.setattr(limits, "MAX_BYTES", 8000)
    allowed = torch.rand(23, 30) < 0.5
    allowed[20] = False
    assert_lowers(attentions, randn(1, 4, 23, 2), randn(1, 2, 30, 2), allowed, randn(1, 4, 1, 30))


@pytest.mark.parametrize("backend", ["mps", FP16], ids=["fp32", "fp16"])
def test_matmuls_are_not_fused_with_their_neighbours(backend):
    def chains(x, bias, w, five):
        scores = x @ x.mT
        attentions = [(s.softmax(-1) @ x) for s in (scores, scores / 3, scores * 0.5 + bias[0])]
        attentions += [F.scaled_dot_product_attention(x, x, x, mask) for mask in (None, bias)]
        added = F.linear(x, w, w[0]), x + F.linear(x, w), torch.baddbmm(bias, x, x.mT)
        return attentions, added, F.linear(five, w), five @ w, five @ five.mT

    args = randn(10, 3, 2), randn(1, 3, 3), randn(2, 2), randn(2, 1, 2, 1, 2)
    assert_lowers(chains, *args, backend=backend)


def test_keeping_a_matmul_unfused_changes_no_value():
    args = tensor([[0.0], [1e-30], [-math.inf], [math.nan]]), torch.ones(1, 1), torch.zeros(1)
    assert_equal(assert_lowers(F.linear, *args)(*args), args[0])


def test_output_padding_above_the_padding():
    def layers(x, w, volume):
        grid = [(2, 0, 1, 1), (3, 1, 2, 1), (4, 1, 3, 2), (2, 1, 1, 1), (2, 0, 2, 3)]
        results = [F.conv_transpose2d(x, w, w[:, 0, 0, 0], s, p, o, 4, d) for s, p, o, d in grid]
        results += [F.conv_transpose1d(x[:, :, 0], w[:, :, 0], None, 2, 0, 1, 4)]
        return results, F.conv_transpose3d(volume, w[..., None], None, 2, (0, 1, 0), 1, 4)

    assert_lowers(layers, randn(2, 4, 3, 5), randn(4, 1, 3, 2), randn(1, 4, 2, 3, 2))


def test_average_pooling_sums_each_window_alone():
    def pools(x):
        image = x[:, None].expand(1, 1, 4, -1)
        results = [F.avg_pool1d(x, 3, 1, 1), F.avg_pool1d(x, 301, 7, 150, True, False)]
        results += [F.avg_pool2d(image, (3, 100), (2, 1), (1, 0)), F.avg_pool1d(x, 256)]
        return [*results, F.avg_pool3d(image[:, None], (1, 2, 2)), F.adaptive_avg_pool1d(x, 30)]

    x = torch.cat([torch.rand(1, 1, 2000) * 3e6, torch.rand(1, 1, 1000) * 1e-3], 2)
    program = assert_lowers(pools, x)
    torch.testing.assert_close(program(x), pools(x), rtol=1e-5, atol=0)
    x[..., 5] = math.inf
    torch.testing.assert_close(program(x), pools(x), rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(1, 4, 10, 5, bias=False), (1, 1, 80000)),
        (lambda: nn.Conv1d(2, 2, 7, padding=9, dilation=3), (2, 2, 140001)),
        (lambda: nn.Conv1d(2, 2, 4, 3, 2, groups=2), (1, 2, 200000)),
        (lambda: nn.Conv1d(1, 1, 2, padding=70000), (1, 1, 5)),
        (lambda: nn.Conv2d(1, 2, 3, (1, 2), 1), (1, 1, 70000, 3)),
        (lambda: nn.Conv3d(1, 1, 2), (1, 1, 2, 66000, 2)),
        (lambda: nn.ConvTranspose1d(2, 1, 16, 8, 4), (1, 2, 10000)),
        (lambda: nn.ConvTranspose1d(2, 2, 2, 5, 0, 4, groups=2), (1, 2, 20000)),
        (lambda: nn.ConvTranspose2d(1, 2, 3, 1, 2, dilation=4), (1, 1, 70000, 2)),
        (lambda: nn.Conv1d(1, 2, 2), (70000, 1, 2)),
        (lambda: nn.Conv1d(1, 65537, 3, padding=1), (1, 1, 3)),
        (lambda: nn.Conv1d(70000, 70000, 2, groups=70000), (1, 70000, 2)),
        (lambda: nn.ConvTranspose1d(4, 140000, 2, groups=2), (1, 4, 2)),
        (lambda: nn.AvgPool1d(3, 1, 1, count_include_pad=False), (1, 2, 80000)),
    ],
)
def test_convolutions_with_a_size_above_65536(make, shape):
    assert_lowers(make(), randn(shape))


@pytest.mark.parametrize("backend", ["mps", FP16], ids=["fp32", "fp16"])
def test_audio_of_any_length(backend):
    model = nn.Sequential(nn.Conv1d(1, 2, 10, 5), nn.GELU(), nn.ConvTranspose1d(2, 1, 10, 5))
    shapes = ({2: Dim.AUTO},)
    program = assert_lowers(model, randn(1, 1, 100), backend=backend, dynamic_shapes=shapes)
    program = lowering_checks.reloaded(program, simulate=True)
    for length in (65536, 65537, 80000, 400003):
        x = randn(1, 1, length)
        lowering_checks.assert_close(program(x), model(x), lowering_checks.tolerance_of(backend))


def test_a_window_that_no_piece_can_hold_is_refused():
    model = nn.Conv1d(1, 1, 2, dilation=40000)
    assert_lowers(model, randn(1, 1, 65536))
    lowering_checks.assert_refused(model, randn(1, 1, 65537), backend="mps", reason="dilation")


def test_pieces_of_any_geometry(monkeypatch):
    """Lower limits put many seams into small convolutions, on all axes at once."""
    monkeypatch.setattr(convolution, "MAX_CONV_SIZE", 14)
    monkeypatch.setattr(convolution, "CONV_PIECE", 7)
    pick, layers = random.Random(0), nn.ModuleList()
    for layer in [nn.Conv2d, nn.ConvTranspose2d] * 5:
        kernel, stride, padding, dilation = (
            [pick.randint(*bounds) for _ in range(2)] for bounds in [(1, 3), (1, 9), (0, 8), (1, 3)]
        )
        options = {"dilation": dilation, "groups": pick.choice([1, 2, 16])}
        if layer is nn.ConvTranspose2d:
            options["output_padding"] = [
                pick.randrange(max(n)) for n in zip(stride, dilation, strict=True)
            ]
        layers.append(layer(16, 16, kernel, stride, padding, **options))
    assert_lowers(lambda x: [layer(x) for layer in layers], randn(1, 16, 18, 20))


@pytest.mark.parametrize("name", probes())
def test_the_probes_of_the_hardware_report_run_on_mpsgraph(name):
    function, *args = probes()[name]
    module = lowering_checks.as_module(function)
    program = offramp.lower(module, tuple(args), backends=["mps"], simulate=True, verify=False)
    assert lowering_checks.owners(program) == ["mps"], program.plan
    lowering_checks.assert_close(program(*args), function(*args))
