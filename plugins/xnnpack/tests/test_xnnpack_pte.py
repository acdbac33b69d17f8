"""The plugin's delegates, in ExecuTorch's own runtime."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import as_module, owners
from offramp._compiler.reference import evaluate
from pte_files import assert_runs, load
from quantization_checks import relative_l2

pytestmark = pytest.mark.slow


def assert_delegated(function, *args, **options):
    plan = assert_runs(function, *args, **options)
    assert owners(plan) == ["xnnpack"], plan


def test_reductions():
    def forward(x, long):
        axes = [(0,), (1,), (3,), (1, 2), (2, 3), (0, 2), (0, 1, 3), (0, 1, 2, 3)]
        functions = torch.sum, torch.mean, torch.amax, torch.amin
        results = [f(x, axis) for f in functions for axis in axes]
        return [*results, x[:1].amax(0), x.square().sum(1), long.sum(0), x.log_softmax(1)]

    assert_delegated(forward, randn(2, 3, 4, 5), randn(9000, 2))


def test_sums_of_whole_numbers_are_exact():
    assert_delegated(lambda x: (x.sum(0), x.sum(1)), torch.ones(49, 41), tolerance=0)


def test_layers():
    def forward(m, x):
        return [
            *(layer(x) for layer in m.layers),
            F.interpolate(x, (9, 13), mode="bilinear"),
            F.interpolate(x, (9, 13), mode="bilinear", align_corners=True),
            F.interpolate(x, scale_factor=2),
            F.pad(x, (1, 2, 2, 0), "reflect"),
            torch.cat([x * i for i in range(1, 8)], 2),
            x[:, :1].expand(2, 3, 7, 8).flip(3).cumsum(2),
            x @ x.transpose(2, 3),
            x @ m.matrix,
            F.linear(x, x[0, 0]),
        ]

    layers = [
        *(nn.LayerNorm([7, 8]), nn.RMSNorm(8), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)),
        *(nn.PReLU(4), nn.LeakyReLU(0.3), nn.ELU(0.7), nn.Hardswish(), nn.SiLU(), nn.Softmax(1)),
        *(nn.Conv2d(4, 4, 7, padding=3, groups=4), nn.Conv2d(4, 8, (2, 3), 2, (1, 0), 2, 4)),
        *(nn.ConvTranspose2d(4, 2, 3, 2), nn.MaxPool2d(2, 1, 1, 2), nn.AdaptiveAvgPool2d(1)),
    ]
    module = net(forward, layers=nn.ModuleList(layers), matrix=randn(4, 8, 3))
    assert_delegated(module, randn(2, 4, 7, 8))


def test_composed_functions_over_all_of_float32(tmp_path):
    sizes = torch.tensor([0, 1e-37, 1e-8, 0.3, 1, 3, 49, 100, 1e30, 1e38, 3e38, math.inf, math.nan])
    x = torch.cat([sizes, -sizes])

    def forward(x):
        pairs = x.view(2, -1)
        functions = torch.sqrt, torch.rsqrt, torch.exp, torch.erf, torch.sigmoid, F.relu
        gelu = F.gelu(x, approximate="tanh")
        return [*(f(x) for f in functions), gelu, pairs.amax(0), pairs.amin(1), pairs.sum(0)]

    path = tmp_path / "model.pte"
    assert owners(offramp.to_pte(as_module(forward), (x,), path=path)) == ["xnnpack"]
    torch.testing.assert_close(load(path)(x), forward(x), rtol=1e-4, atol=1e-30, equal_nan=True)


def test_what_the_delegate_lacks_runs_on_other_kernels():
    plan = assert_runs(
        lambda x: (x.sin() * 2, torch.where(x > 0, x, x * 2), x.abs() ** 1.7, x.round()), randn(9)
    )
    reasons = " ".join(refusal.reason for refusal in plan.refusals)
    assert all(f"has no {kind}" in reasons for kind in ("modulus", "pow", "bankers_rounding"))


def test_equal_weights_that_are_packed_differently():
    """The runtime's cache of packed weights goes by their names."""
    data = randn(64)

    def forward(m, x):
        image, rows = x.view(1, 16, 2, 2), x.view(8, 8)
        products = F.linear(rows, m.square), F.linear(x.view(4, 16), m.wide), rows[None] @ m.batch
        return *products, F.conv2d(image, m.depthwise, groups=16), rows + m.square

    shapes = {"square": (8, 8), "wide": (4, 16), "batch": (1, 8, 8), "depthwise": (16, 1, 2, 2)}
    weights = {name: data.clone().view(shape) for name, shape in shapes.items()}
    assert_delegated(net(forward, **weights), randn(64))


