"""Whatever exports runs and is right, and whatever cannot be held gets a clear error."""

import collections
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.testing._internal.logging_tensor import LoggingTensor
from torch.utils.checkpoint import checkpoint

import offramp
from call_sequences import assert_behaves
from cases import net
from lowering_checks import as_module, assert_close, owners, reloaded


@torch.library.custom_op("import_tests::first_in_memory", mutates_args=())
def first_in_memory(x: torch.Tensor) -> torch.Tensor:
    """Like a C kernel, it takes its operand to be contiguous."""
    return x.as_strided((3,), (1,)).clone()


first_in_memory.register_fake(lambda x: x.new_empty(3))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 2


def random_numbers(x):
    torch.rand(5)
    first, second = torch.rand(4, 4), torch.rand(4, 4)
    late = F.dropout(x.sin().t().contiguous(), 0.5, training=True)
    return first - second, late, torch.randn(2), torch.multinomial(x.softmax(1), 2)


def under_autocast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = x @ x
        with torch.autocast("cpu", enabled=False):
            z = x @ x
    return y, z


def strided(x):
    y = x.sin()
    return y.as_strided((2, 3), (1, 2)), y.t()[1:].as_strided((2, 2), (4, 1)), x[1].unfold(0, 2, 1)


def complex_numbers(x):
    z = torch.fft.rfft(x) * torch.polar(x[:, :3].abs(), x[:, 1:])
    pairs = torch.view_as_complex(x.t().contiguous().view(4, 2, 2))
    return z.abs(), torch.view_as_real(z.conj().resolve_conj()), z.conj().imag, pairs * 2j


def profiled(x):
    with torch.profiler.record_function("part"):
        return Doubled.apply(checkpoint(torch.sin, x, use_reentrant=False))


def extreme_numbers(x):
    small = (x * 20).to(torch.int8)
    halves = (small / 1024).half() * 1e5, (small * 256.0).half() * 1e-8
    return *halves, small < 300, small + 200, x * 2**63


FUNCTIONS = {
    **{
        function.__name__: function
        for function in (random_numbers, strided, complex_numbers, profiled, extreme_numbers)
    },
    "contiguous_for_a_custom_op": lambda x: first_in_memory(x.t().contiguous()),
    "vmap": torch.vmap(lambda row: row.dot(row)),
    "bits": lambda x: x.t().contiguous().view(torch.int16),
    "internal_op": lambda x: torch.native_group_norm(x.t().contiguous(), None, None, 4, 4, 1, 2, 1),
}


@pytest.mark.parametrize("options", [{}, {"exclude_modules": [""]}], ids=["split", "torch"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name, options):
    assert_behaves(FUNCTIONS[name], randn(4, 4), randn(4, 4), **options)


def test_autocast_in_the_model():
    x = randn(4, 4)
    assert_behaves(under_autocast, x, backends=[])  # PyTorch alone gives eager's bits.
    y, z = offramp.lower(as_module(under_autocast), (x,), backends=["xnnpack"], fallback=False)(x)
    assert_close((y, z), (z.bfloat16(), x @ x))


@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu"), torch.inference_mode])
def test_the_callers_modes_do_not_matter(mode):
    module, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).eval(), randn(2, 4)
    for backends in ([], ["xnnpack"]):
        with mode():
            result = offramp.lower(module, (x,), backends=backends)(x)
        assert_close(result, module(x))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 1e-3), (torch.float64, 1e-12)]
)
def test_other_floats(dtype, tolerance):
    def forward(self, x):
        y = self.norm(self.conv(x))
        return (y * 0.1).softmax(-1) + self.offset, (y > 0).sum(), y**3

    module = net(forward, conv=nn.Conv1d(2, 2, 1), norm=nn.BatchNorm1d(2), offset=randn(4))
    assert_behaves(module.to(dtype).eval(), randn(1, 2, 4, dtype=dtype), tolerance=tolerance)


def test_a_long_chain_of_large_constants_is_folded_in_linear_time():
    def forward(self, x):
        table = self.table
        for _ in range(40):
            table = (table + table.sin()) / 2
        return x + table

    module = net(forward, table=randn(70_000)).eval()
    assert len(assert_behaves(module, randn(1)).plan.partitions[0].nodes) == 1


