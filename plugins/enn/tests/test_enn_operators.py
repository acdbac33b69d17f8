"""Each family of visitors against eager PyTorch, in the simulator."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import lowering_checks
import offramp
from cases import net, trained

INF = float("inf")


def lowers(function, *args, **options):
    return lowering_checks.assert_lowers(function, *args, backend="enn", **options)


def side_by_side(*layers):
    return net(lambda m, x: [layer(x) for layer in m.layers], layers=nn.ModuleList(layers)).eval()


def test_convolutions(recorded):
    layers = side_by_side(
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)),
        nn.Conv2d(4, 4, 3, groups=4, bias=False),
        nn.Conv2d(4, 8, 3, groups=4),
        nn.Conv2d(4, 2, (2, 4), padding="same", groups=2),
        nn.Conv2d(4, 2, 3, padding=2, padding_mode="reflect"),
    )
    lowers(layers, randn(2, 4, 7, 8))
    assert (len(recorded("CONV2D")), len(recorded("DWCONV2D"))) == (4, 1)


def test_transposed_convolutions():
    layers = side_by_side(
        nn.ConvTranspose2d(4, 6, (3, 2), stride=(2, 3), padding=(1, 0), dilation=(2, 1)),
        nn.ConvTranspose2d(4, 4, 3, stride=2, groups=4),
        nn.ConvTranspose2d(4, 8, 2, groups=4, bias=False),
        nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1),
        nn.ConvTranspose2d(4, 2, 2, stride=3, output_padding=(2, 0)),
    )
    lowers(layers, randn(2, 4, 3, 5))


def test_depthwise_transposed_convolutions_are_depthwise_convolutions(recorded):
    geometries = itertools.product([(1, 3), (4, 2)], [1, (2, 3), (3, 1)], [0, (1, 2), 3], [1, 2])
    layers = [nn.ConvTranspose2d(3, 3, k, s, p, groups=3, dilation=d) for k, s, p, d in geometries]
    lowers(side_by_side(*layers), randn(2, 3, 7, 8))
    assert len(recorded("DWCONV2D")) == len(layers)


def test_an_infinite_depthwise_weight_meets_no_inserted_zero():
    layer = nn.ConvTranspose2d(2, 2, 2, 2, groups=2)
    layer.weight.data[0, 0, 0, 0] = INF
    lowers(layer, randn(1, 2, 2, 2))


def test_one_spatial_axis():
    layers = side_by_side(
        nn.Conv1d(4, 3, 3, stride=2, padding=1),
        nn.ConvTranspose1d(4, 3, 3, stride=2),
        nn.MaxPool1d(3, 2),
        nn.AvgPool1d(2),
        nn.Upsample(scale_factor=2, mode="linear"),
    )
    lowers(layers, randn(2, 4, 9))


def test_matrix_products():
    def forward(m, x, y, matrix, vector):
        return m.fc(x), m.fc(vector), x @ y, x @ matrix, m.left @ y, F.linear(x, matrix.T)

    module = net(forward, fc=nn.Linear(4, 3), left=randn(2, 4))
    lowers(module, randn(2, 1, 3, 4), randn(3, 4, 5), randn(4, 6), randn(4))


@pytest.mark.parametrize("masked", [None, "causal", "float", "bool"])
def test_attention(masked):
    def forward(q, k, v, mask):
        mask = mask if masked in ("float", "bool") else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=masked == "causal")

    mask = randn(3, 5)
    mask[1] = -INF
    mask = mask > 0 if masked == "bool" else mask
    lowers(forward, randn(1, 2, 3, 4), randn(1, 2, 5, 4), randn(1, 2, 5, 4), mask)


def test_every_way_to_average():
    def forward(x):
        return [
            F.avg_pool2d(x, (3, 2), 2, padding, ceil, include, divisor)
            for padding, ceil, include, divisor in itertools.product(
                [0, 1], [False, True], [False, True], [None, 5]
            )
        ]

    lowers(forward, randn(1, 2, 6, 7))


def test_max_and_adaptive_pools():
    def forward(x):
        return (
            F.max_pool2d(x, (3, 2), (2, 1), (1, 0), (1, 2)),
            F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.adaptive_avg_pool2d(x, 1),
            F.adaptive_avg_pool2d(x, (4, 3)),
        )

    lowers(forward, -1 - torch.rand(2, 2, 6, 7))


@pytest.mark.parametrize("corners", [False, True])
def test_bilinear_resize(recorded, corners):
    def forward(x):
        sizes = [(8, 10), (7, 3), (1, 1)]
        return [F.interpolate(x, s, mode="bilinear", align_corners=corners) for s in sizes]

    lowers(forward, randn(1, 2, 4, 5))
    assert len(recorded("RESIZE_BILINEAR")) == 3


def test_norms():
    layers = side_by_side(
        trained(nn.BatchNorm2d(4)),
        trained(nn.BatchNorm2d(4, affine=False)),
        nn.LayerNorm(5, eps=0.1),
        nn.LayerNorm((3, 5), bias=False),
        nn.RMSNorm((3, 5), eps=0.2),
        nn.RMSNorm(5, elementwise_affine=False),
        nn.GroupNorm(2, 4, eps=0.3),
        nn.InstanceNorm2d(4),
    )
    for parameter in layers.parameters():
        nn.init.normal_(parameter)
    lowers(layers, randn(2, 4, 3, 5))


def test_norms_of_other_ranks_and_with_run_time_weights():
    def forward(m, x, weight):
        return m.batch(x), m.batch(x[..., 0]), m.group(x), F.layer_norm(x, [5], weight)

    module = net(forward, batch=trained(nn.BatchNorm1d(4)), group=nn.GroupNorm(2, 4)).eval()
    lowers(module, randn(2, 4, 5), randn(5))


UNARY = [
    *(F.relu, F.relu6, F.gelu, F.hardswish, F.hardsigmoid, F.silu, F.leaky_relu, F.elu, F.hardtanh),
    *(torch.sigmoid, torch.tanh, torch.sqrt, torch.rsqrt, torch.log, torch.log2, torch.log10),
    *(torch.sin, torch.cos, torch.tan, torch.sinh, torch.cosh, torch.exp, torch.exp2, torch.expm1),
    *(torch.neg, torch.abs, torch.square, torch.reciprocal),
]


def test_unary_functions_hold_at_every_scale():
    def forward(x):
        return [function(x) for function in UNARY]

    program = lowers(forward, randn(8))
    for scale in (1e-6, 1.0, 80.0):
        x = torch.linspace(-1, 1, 8) * scale
        lowering_checks.assert_close(program(x), forward(x))


def test_clamps_keep_infinities():
    def forward(x):
        return x.clamp(min=1), x.clamp(max=-1), x.clamp(-1, 2), x.clamp(2, -1), x.clamp(-INF, 0)

    lowers(forward, torch.tensor([-INF, -3, 0, 1.5, INF]))


def test_binary_functions_broadcast():
    def forward(x, y, scalar):
        pairs = x + y, y - x, x * scalar, x / y, x.maximum(y), y.minimum(x), y**x
        return *pairs, 2 - x, x**3, scalar + 1

    lowers(forward, randn(2, 3, 1, 4), torch.rand(5, 1) + 1, torch.tensor(1.5))


def test_prelu(recorded):
    def forward(m, x, slope):
        return F.prelu(x, m.each), F.prelu(x, m.one), F.prelu(x, slope), F.prelu(x[..., 0], m.each)

    lowers(net(forward, each=randn(3), one=randn(1)), randn(2, 3, 3, 3), randn(3))
    assert len(recorded("PRELU")) == 2


def test_reductions():
    def forward(x):
        extremes = x.amax((0, 2)), x.amin(1, keepdim=True), x.max()
        return x.sum(), x.mean((2, 0), True), x.softmax(1), x.log_softmax(-1), *extremes

    lowers(forward, randn(2, 3, 4))


def test_nearest_by_a_factor_whose_reciprocal_falls_short_in_float32():
    lowers(lambda x: F.interpolate(x, scale_factor=(1.0, 41.0)), randn(1, 1, 1, 3))


def test_a_tensor_exponent_of_a_half_is_no_square_root():
    lowers(torch.pow, torch.tensor([-INF, 4]), torch.tensor(0.5))


def test_top_k(recorded):
    def forward(x):
        return *x.topk(2), *x.topk(3), x.topk(2, 0).values, x.topk(1).indices

    lowers(forward, randn(3, 5))
    assert [op.attributes["output"] for op in recorded("TopK")] == [
        "both",
        "both",
        "value",
        "index",
    ]


def test_extremes_and_flips_of_one_element():
    lowers(lambda x, y: (x.amax(), x.amin(0), x.flip(0), y.amax(0), y.flip(0)), randn(()), randn(1))


def test_pixel_unshuffle(recorded):
    lowers(lambda x: (F.pixel_unshuffle(x, 2), F.pixel_unshuffle(x[0], 2)), randn(2, 3, 4, 6))
    assert len(recorded("SPACE_TO_DEPTH")) == 1


def test_movement():
    def forward(x):
        views = x.reshape(4, -1), x.permute(2, 0, 3, 1), x[:, 1::2, -2:], x[:, -1], x[0, 0, 0, 1]
        return *views, *x.split([1, 3], 1), x.flip(1, 3), x.roll(1, 2), F.pixel_shuffle(x, 2)

    lowers(forward, randn(2, 4, 3, 5))


def test_expand_several_axes_and_far():
    lowers(lambda x: (x.expand(2, 4, 3, 5) + 1, x.expand(100, 3, 1) + 1), randn(3, 1))


def test_concat_with_several_constants():
    def forward(m, x):
        return torch.cat([m.a, m.b, x, m.a, x, m.b, m.b]), torch.stack([x, x], 1)

    lowers(net(forward, a=randn(1, 3), b=randn(2, 3)), randn(2, 3))


def test_padding():
    def forward(x):
        modes = [F.pad(x, (2, 1, 0, 2), mode) for mode in ("constant", "reflect", "replicate")]
        return *modes, *(F.pad(x, (1, 2, 3, 0), value=v) for v in (1.5, 2, -INF)), F.pad(x, (-1, 2))

    lowers(forward, randn(1, 2, 3, 4))


def test_slice_scatter():
    lowers(lambda x, y: x.slice_scatter(y, 1, 1, 5, 2), randn(2, 6), randn(2, 2))


def test_gathers():
    def forward(m, x, ids, one):
        return m.embed(ids), x[:, m.fixed], x.index_select(1, one)

    module = net(forward, embed=nn.Embedding(5, 3), fixed=torch.tensor([[-1, 0], [2, -4]]))
    lowers(module, randn(2, 4), torch.tensor([[4, 0]]), torch.tensor([3], dtype=torch.int32))


def test_int64_indices_may_have_other_readers(recorded):
    def forward(m, x, ids):
        best = x.topk(2).indices
        return m.embed(ids), ids.float(), m.embed(best), best

    lowers(net(forward, embed=nn.Embedding(5, 3)), randn(4), torch.tensor([4, 0]))
    assert [op.inputs[1].dtype for op in recorded("GATHER")] == ["int32"] * 2


def test_casts_and_half_precision():
    def forward(image, x):
        return image.float() / 255, x.half().relu().float()

    lowers(forward, torch.arange(6, dtype=torch.uint8), randn(4))


@pytest.mark.parametrize(
    ("function", "args", "reason"),
    [
        (lambda n: n + n, (torch.tensor([2**40]),), "not in exact integers"),
        (lambda x: x.int(), (randn(3),), "how CAST rounds"),
        (lambda x, i: x[i], (randn(3), torch.tensor([-1])), "may be negative"),
        (F.conv2d, (randn(1, 2, 3, 3), randn(2, 2, 1, 1)), "weight is computed at run time"),
        (nn.Conv3d(1, 1, 2), (randn(1, 1, 3, 3, 3),), "only 2-D"),
        (torch.erf, (randn(3),), "no erf"),
        (lambda x: x.topk(1, largest=False), (torch.tensor([2, torch.nan]),), "rank NaN first"),
    ],
)
def test_refusals_say_why(function, args, reason):
    lowering_checks.assert_refused(function, *args, backend="enn", reason=reason)


@pytest.mark.parametrize("index", [5, -1, 2**32])
def test_an_index_out_of_range_is_an_error(index):
    program = lowers(nn.Embedding(5, 3), torch.tensor([0, 4]))
    with pytest.raises(offramp.OfframpError, match=f"index {index} is out of range"):
        program(torch.tensor([0, index]))


def test_an_index_from_top_k_is_never_out_of_range_unnoticed(lower):
    def forward(scores, table):
        return table.index_select(0, scores.topk(1).indices) + 1

    lowers(forward, randn(3), randn(3, 2))
    program = lower(forward, torch.tensor([1.0, 0, 0]), randn(2, 2), simulate=True)
    with pytest.raises((offramp.OfframpError, IndexError), match="out of"):
        program(torch.tensor([0.0, 0, 1]), randn(2, 2))
