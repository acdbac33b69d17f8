"""Each decomposition rule applies to some call, and its pieces compute what PyTorch does."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

from lowering_checks import as_module, assert_close
from offramp._backends.torch.interpreter import run_node, to_torch
from offramp._compiler.decompose import decomposer as decompose
from offramp._compiler.decompose.rules import OP_RULES, VIEW_RULES
from offramp._compiler.importer.export import export
from offramp._compiler.importer.folding import ConstantFolder
from offramp._compiler.importer.model import import_program
from offramp._compiler.importer.readers import view_of
from offramp._errors import Refused

aten, prims = torch.ops.aten, torch.ops.prims
RULES = {
    f"{rule.__module__.rpartition('.')[2]}.{rule.__name__}": rule
    for rule in (*VIEW_RULES.values(), *OP_RULES.values())
    if ".rules." in rule.__module__
}
UNARY = (
    *(torch.abs, torch.neg, torch.ceil, torch.square, torch.reciprocal, torch.rsqrt, torch.exp2),
    *(torch.log2, torch.log10, torch.cosh, F.silu, F.gelu, F.hardsigmoid, F.hardswish),
    *(torch.isnan, torch.isinf, lambda x: F.gelu(x, approximate="tanh")),
)


def attention(x, n):
    allowed = (x[0, 0] > 0)[:, :5] & (torch.arange(5) > 0)[:, None]
    additive = torch.where(allowed, x[0, 1, :, :5], -math.inf)
    attend = F.scaled_dot_product_attention
    return (
        *(attend(x, x, x, mask) for mask in (None, allowed, additive)),
        attend(x[..., :3, :], x, x, is_causal=True, scale=0.2),
        attend(x, x[:, :2], x[:, :2], allowed, enable_gqa=True),
    )


def layers(x, n):
    weights = x[0, 0], x[0, 1, :, :5], x[0, 2, 0, :5], x[0, 2, 1, :5]
    rest = True, 1, 0.0, False, False, True
    return torch.rnn_tanh(x[1], x[:1, 0, :4, :5], weights, *rest)


def cells(x, n):
    flat, state = x.reshape(-1, 6), x[0, 0, :, :2]
    return (
        torch.lstm_cell(x[0, 1], (state, -state), flat[:8], flat[8:16, :2], flat[:8, 0]),
        torch.gru_cell(x[0, 1], state, flat[:6], flat[8:14, :2], flat[0], flat[1]),
    )


def pools(pool, x, **options):
    return [
        pool(x, 3, 2, padding, ceil_mode=ceil, **options)
        for padding in (0, 1)
        for ceil in (False, True)
    ]


# For each rule, calls on a float32 tensor of shape (2, 4, 5, 6) and an int64 one of shape (5, 6).
CALLS = {
    "attention.attention": attention,
    "attention.attention_softmax": lambda x, n: prims.offramp_attention_softmax(x),
    "attention.causal_mask": lambda x, n: prims.offramp_causal_mask(x, (n > 0).float().log()),
    "elementwise.unary": lambda x, n: ([f(x * 3) for f in UNARY], n.floor(), n.square()),
    "elementwise.clamp": lambda x, n: (x.clamp(-0.5, 1), x.clamp(1, -1), n.relu()),
    "elementwise.leaky_relu": lambda x, n: F.leaky_relu(x, -2.0),
    "elementwise.elu": lambda x, n: F.elu(x, 0.3),
    "elementwise.binary": lambda x, n: aten._prelu_kernel(x, x[0]),
    "elementwise.promote_unary": lambda x, n: (n.sin(), n.clamp(min=0.5)),
    "elementwise.tensor_clamp": lambda x, n: (x.clamp(x[0], n), x.clamp_max(n)),
    "elementwise.logical_not": lambda x, n: n.logical_not(),
    "elementwise.promote_binary": lambda x, n: (
        (x + n, torch.rsub(x, n, alpha=2), n / 2, x.div(n + 0.5, rounding_mode="floor")),
        (x.logical_and(n), x**1, x**3, x**4, x**-2),
    ),
    "elementwise.promote_comparison": lambda x, n: (x < n, n >= 0.5),
    "elementwise.promote_where": lambda x, n: torch.where(x > 0, x, n),
    "elementwise.scaled_elu": lambda x, n: aten.elu(x, 0.5, 2.0, 3.0),
    "elementwise.celu": lambda x, n: F.celu(x, 0.7),
    "elementwise.softplus": lambda x, n: (F.softplus(x * 30), F.softplus(x, -2)),
    "elementwise.softshrink": lambda x, n: F.softshrink(x, 0.4),
    "elementwise.lerp": lambda x, n: (x.lerp(x[0], 0.3), x.lerp(x[0], x[1])),
    "images.add_batch_axis": lambda x, n: (F.conv2d(x[0], x), F.max_pool2d_with_indices(x[0], 2)),
    "images.convolution": lambda x, n: (
        F.conv1d(x[0], x[1, :, :, :3], x[0, :, 0, 0], 2, 1, 2),
        F.conv2d(x, x[..., :2, :4], padding="same"),
    ),
    "images.transposed_convolution": lambda x, n: (
        F.conv_transpose1d(x[0], x[1].transpose(0, 1), None, 2, 1, 1),
        F.conv_transpose2d(x, x.transpose(0, 1), x[:, 0, 0, 0], 3, (1, 0), (0, 2)),
    ),
    "images.average_pool": lambda x, n: (
        pools(F.avg_pool2d, x),
        pools(F.avg_pool2d, x, count_include_pad=False),
        pools(F.avg_pool2d, x, divisor_override=5),
        pools(F.avg_pool1d, x[0]),
    ),
    "images.max_pool": lambda x, n: (
        pools(F.max_pool2d, x - 9),
        pools(F.max_pool1d, x[0], return_indices=True),
    ),
    "resampling.adaptive_average_pool": lambda x, n: [
        F.adaptive_avg_pool2d(x, size) for size in (1, (5, 3), (3, 4), (33, 2))
    ],
    "resampling.resize": lambda x, n: (
        *(F.interpolate(x, size) for size in ((10, 18), (7, 4))),
        *(F.interpolate(x, (7, 4), mode="bilinear", align_corners=c) for c in (False, True)),
        F.interpolate(x[0], 9, mode="linear"),
        F.interpolate(x.relu().log(), (8, 5)),
    ),
    "resampling.resample": lambda x, n: [
        F.interpolate(x, scale_factor=scale, mode=mode)
        for scale in (1.7, (1.1, 0.7))
        for mode in ("nearest", "bilinear", "bicubic", "nearest-exact")
    ],
    "layers.linear": lambda x, n: F.linear(x, x[0, 0], x[0, 0, :, 0]) + F.linear(x, x[1, 1]),
    "layers.matmul": lambda x, n: x[:, :1] @ x[0].mT,
    "layers.vector_product": lambda x, n: (
        x @ x[0, 0, 0],
        x[0, 0, 0] @ x.mT,
        x[0, 0].mv(x[0, 0, 0]),
    ),
    "layers.loose_linear": lambda x, n: (
        F.linear(x, x[0, 0, 0]),
        F.linear(x, x[0, 0], x[0, 0, 0, :1]),
    ),
    "layers.scaled_product": lambda x, n: (
        torch.baddbmm(x[0, 0, :, :1], x[0], x[1].mT, beta=2, alpha=3),
        torch.addbmm(x[0, 0, :, :1].log(), x[0], x[1].mT, beta=0),
    ),
    "layers.batch_norm": lambda x, n: F.batch_norm(x, *x[0, :, 0, :4].exp()),
    "layers.layer_norm": lambda x, n: torch.native_layer_norm(x, (5, 6), x[0, 0], x[0, 1], 0.1),
    "layers.rms_norm": lambda x, n: F.rms_norm(x, (6,), x[0, 0, 0]),
    "layers.group_norm": lambda x, n: (F.group_norm(x, 2, *x[0, :2, 0, :4]), F.instance_norm(x)),
    "movement.permute": lambda x, n: x[:1].transpose(0, 1),
    "movement.expand": lambda x, n: x[:1].expand(2, 3, 4, 5, 6),
    "movement.select": lambda x, n: x[:, -1],
    "movement.split": lambda x, n: x.split(2, 2),
    "movement.partly_used_split": lambda x, n: (x.chunk(3, 2)[2], x.split([1, 3], 1)[1]),
    "movement.unbind": lambda x, n: x.unbind(-2)[1:],
    "movement.promote_cat": lambda x, n: torch.cat([x[0, 0], n]),
    "movement.stack": lambda x, n: torch.stack([x, -x], -1),
    "movement.flip": lambda x, n: x.flip(1, -1),
    "movement.roll": lambda x, n: (x.roll((7, -1, 0), (2, 3, 0)), x.roll(3)),
    "movement.pad": lambda x, n: (
        F.pad(x, (2, 0, 1, 3), value=1.5),
        *(F.pad(x, (2, 0, 1, 3), mode) for mode in ("reflect", "replicate")),
    ),
    "movement.cut_or_wrap": lambda x, n: (
        F.pad(x, (-2, 1, 1, -3), value=2),
        F.pad(x, (2, 0, 1, 3), "circular"),
        aten._pad_circular(x, (1, 2, 0, 1)),
    ),
    "movement.pixel_shuffle": lambda x, n: F.pixel_shuffle(x, 2),
    "movement.batch_pixel_shuffle": lambda x, n: F.pixel_shuffle(x[0], 2),
    "movement.pixel_unshuffle": lambda x, n: F.pixel_unshuffle(x.transpose(1, 2), 2),
    "movement.repeat": lambda x, n: n.repeat(2, 1, 3),
    "movement.unfold": lambda x, n: x.unfold(-2, 2, 2),
    "movement.diagonal": lambda x, n: (x.diagonal(1, 3, 1), n.diagonal(-2)),
    "indexing.gather_runs": lambda x, n: (
        x[:, tensor([[1, 2], [-1, 0]])],
        x.flatten(1)[:, torch.arange(171) * 7 // 10],
    ),
    "indexing.slice_scatter": lambda x, n: x.slice_scatter(-x[:, :2], 1, -3, -1),
    "indexing.select_scatter": lambda x, n: x.select_scatter(x[..., 0], -1, -2),
    "indexing.index_copy": lambda x, n: x.index_copy(1, tensor([2, 0]), -x[:, :2]),
    "indexing.masked_put": lambda x, n: (
        x.index_put((x[..., 0] > 0,), x[0, 0, :1]),
        x.index_put((x > 0,), x[0, 0, 0, 0], accumulate=True),
    ),
    "movement.resize": lambda x, n: aten.resize(x, (3, 7)),
    "indexing.one_hot": lambda x, n: F.one_hot(n + 3, 9),
    "movement.copy": lambda x, n: aten.copy(x, n),
    "movement.reshape": lambda x, n: prims.split_dim(x, 3, 2),
    "movement.broadcast": lambda x, n: prims.broadcast_in_dim(n, (5, 2, 6), (0, 2)),
    "recurrent.recurrent": layers,
    "recurrent.cell": cells,
    "reduction.reduce": lambda x, n: (x.mean((1, 3)), x.amin(2, True), n[:1].sum(0)),
    "reduction.promote_reduction": lambda x, n: ((x > 0).sum(1), n.any(0), (n > 0).cumsum(1)),
    "reduction.extreme_and_position": lambda x, n: (x.max(1), n.min(0, True)),
    "reduction.flat_position": lambda x, n: (x.argmax(), n.argmin(keepdim=True)),
    "reduction.variance": lambda x, n: (
        torch.var_mean(x, (1, 2), correction=2),
        torch.std(x, correction=0, keepdim=True),
    ),
    "reduction.primitive_variance": lambda x, n: prims.var(x, (0, 2), correction=1),
    "reduction.cosine_similarity": lambda x, n: F.cosine_similarity(x.relu(), x[:, :1], 1, 0.1),
    "images.patches": lambda x, n: (F.unfold(x, (2, 3), (2, 1), (1, 0), 2), F.unfold(x[0], 2)),
    "reduction.soft_margin_loss": lambda x, n: [
        F.soft_margin_loss(x * 9, x.flip(0).sign(), reduction=how)
        for how in ("none", "mean", "sum")
    ],
    "reduction.vector_norm": lambda x, n: [torch.linalg.vector_norm(x, p, -1) for p in (6, -1.5)],
    "reduction.logsumexp": lambda x, n: (x.relu().log().logsumexp(0), n.logsumexp((0, 1))),
    "reduction.softmax": lambda x, n: (x.softmax(1), x.softmax(-1), (x * 99).log_softmax(2)),
    "reduction.promote_softmax": lambda x, n: n.softmax(0, torch.float32),
}


def test_every_rule_has_calls():
    assert CALLS.keys() == RULES.keys()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CALLS)
def test_rule(name, monkeypatch):
    monkeypatch.setattr(decompose, "pytorch_rules", lambda op: [])
    torch.manual_seed(0)
    args = randn(2, 4, 5, 6), torch.randint(-3, 4, (5, 6))
    graph = import_program(export(as_module(CALLS[name]), args)).graph
    known = dict(zip(graph.inputs, args, strict=True))

    def run(node):
        known.update(zip(node.outputs, run_node(node, known, {}), strict=False))

    applied = 0
    for node in graph.nodes:
        run(node)
        view = view_of(node)
        by_name = OP_RULES.get(node.op) or OP_RULES.get(node.op.rpartition(".")[0])
        if (VIEW_RULES.get(type(view)) if view else by_name) is not RULES[name]:
            continue
        try:
            expansion = decompose.Decomposer({}, ConstantFolder()).expand(node, view)
        except Refused:
            continue
        if expansion is None:
            continue
        applied += 1
        for piece in expansion.nodes:
            run(piece)
        for value in node.results():
            result = expansion.results[value]
            computed = to_torch(result, result.data) if result.is_constant else known[result]
            assert_close(computed, known[value], 2e-6)
    assert applied