def test_defaults_varargs_and_keywords():
    def forward(self, x, scale=2.0, *more, shift=None, **named):
        return collections.OrderedDict(y=x * scale + sum(more) + shift + named["z"])["y"]

    module, (a, b, c, d) = net(forward).eval(), randn(4, 3)
    program = offramp.lower(module, (a, 3.0, b), {"z": c, "shift": d})
    assert_close(program(b, 3.0, a, shift=c, z=d), module(b, 3.0, a, shift=c, z=d))
    with pytest.raises(offramp.OfframpError, match="scale"):
        program(b, 4.0, a, shift=c, z=d)


def test_one_tensor_as_two_examples():
    x, module = randn(3), as_module(torch.sub)
    assert_behaves(module, (x, x), (randn(3), randn(3)))
    with pytest.warns(UserWarning, match="reads only one of them"):
        program = reloaded(offramp.lower(torch.export.export(module, (x, x))))
    assert_close(program(x, x.clone()), torch.zeros(3))
    with pytest.raises(offramp.InputError, match="one tensor as both"):
        program(x, x + 1)


TRAINING = {
    "dropout": lambda: nn.Sequential(nn.Dropout(), nn.Dropout1d()),
    "batch_norm": lambda: nn.BatchNorm1d(3),
    "instance_norm": lambda: nn.InstanceNorm1d(3, track_running_stats=True),
    "rrelu": nn.RReLU,
    "attention": lambda: net(
        lambda m, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * m.training)
    ),
}
ROUTES = {
    "module": lambda module, x: (module, (x,)),
    "exported": lambda module, x: (torch.export.export(module, (x,)),),
    "decomposed": lambda module, x: (torch.export.export(module, (x,)).run_decompositions(),),
    "unlifted": lambda module, x: (torch.export.export(module, (x,)).module(), (x,)),
}


@pytest.mark.parametrize(
    ("layer", "route"),
    [
        *((layer, "exported") for layer in TRAINING),
        *((layer, "decomposed") for layer in ("dropout", "batch_norm")),
        *(("dropout", route) for route in ("module", "unlifted")),
    ],
)
def test_training_mode_warns_once(layer, route):
    for training in (True, False):
        given = ROUTES[route](TRAINING[layer]().train(training), randn(2, 3, 4))
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            offramp.partition(*given, backends=[])
        assert [w.filename for w in seen if "training" in str(w.message)] == [__file__] * training


def test_a_program_that_was_decomposed():
    def exported(module):
        return torch.export.export(module, (randn(2, 3, 4),)).run_decompositions()

    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    program = assert_behaves(layer, randn(2, 3, 4), exported=exported)
    assert owners(program) == ["xnnpack"]


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.eye(3).to_sparse(), "sparse"),
        (LoggingTensor(torch.eye(3)), "subclass"),
        (torch.eye(3, device="meta"), "meta"),
    ],
    ids=["sparse", "subclass", "meta"],
)
def test_a_weight_that_is_not_plain(weight, message):
    module = net(lambda self, x: (x, self.weight * 2), weight=weight).eval()
    with pytest.raises(offramp.OfframpError, match=message):
        offramp.lower(module, (randn(3),))


def test_an_unused_weight_may_be_anything_and_a_parameter_may_have_a_class():
    weight = type("Tagged", (nn.Parameter,), {})(randn(3))
    module = net(lambda self, x: x * self.weight, weight=weight, unused=torch.eye(3).to_sparse())
    x = randn(3)
    assert_close(offramp.lower(module.eval(), (x,))(x), module(x))


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (
            as_module(lambda x: x if x.sum() > 0 else -x),
            (randn(2),),
            r"(?s)not export.*torch\.cond",
        ),
        (as_module(torch.sin), (randn(2).to_sparse(),), "example input is sparse"),
        (as_module(torch.sin), (np.array(["text"]),), "dtype <U4"),
        (as_module(torch.sin), randn(2), r"write \(x,\)"),
        (as_module(torch.sin), None, "needs example inputs"),
        (torch.sin, (randn(2),), r"must be an nn\.Module"),
    ],
)
def test_a_request_that_cannot_work(model, args, message):
    with pytest.raises(offramp.OfframpError, match=message):
        offramp.lower(model, args)


def test_a_malformed_dynamic_shapes_is_not_blamed_on_the_model():
    with pytest.raises(offramp.OfframpError, match="Change dynamic_shapes"):
        offramp.lower(torch.nn.ReLU().eval(), (torch.randn(2),), dynamic_shapes=(None, None))


def test_a_derivative_is_not_taken_for_an_in_place_operation():
    module = as_module(lambda x: torch.func.grad(lambda y: y.sin().sum())(x))
    with pytest.raises(offramp.OfframpError, match="derivative"):
        offramp.lower(module, (torch.randn(2),))