def test_a_dynamic_length_stays_in_one_delegate():
    def forward(m, x):
        q = m.norm(m.fc(x)).view(1, -1, 2, 4).transpose(1, 2)
        q = torch.cat([-q[..., 2:], q[..., :2]], -1)
        y = F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2)
        return y[:, 2:], y[:, 0], y.mean(1)

    assert_delegated(
        net(forward, fc=nn.Linear(8, 8), norm=nn.LayerNorm(8)),
        randn(1, 6, 8),
        more=[(randn(1, length, 8),) for length in (40, 4, 6, 17)],
        dynamic_shapes=({1: Dim("length", min=4, max=40)},),
    )


def test_a_dynamic_batch_and_image_size():
    model = nn.Sequential(
        nn.Conv2d(3, 128, 3, 2),
        nn.Conv2d(128, 128, 3, padding=1),
        nn.Conv2d(128, 128, 7, padding=3, groups=128),
        *(nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 3)),
    )
    axes = {0: Dim.DYNAMIC(max=4), 2: Dim.DYNAMIC(max=40), 3: Dim.DYNAMIC(max=40)}
    more = [(randn(4, 3, 40, 23),), (randn(1, 3, 13, 40),)]
    assert_delegated(model, randn(2, 3, 16, 18), more=more, dynamic_shapes=(axes,))


def test_two_dynamic_sizes_in_a_reshape_leave_the_delegate():
    plan = assert_runs(
        lambda x: (x * 2).unflatten(2, (2, 3)).softmax(3)[:, -1] * x.sum(1)[:, :3, None].mT,
        randn(2, 3, 6),
        more=[(randn(5, 7, 6),), (randn(1, 1, 6),)],
        dynamic_shapes=(({0: Dim.DYNAMIC(max=5), 1: Dim.DYNAMIC(max=7)},),),
    )
    assert any("at most one dynamic size" in refusal.reason for refusal in plan.refusals)


def quantized(module, x, scheme, path, **options):
    """The file is like the quantized graph's own simulation. Returns the plan."""
    options |= {"backends": ["xnnpack"], "quantize": scheme, "calibration": [(x,)]}
    plan = offramp.to_pte(module.eval(), (x,), path=path, **options)
    (simulated,) = evaluate(
        offramp.partition(module, (x,), **options)._planned[0].variants[0].model.graph, [x], {}
    )
    assert relative_l2(load(path)(x)[0], simulated) < 0.02
    assert plan.quantization.layers
    return plan


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic"])
def test_quantized_convolutions(scheme, tmp_path):
    def forward(m, x):
        y = F.max_pool2d(m.stem(x).relu(), 3, 2, 1)
        y = (m.mix(F.relu6(m.depthwise(F.pad(y, (1, 1, 0, 2))))) + y).relu()
        return m.head(F.adaptive_avg_pool2d(y, 1).flatten(1))

    torch.manual_seed(0)
    layers = {"stem": nn.Conv2d(8, 32, 3, 2), "depthwise": nn.Conv2d(32, 32, 3, groups=32)}
    module = net(forward, **layers, mix=nn.Conv2d(32, 32, 1), head=nn.Linear(32, 40))
    plan = quantized(module, randn(2, 8, 21, 24), scheme, tmp_path / "model.pte")
    assert owners(plan) == ["xnnpack"]
    assert scheme != "int8" or not plan.refusals, plan


