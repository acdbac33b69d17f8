"""Norms in many spellings, for the tests of the core and of the half-precision backends."""

import pytest
import torch
import torch.nn.functional as F
from torch import linalg

import offramp
from lowering_checks import as_module, assert_close, owners

WEIGHT = torch.linspace(0.5, 1.5, 64)


def mean(x, dim=-1):
    return x.mean(dim, keepdim=True)


def llama(x):
    wide = x.to(torch.float32)
    return WEIGHT * (wide * torch.rsqrt(mean(wide.pow(2)) + 1e-6)).to(x.dtype)


def t5(x):
    return WEIGHT * (x * torch.rsqrt(mean(x.to(torch.float32).pow(2)) + 1e-6))


def written_layer_norm(x, dim=-1):
    variance = mean((x - mean(x, dim)).pow(2), dim)
    return (x - mean(x, dim)) / torch.sqrt(variance + 1e-12)


def from_var_mean(x):
    variance, average = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - average) * (variance + 1e-9).rsqrt()


RMS_NORMS = {
    "llama": llama,
    "t5": t5,
    "product": lambda x: x / (mean(x * x) + 1e-12).sqrt(),
    "square": lambda x: (1e-8 + x.square().mean(-1).unsqueeze(-1)).pow(-0.5) * x,
    "sum": lambda x: x * (1 / ((x**2).sum(-1, keepdim=True) / 64 + 1e-5) ** 0.5),
    "norm": lambda x: x / (x.norm(dim=-1, keepdim=True) * 64**-0.5),
    "two_axes": lambda x: x * mean(x.abs() ** 2, (1, 2)).rsqrt(),
}
LAYER_NORMS = {
    "written": written_layer_norm,
    "var": lambda x: (x - mean(x)) / (x.var(-1, unbiased=False, keepdim=True) + 1e-5).sqrt(),
    "var_mean": from_var_mean,
    "moments": lambda x: (x - mean(x)) * (mean(x * x) - mean(x) ** 2 + 1e-9).rsqrt(),
}
OTHERS = {
    "pixel_norm": lambda x: x * torch.rsqrt(mean(x**2, 1) + 1e-8),
    "channels_first": lambda x: written_layer_norm(x, 1),
    "std_plus_eps": lambda x: WEIGHT * (x - mean(x)) / (x.std(-1, keepdim=True) + 1e-5),
    "over_std": lambda x: x / x.std(),
    "scale_first": lambda x: x * (torch.rsqrt(mean(x * x) + 1e-7) * WEIGHT),
    "normalize": lambda x: F.normalize(x, dim=-1),
    "normalize_1": lambda x: F.normalize(x, p=1, dim=-1),
    "normalize_3": lambda x: F.normalize(x, p=3, dim=1, eps=1e-3),
    "over_norm": lambda x: x / x.norm(),
    "over_norm_plus_eps": lambda x: x / (linalg.norm(x, dim=-1, keepdim=True) + 1e-4),
    "l2": lambda x: x * (x * x).sum(-1, keepdim=True).clamp(min=1e-12).rsqrt(),
    "vector_norm": lambda x: linalg.vector_norm(x / 8, dim=-1),
    "written_norm": lambda x: (x / 8).pow(2).sum(-1).sqrt(),
    "two_sums": lambda x: x / x.square().sum(-1).sum(-1).sqrt()[:, None, None],
    "hypot": lambda x: ((x[0] / 2) ** 2 + (x[1] / 2) ** 2 + 1e-9).sqrt(),
    "distance": lambda x: F.pairwise_distance(x[0] / 16, x[1] / 16, eps=0),
    "std": lambda x: x.std(-1),
    "std_mean": lambda x: torch.cat(torch.std_mean(x, (1, 2))),
    "cosine": lambda x: F.cosine_similarity(x[0], x[1], -1),
    "written_cosine": lambda x: (
        (x[0] * x[1]).sum(-1) / (x[0].norm(dim=-1) * x[1].norm(dim=-1) + 1e-8)
    ),
    "written_mean": lambda x: x.abs().sum((1, 2)) / 384,
    "signed_mean": lambda x: x.relu().sum((1, 2)) / 384,
    "layer_norm": lambda x: F.layer_norm(x, (64,), eps=1e-12),
    "computed_weight": lambda x: F.layer_norm(x, (64,), x[0, 0].tanh(), eps=1e-12),
    "computed_rms_weight": lambda x: F.rms_norm(x, (64,), x[0, 0].tanh(), eps=1e-12),
    "group_norm": lambda x: F.group_norm(x, 2, eps=1e-10),
    "instance_norm": F.instance_norm,
}
NORMS = RMS_NORMS | LAYER_NORMS | OTHERS


