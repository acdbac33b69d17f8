"""Where a model's results depend on strides, a program equals eager mode or refuses the call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import as_module, assert_close, reloaded
from offramp._format import program as program_format
from offramp._ir.weights import Weights

LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "transposed": lambda x: x.t().contiguous().t(),
    "gaps": lambda x: torch.stack([x, -x], 2)[..., 0],
    "offset": lambda x: torch.cat([-x, x])[len(x) :],
}


def refused_layouts(function, example, layouts=LAYOUTS, shape=(4, 6), **options):
    """The layouts that are refused. On all others, results and inputs must equal eager's."""
    module, x, refused = as_module(function), randn(shape), []
    program = offramp.lower(module, (layouts[example](x),), backends=["xnnpack"], **options)
    program = reloaded(program, threads=1)
    for name, arrange in layouts.items():
        ours, theirs = arrange(x), arrange(x)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            expected = module(theirs)
        try:
            assert_close((program(ours), ours), (expected, theirs))
        except offramp.InputError:
            assert_close(ours, x, 0)
            refused.append(name)
    return " ".join(refused)


def base_written(x):
    flat = x.contiguous()
    x.add_(1)
    return flat * 2


def intermediate(x):
    y = x.sin()
    y.flatten()[0] = 7
    return y


def without_grad(x):
    y = x.contiguous()
    with torch.no_grad():
        y[0].zero_()
    return y + 1


def made_contiguous(x):
    if not x.is_contiguous():
        x = x.contiguous()
    return x.view(-1) * 2


# Each function, and the layouts that must be refused after a contiguous and a transposed example.
DENSE = "transposed gaps", "contiguous gaps offset"
FUNCTIONS = {
    "contiguous": (lambda x: x.contiguous().mul_(2) + 1, *DENSE),
    "reshape": (lambda x: x.reshape(-1).mul_(2) + 1, *DENSE),
    "ravel": (lambda x: torch.ravel(x).relu_() + 1, *DENSE),
    "out": (lambda x: torch.neg(x.flatten(), out=x.reshape(24)) + 1, *DENSE),
    "base_written": (base_written, *DENSE),
    "without_grad": (without_grad, *DENSE),
    "intermediate": (intermediate, "transposed", "contiguous gaps offset"),
    "as_strided": (lambda x: x.as_strided((2, 2), (1, 2)) + 1, *DENSE),
    "as_strided_at": (lambda x: x.as_strided((2,), (1,), 1) + 1, DENSE[0] + " offset", DENSE[1]),
    "as_strided_of_contiguous": (lambda x: x.contiguous().as_strided((2, 2), (1, 2)) + 1, "", ""),
    "is_contiguous": (lambda x: x + (1 if x.is_contiguous() else 2), *DENSE),
    "stride": (lambda x: x * x.stride(0), *DENSE),
    "storage_offset": (lambda x: x + x.storage_offset(), DENSE[0] + " offset", DENSE[1]),
    "random": (lambda x: torch.rand_like(x * 2), "transposed", "contiguous gaps offset"),
    "made_contiguous": (made_contiguous, "", ""),
    "always_a_view": (lambda x: x.reshape(2, 2, 6).mul_(2) + 1, "", ""),
    "always_a_copy": (lambda x: x.contiguous().t().contiguous().mul_(2), "", ""),
    "base_is_dead": (lambda x: x.sin().flatten().relu_(), "", ""),
    "written_before": (lambda x: x.mul_(2).contiguous() + 1, "", ""),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_layouts(name):
    function, *refused = FUNCTIONS[name]
    assert [
        refused_layouts(function, example) for example in ("contiguous", "transposed")
    ] == refused


def test_strides_of_dynamic_sizes():
    def forward(self, x):
        return x.contiguous().mul_(2) + 1

    module, shapes = net(forward).eval(), ({0: Dim.AUTO, 1: Dim.AUTO},)
    program = offramp.lower(module, (randn(3, 4),), dynamic_shapes=shapes)
    for x in (randn(5, 2), randn(4, 1).t()):
        ours, theirs = x.clone(), x.clone()
        assert_close((program(ours), ours), (module(theirs), theirs))
    with pytest.raises(offramp.InputError, match=r"strides \[1, 5\].*\[2, 1\].*test_strides.py"):
        program(randn(2, 5).numpy().T)


IMAGES = {
    "contiguous": torch.clone,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last).clone(),
}


@pytest.mark.parametrize("example", IMAGES)
def test_memory_formats(example):
    def function(x):
        return x.to(memory_format=torch.channels_last).add_(1) * 2

    (other,) = IMAGES.keys() - {example}
    assert refused_layouts(function, example, IMAGES, (2, 3, 4, 4)) == other


def test_an_ordinary_model_takes_any_layout():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.ReLU(inplace=True), nn.Linear(16, 2))
    assert refused_layouts(model, "contiguous", IMAGES, (2, 3, 4, 4)) == ""


@pytest.mark.parametrize(
    "draw",
    [
        torch.randn_like,
        lambda x: F.dropout(x, 0.5, True),
        lambda x: x.uniform_(),
        lambda x: x[1:].normal_() + 1,
        lambda x: torch.normal(x, 1.0),
        lambda x: torch.multinomial(x.exp(), 3),
    ],
    ids=["like", "dropout", "in_place", "gaps", "normal", "multinomial"],
)
def test_random_numbers_fill_a_transposed_tensor_as_in_eager_mode(draw):
    module = net(lambda self, x: draw(self.linear(x).t()), linear=nn.Linear(6, 6))
    assert refused_layouts(module, "contiguous") == ""


def test_only_a_file_that_needs_the_check_has_version_two():
    def version(function):
        executable = offramp.lower(as_module(function), (randn(3, 3),))._forward._executable
        return program_format.pack(program_format.Contents([executable]), Weights())[0].version

    assert (version(torch.sin), version(FUNCTIONS["as_strided"][0])) == (1, 2)