@pytest.mark.parametrize(
    ("scheme", "share"), [("int8", 0.3), ("int8-dynamic", 0.3), ("int4", 0.18)]
)
def test_a_quantized_language_model_stays_small(scheme, share, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Embedding(2000, 128), nn.Linear(128, 128, bias=False), nn.GELU(), nn.Linear(128, 500)
    )
    path = tmp_path / "model.pte"
    plan = quantized(model, torch.randint(2000, (2, 9)), scheme, path)
    assert owners(plan).count("xnnpack") == 1
    assert path.stat().st_size < share * sum(p.nbytes for p in model.parameters())


def test_integers_that_cross_to_other_kernels(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    plan = quantized(model, randn(8, 32), "int8", tmp_path / "model.pte", exclude_modules=["1"])
    assert owners(plan).count("xnnpack") == 2


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
@pytest.mark.parametrize("backends", [["xnnpack"], []])
def test_a_graph_that_pt2e_quantized(dtype, backends):
    import torch.ao.quantization.fx._decomposed  # Registers `quantized_decomposed`.

    ops, limits = torch.ops.quantized_decomposed, torch.iinfo(dtype)
    how = 0.05, limits.min + 120, limits.min, limits.max, dtype

    def rounded(x):
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *how), *how)

    def forward(m, x):
        weight = ops.dequantize_per_channel(m.weight, m.scale, None, 0, -127, 127, torch.int8)
        y = rounded(F.linear(rounded(x), weight))
        return rounded(y.sigmoid()), rounded(y * y), F.linear(x, weight)

    weight, scale = torch.randint(-127, 128, (6, 8), dtype=torch.int8), torch.rand(6) / 200 + 1e-3
    module = net(forward, weight=weight, scale=scale)
    assert_runs(module, randn(5, 8), backends=backends, tolerance=0.06)


def test_a_language_model_with_a_dynamic_length():
    from transformers import LlamaConfig, LlamaForCausalLM

    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=50, hidden_size=32, intermediate_size=48, num_hidden_layers=2, **heads
    )
    plan = assert_runs(
        net(lambda m, ids: m.lm(ids, use_cache=False).logits, lm=LlamaForCausalLM(config)),
        torch.randint(50, (1, 6)),
        more=[(torch.randint(50, (1, length)),) for length in (1, 32, 7)],
        dynamic_shapes=({1: Dim.DYNAMIC(max=32)},),
    )
    assert [part.backend for part in plan.partitions].count("xnnpack") == 1, str(plan)


def test_nan_and_infinity_through_pooling_and_extremes():
    def forward(x):
        pools = F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, 1, 0, 2)
        means = (
            F.avg_pool2d(x, 2),
            F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
            x.mean((2, 3)),
        )
        others = x.relu(), x.clamp(-1, 1), torch.maximum(x, x.flip(3)), x.amax(1), x.amin((2, 3))
        return *pools, *means, *others, F.max_pool1d(x[0], 2), F.max_pool3d(x, 2), x.mean(1)

    x = randn(1, 4, 6, 6)
    odd = x.clone()
    odd[0, 0, 0, 0] = odd[0, 1, 3, 3] = math.nan
    odd[0, 2, 2, 2:4] = torch.tensor([math.inf, -math.inf])
    odd[0, 3, 4:, 4:] = -math.inf
    assert_delegated(forward, x, more=[(odd,)])