def sample(scale):
    """Exact in float16, so that only the rounding inside the engine counts."""
    x = torch.randn(2, 6, 64, generator=torch.Generator().manual_seed(0))
    return (x.clamp(-2, 2) * scale).half().float()


def assert_norms_hold(backend):
    """Lowered on inputs near 1, every norm stays on the engine and is right far from there."""
    module = as_module(lambda x: {name: norm(x) for name, norm in NORMS.items()})
    program = offramp.lower(module, (sample(1),), backends=[backend], simulate=True)
    assert owners(program) == [backend.name] and not program.plan.refusals
    names = [node.name for node in program.plan.partitions[0].nodes]
    assert len(names) == len(set(names))
    for scale in (1e-4, 1e-3, 1, 1000, 30000):
        assert_close(program(sample(scale)), module(sample(scale)), 3e-3)


def assert_long_sums_hold(backend):
    def function(x):
        image = x.view(1, 2, 200, 200)
        flat = F.layer_norm(x, (40000,), eps=1e-12), F.instance_norm(image), x.var(-1)
        return flat, (x.mean(-1), x.sum(-1) / 40000, x.logsumexp(-1), F.normalize(x))

    program = offramp.lower(
        as_module(function),
        (torch.rand(2, 40000),),
        backends=[backend],
        simulate=True,
        verify=False,
    )
    assert owners(program) == [backend.name]
    for number in (0.1, 1000.3):
        x = torch.full((2, 40000), number)
        zeros, others = program(x)
        assert not any(result.any() for result in zeros)
        assert_close(others, function(x)[1], 3e-3)


def assert_exponentials_hold(backend):
    def function(x):
        return x.exp() / x.exp().sum(1, keepdim=True), x.exp().sum(-1).log()

    program = offramp.lower(as_module(function), (sample(1),), backends=[backend], simulate=True)
    assert owners(program) == [backend.name]
    for x in (sample(20), sample(2).round() - 40):
        assert_close(program(x), function(x), 1e-2)


def assert_zero_rows_hold(backend):
    """An eps that float16 cannot hold still guards the division. Without one, PyTorch gives NaN."""
    guarded = [F.normalize, written_layer_norm, OTHERS["l2"], OTHERS["cosine"]]
    module, x = as_module(lambda x: [norm(x) for norm in guarded]), sample(1)
    program = offramp.lower(module, (x,), backends=[backend], simulate=True)
    assert owners(program) == [backend.name]
    assert_close(program(x * 0), module(x * 0), 0)
    for name in ("over_norm", "two_axes"):
        program = offramp.lower(as_module(NORMS[name]), (x,), backends=[backend], simulate=True)
        with pytest.raises(offramp.EngineError, match="undefined"):
            program(x * 0)


def assert_batch_norm_holds(backend):
    module = torch.nn.BatchNorm1d(6, eps=1e-12).eval()
    scales = torch.tensor([1e-4, 1e-3, 1, 300, 1000, 1e4])
    module.running_var.copy_(scales**2)
    program = offramp.lower(module, (sample(0),), backends=[backend], simulate=True)
    assert owners(program) == [backend.name]
    x = sample(1) * scales[:, None]
    assert_close(program(x), module(x), 3e-3)


CHECKS = [
    assert_batch_norm_holds,
    assert_norms_hold,
    assert_long_sums_hold,
    assert_exponentials_hold,
    assert_zero_rows_hold,
]
