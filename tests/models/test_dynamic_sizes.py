"""Growing caches, dynamic images, rows chosen by data and experts stay off PyTorch."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import assert_close, owners, reloaded


def lowered(module, calls, **options):
    """Lower on the first call without fallback, and compare all with eager after a reload."""
    options = {"backends": "xnnpack", "fallback": False, "threads": 1, **options}
    program = offramp.lower(module.eval(), calls[0], **options)
    loaded = reloaded(program, threads=1)
    for args in calls:
        with torch.no_grad():
            assert_close(loaded(*args), module(*args))
    return program


def backends_of(program, *ops):
    parts = program.plan.partitions
    return {part.backend for part in parts for node in part.nodes if node.op.split(".")[1] in ops}


def decoder(kind, layers=1, **more):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, **sizes, **heads, **more
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def test_attention_over_a_growing_cache_is_one_partition():
    model = decoder("llama", layers=2)
    from transformers import DynamicCache

    def forward(m, ids, cache):
        return m.model(ids, past_key_values=DynamicCache(cache)).logits

    def inputs(new, past):
        cache = [(randn(1, 2, past, 8), randn(1, 2, past, 8)) for _ in range(2)]
        return torch.randint(64, (1, new)), cache

    shapes = {1: Dim.AUTO}, [({2: Dim.AUTO},) * 2] * 2
    calls = [inputs(4, 3), inputs(1, 9), inputs(6, 2)]
    program = lowered(net(forward, model=model), calls, dynamic_shapes=shapes)
    assert owners(program) == ["host", "xnnpack"]
    ids, (first, _) = inputs(2, 5)
    with pytest.raises(offramp.InputError):
        program(ids, [first, (first[0], randn(1, 2, 4, 8))])


def test_resizing_and_pooling_at_dynamic_sizes():
    def forward(m, x, mask):
        y, size = m.conv(x), x.shape[-2:]
        modes = "nearest", "nearest-exact", "bilinear", "bicubic", "area"
        return (
            [y * F.interpolate(mask, size, mode=mode) for mode in modes],
            [m.last(F.interpolate(y, scale_factor=1.3, mode=mode)) for mode in modes[:4]],
            F.interpolate(y, scale_factor=0.5),
            F.interpolate(mask, (9, 4), mode="bicubic", antialias=True),
            F.adaptive_avg_pool2d(y, (3, 2)),
            F.adaptive_max_pool2d(mask, (5, 3), return_indices=True),
        )

    module = net(forward, conv=nn.Conv2d(3, 4, 1), last=nn.Conv2d(4, 2, 1))
    sizes = [((8, 10), (64, 80)), ((7, 5), (50, 37)), ((4, 5), (3, 2)), ((70, 82), (46, 14))]
    calls = [(randn(1, 3, *image), randn(1, 1, *mask)) for image, mask in sizes]
    program = lowered(module, calls, dynamic_shapes=({2: Dim.AUTO, 3: Dim.AUTO},) * 2)
    assert backends_of(program, "conv2d") == {"xnnpack"}


def put_back(m, x, keep):
    result = x.clone()
    result[keep] = m.fc(x[keep])
    return result


def add_back(m, x, keep):
    (rows,) = torch.where(keep)
    return x.index_add(0, rows, F.silu(m.fc(x[rows])))


CHOICES = {
    "mask": lambda m, x, keep: m.fc(x[keep]).softmax(-1),
    "nonzero": lambda m, x, keep: m.fc(x[keep.nonzero()[:, 0]]),
    "select": lambda m, x, keep: m.fc(x.masked_select(keep[:, None])[:, None].expand(-1, 8)),
    "unique": lambda m, x, keep: m.fc(x[torch.unique(keep.cumsum(0) // 2)]),
    "repeat": lambda m, x, keep: m.fc(x.repeat_interleave(keep * 2, 0)),
    "reduced": lambda m, x, keep: ((y := m.fc(x[keep])).sum(0), y.mean(0), y.T @ y, y.shape[0]),
    "reshaped": lambda m, x, keep: (y := m.fc(x[keep])).view(y.shape[0], 2, 4).tanh(),
    "joined": lambda m, x, keep: m.fc(torch.cat([x[:1], x[keep]])),
    "counted": lambda m, x, keep: m.fc(x) + torch.ones(keep.nonzero().shape[0]).sum(),
    "filled": lambda m, x, keep: m.fc(torch.ones_like(x[keep]) + x[0].expand_as(x[keep])),
    "twice": lambda m, x, keep: m.fc(x[keep][x[keep][:, 0] > 0]),
    "sliced": lambda m, x, keep: m.fc(x[: keep.sum().item()]),
    "split": lambda m, x, keep: [
        m.fc(part) for part in x.split(torch.stack([keep.sum(), (~keep).sum()]).tolist())
    ],
    "put_back": put_back,
    "add_back": add_back,
}


@pytest.mark.parametrize("name", CHOICES)
def test_layers_on_rows_chosen_by_data(name):
    calls = [(randn(6, 8), torch.arange(6).flip(0) < count) for count in (3, 0, 1, 6)]
    program = lowered(net(CHOICES[name], fc=nn.Linear(8, 8)), calls, verify=True)
    assert backends_of(program, "linear") == {"xnnpack"}


@pytest.mark.parametrize("scheme", ["int8-dynamic", "int8"])
def test_chosen_rows_are_quantized(scheme):
    module = net(lambda m, x, keep: m.fc(x[keep]), fc=nn.Linear(32, 32)).eval()
    calls = [(randn(64, 32), torch.arange(64) < count) for count in (64, 0, 1)]
    options = {"quantize": scheme, "calibration": calls, "fallback": False}
    program = offramp.lower(module, calls[0], backends="xnnpack", **options)
    assert backends_of(program, "linear") == {"xnnpack"}
    for args in calls:
        assert_close(program(*args), module(*args), 0.05)


def test_a_row_that_was_not_chosen_is_an_input_error():
    module = net(lambda m, x, keep: m.fc(x[keep.nonzero().squeeze()]), fc=nn.Linear(8, 8))
    program = lowered(module, [(randn(6, 8), torch.arange(6) < 3)])
    with pytest.raises(offramp.InputError, match="squeeze"):
        program(randn(6, 8), torch.arange(6) < 1)


def test_a_backend_with_fixed_sizes_refuses_chosen_rows():
    module = net(CHOICES["mask"], fc=nn.Linear(8, 8)).eval()
    plan = offramp.partition(module, (randn(6, 8), torch.arange(6) < 3), backends="enn")
    assert "enn" not in owners(plan)
    assert {refusal.kind for refusal in plan.refusals} == {"data_dependent"}


def test_sorting_counting_and_scattering_on_host():
    def forward(_, x, ids):
        finite = torch.where(x == x, x, 0.0)
        return (
            [x.topk(k, largest=largest) for k in (2, 40) for largest in (True, False)],
            x.topk(5, sorted=False),
            x[:, :8].topk(2),
            (x.sort(descending=True), x.argsort(0), ids.flatten().bincount(minlength=3)),
            (finite.histc(7, -2, 2), finite.histc(5), F.one_hot(ids, 300)),
            (torch.searchsorted(finite.sort()[0], x), torch.bucketize(x, torch.arange(3.0))),
            (finite.scatter(1, ids, 2.0), finite.scatter_add(1, ids, finite)),
            finite.scatter_reduce(1, ids, finite, "amax", include_self=False),
            finite.scatter_reduce(1, ids, finite, "mean"),
            torch.unique(ids, return_inverse=True, return_counts=True),
        )

    def inputs(scale):
        x = (randn(6, 200) * scale).round()
        return x.masked_fill(x == 2, torch.nan), torch.randint(9, (6, 4))

    program = lowered(net(forward), [inputs(1), inputs(4), inputs(1e4)])
    assert backends_of(program, "topk", "sort", "histc", "scatter") == {"host"}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"num_local_experts": 4}),
        ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
        ("olmoe", {"num_experts": 8, "experts_implementation": "batched_mm", "eos_token_id": 2}),
    ],
)
def test_mixtures_of_experts(kind, options):
    module = net(
        lambda m, ids: m.model(ids).logits, model=decoder(kind, use_cache=False, **options)
    )
    calls = [(torch.randint(64, (1, length)),) for length in (6, 6, 2)]
    program = lowered(module, calls, dynamic_shapes=({1: Dim.AUTO},))
    assert backends_of(program, "linear", "bmm") == {"xnnpack"}


def routed(m, x):
    weights, chosen = m.router(x).softmax(-1).topk(2)
    result = torch.zeros_like(x)
    for index, expert in enumerate(m.experts):
        rows, slots = torch.where(chosen == index)
        result.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
    return result


def test_a_loop_over_experts_runs_without_torch(tmp_path):
    experts = [nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(4)]
    module = net(routed, router=nn.Linear(8, 4), experts=nn.ModuleList(experts))
    program = lowered(module, [(randn(5, 8),), (torch.ones(5, 8),)])
    assert owners(program).count("xnnpack") == 1 + len(experts)
    program.save(tmp_path / "experts.offramp")
    script = (
        "import sys, numpy, offramp; sys.modules['torch'] = None;"
        "print(offramp.load(sys.argv[1])(numpy.ones((5, 8), 'float32')).sum())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "experts.offramp"])
    assert float(output) == pytest.approx(module(torch.ones(5, 8)).sum().item(), abs=1e-4)


def test_the_plan_counts_the_work_of_grouped_and_composite_matmuls():
    def forward(m, x, offsets):
        return torch._grouped_mm(x, m.weights, offsets), torch.einsum("ij,kj->ik", x, x)

    module = net(forward).eval()
    module.weights = nn.Parameter(randn(4, 16, 8).bfloat16())
    args = randn(12, 16).bfloat16(), torch.tensor([2, 2, 9, 12], dtype=torch.int32)
    plan = offramp.partition(module, args, backends="xnnpack", exclude_ops=["aten.einsum"])
    nodes = [node for part in plan.partitions for node in part.nodes]
    assert sum(node.flops for node in nodes if "linear" in node.op) == 2 * 12 * 16 * 8
    assert sum(node.flops for node in nodes if "einsum" in node.op) == 2 * 12 * 16 * 12