@pytest.mark.parametrize("kind", ["plain", "causal", "masked"])
def test_attention_rows_of_minus_infinity(kind):
    def forward(q, k, v, mask):
        mask = mask if kind == "masked" else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal")

    (q, k, v), mask = randn(3, 1, 2, 6, 8), torch.zeros(6, 6)
    q[:, :, 0], q[:, :, 1], q[:, :, 2] = math.inf, -math.inf, -3e38
    mask[3], mask[4, :2], mask[4, 2:] = -math.inf, torch.finfo().min, -math.inf
    assert_delegated(forward, q, k.abs() + 9, v, mask)


def test_huge_numbers_and_nan_through_convolution_and_causal_attention():
    def forward(m, x, k):
        return m.conv(x).relu(), F.scaled_dot_product_attention(k[:1], k[1:], k[:1], is_causal=True)

    x, k = randn(1, 128, 12, 12), randn(2, 1, 4, 8)
    huge, nan = x.clone(), k.clone()
    huge[0, 0, 4:6, 4:6], nan[1, 0, 3, 0] = torch.finfo().min, math.nan
    assert_delegated(net(forward, conv=nn.Conv2d(128, 128, 3, padding=1)), x, k, more=[(huge, nan)])


def assert_exact(function, x, **options):
    """Compares with float64, since PyTorch's float32 sums have errors of their own."""

    def oracle(x):
        return [result.float() for result in function(x.double())]

    assert_delegated(function, x, oracle=oracle, **options)


def test_long_sums():
    def forward(x):
        rows = x.flatten(2)
        return x.sum(), x.mean((2, 3)), rows.mT.sum(1), F.instance_norm(x + 255) + 1

    assert_exact(forward, torch.full((1, 2, 512, 509), 0.1), tolerance=1e-5)


def test_long_means_over_dynamic_sizes():
    page, nan = (torch.rand(1, 2, 1000, 1001) > 0.05) * 255.1, randn(1, 2, 5, 4)
    nan[0, 0, 0, 0] = math.nan
    assert_exact(
        lambda x: (x.mean((2, 3)), F.instance_norm(x)),
        randn(1, 2, 8, 9),
        more=[(page,), (nan,)],
        dynamic_shapes=(({2: Dim("h", min=2, max=1024), 3: Dim("w", min=2, max=1024)},),),
        tolerance=1e-5,
    )


def test_a_long_sum_over_a_dynamic_size():
    assert_exact(
        lambda x: (x.sum(0), x.mean(0), x.sum()),
        randn(5, 2),
        more=[(torch.full((n, 2), 0.1),) for n in (1, 9, 3_000_001)],
        dynamic_shapes=(({0: Dim.DYNAMIC(max=4_000_000)},),),
        tolerance=1e-5,
    )


def test_denormal_numbers(tmp_path):
    assert_runs(lambda x: x.log() * 2, torch.rand(2), more=[(torch.tensor([1e-40, 1.0]),)])
    with pytest.raises(offramp.OfframpError, match="denormal number"):
        offramp.to_pte(as_module(lambda x: x / (x + 1e-40)), (randn(2),), path=tmp_path / "m.pte")


def test_signs_of_zeros():
    def forward(x):
        functions = torch.neg, torch.sqrt, torch.tanh, torch.expm1, torch.log1p, torch.erf
        return x.rsqrt(), *(1 / function(x) for function in functions)

    assert_delegated(forward, torch.tensor([0.0, -0.0, 0.25, -0.25, 4, math.inf]))


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic"])
def test_nan_into_a_quantized_layer_reaches_the_results(scheme, tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval(), randn(5, 64)
    options = {"quantize": scheme, "calibration": [(x,)], "dynamic_shapes": ({0: Dim("n", max=9)},)}
    plan = offramp.to_pte(model, (x,), path=tmp_path / "m.pte", backends=["xnnpack"], **options)
    run = load(tmp_path / "m.pte")
    assert owners(plan) == ["xnnpack"] and relative_l2(run(x)[0], model(x).detach()) < 0.05
    for number in math.nan, math.inf, -math.inf:
        x[2, 7] = number
        assert run(x)[0].isnan().all()
