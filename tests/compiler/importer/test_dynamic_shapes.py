"""Dynamic sizes stay on the backend, are right at other sizes, and are checked at the call."""

import io

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import randn
from torch.export import Dim, ShapesCollection
from torch.utils import _pytree as pytree

import offramp
from benchmarks.reference_models import MODELS, FirstOutput
from call_sequences import assert_behaves
from cases import net
from lowering_checks import assert_close, owners
from tiny_architectures import ARCHITECTURES, DECODER, enliven, padded

AUTO = Dim.AUTO
KERNEL = torch.linspace(-1, 1, 24).view(2, 4, 3)


def dynamic(*shapes):
    """For a function, which `as_module` gives one parameter, `*args`."""
    return {"dynamic_shapes": (shapes,)}


def through_a_file(exported):
    file = io.BytesIO()
    torch.export.save(exported, file)
    file.seek(0)
    return torch.export.load(file)


def rows(*lengths):
    return [randn(2, length, 4) for length in lengths]


ON_THE_BACKEND = {
    "float_arithmetic": lambda x: x / x.shape[1] ** 0.5 + torch.sym_sqrt(x.shape[1] / 3),
    "size_as_operand": lambda x: (x * x.shape[1] - 1 / x.shape[1]).clamp(max=x.shape[1] / 7),
    "size_as_fill": lambda x: x + torch.full((4,), x.shape[1] / 2) + torch.ones_like(x),
    "positions": lambda x: x + (torch.arange(x.shape[1]) / x.shape[1]).unsqueeze(1),
    "slices": lambda x: torch.cat([x[:, 1:], x[:, -1:], x[:, ::2]], 1).sin() + x[:, -1, None],
    "pad_to_multiple": lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 4)).exp(),
    "norms": lambda x: F.layer_norm(x, (4,)) + F.group_norm(x.mT, 2).mT + x.var((1, 2), True, True),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "einsum": lambda x: torch.einsum("bld,bmd->blm", x, x).log_softmax(1),
    "repeat": lambda x: torch.stack([x, -x], 2).repeat(1, 2, 1, 1).repeat_interleave(2, 2).tanh(),
    "sequences": lambda x: F.avg_pool1d(F.conv1d(x.mT, KERNEL, padding=2), 2, 1),
    "triangle": lambda x: (x @ x.mT).tril().sum(1),
}


@pytest.mark.parametrize("name", ON_THE_BACKEND)
def test_needs_no_torch(name):
    function = ON_THE_BACKEND[name]
    program = assert_behaves(function, *rows(6, 1, 2, 13), **dynamic({1: AUTO}), fallback=False)
    assert owners(program).count("xnnpack") == 1, program.plan


def test_sizes_that_only_pytorch_can_compute():
    def function(x):
        resized = F.interpolate(x.mT, scale_factor=1.7, mode="linear")
        return resized.relu(), x.roll(1, 1), x.flip(1), x.shape[1] * 2, x.shape[1] > 7

    assert_behaves(function, *rows(6, 3, 13), **dynamic({1: AUTO}))


def test_derived_sizes():
    n = Dim("n", min=2, max=9)
    calls = [(randn(k + 1), randn(2 * k)) for k in (3, 2, 9)]
    program = assert_behaves(
        lambda a, b: a[1:] * b.view(-1, 2).sum(1), *calls, **dynamic({0: n + 1}, {0: 2 * n})
    )
    with pytest.raises(offramp.OfframpError, match="must be"):
        program(randn(4), randn(8))


def test_a_dynamic_int():
    calls = [(randn(3, 4), count) for count in (3, 1, 5)]
    assert_behaves(
        lambda x, n: (x.repeat(n, 1) * n + n / 2, n + 1),
        *calls,
        **dynamic(None, Dim.DYNAMIC),
        fallback=False,
        verify=True,
    )


def halves(x):
    return x.view(2, -1, 2).sum(2) if x.shape[1] % 2 == 0 and x.shape[1] * 0.3 > 1 else x


@pytest.mark.parametrize("route", [lambda exported: exported, through_a_file], ids=["live", "pt2"])
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_branch_on_a_size_is_guarded(route, strict):
    def exported(module):
        shapes = dynamic({1: AUTO})
        return route(torch.export.export(module, (randn(2, 6),), **shapes, strict=strict))

    program = assert_behaves(halves, randn(2, 6), randn(2, 10), exported=exported)
    for length in (7, 2):
        with pytest.raises(offramp.OfframpError, match=r"condition|range"):
            program(randn(2, length))


def test_guards_on_named_varargs_and_keywords():
    module = net(lambda _, *images, extra: (halves(images[0]), halves(extra))).eval()
    x, y = randn(2, 6), randn(2, 8)
    shapes = {"images": ({1: AUTO},), "extra": {1: AUTO}}
    program = offramp.lower(module, (x,), {"extra": y}, dynamic_shapes=shapes, backends=["xnnpack"])
    assert_close(program(y, extra=x), module(y, extra=x))
    with pytest.raises(offramp.OfframpError, match=r"condition.*extra"):
        program(x, extra=randn(2, 7))


class Cache:
    """Like transformers' caches, it flattens to the tensors that it holds, and to nothing else."""

    def __init__(self, *items):
        self.items = items

    def keyed(self):
        tensors = filter(torch.is_tensor, self.items)
        return [(pytree.SequenceKey(i), tensor) for i, tensor in enumerate(tensors)], None


pytree.register_pytree_node(
    Cache,
    lambda cache: ([tensor for _, tensor in cache.keyed()[0]], None),
    lambda tensors, _: Cache(*tensors),
    flatten_with_keys_fn=Cache.keyed,
    serialized_type_name="test_dynamic_shapes.Cache",
)


def test_guards_on_a_cache_object():
    module = net(lambda _, x, cache: halves(cache.items[1]) + x).eval()
    x, shapes = randn(2, 1), (None, [None, {1: AUTO}])
    exported = torch.export.export(module, (x, Cache(x + 1, randn(2, 6))), dynamic_shapes=shapes)
    program, cache = offramp.lower(exported), Cache(x, randn(2, 10))
    assert_close(program(x, cache), module(x, cache))
    with pytest.raises(offramp.InputError, match=r"condition.*cache"):
        program(x, Cache(x, randn(2, 7)))


def test_a_guard_that_cannot_be_checked_fixes_its_size():
    def function(x):
        return x[: round(x.shape[0] / 3)].sin()

    with pytest.warns(UserWarning, match="these sizes are fixed"):
        program = assert_behaves(function, randn(9, 2), randn(9, 5), **dynamic({0: AUTO, 1: AUTO}))
    with pytest.raises(offramp.OfframpError, match="size 10 on axis 0"):
        program(randn(10, 2))


def test_a_shapes_collection():
    x, shapes = randn(3, 2), ShapesCollection()
    shapes[x] = {0: AUTO}
    assert_behaves(torch.nn.Linear(2, 2).eval(), x, randn(5, 2), dynamic_shapes=shapes)


def test_the_models_own_test_for_one_is_guarded():
    def function(x):
        return x.sin() if x[::2].shape[0] == 1 else x.cos()

    program = assert_behaves(function, randn(6), randn(3), **dynamic({0: AUTO}))
    with pytest.raises(offramp.OfframpError, match="size 2 on axis 0"):
        program(randn(2))


def test_a_minimum_of_two_holds_only_if_the_user_asked_for_it():
    assert_behaves(torch.sin, randn(3), randn(1), randn(0), **dynamic({0: AUTO}))
    program = assert_behaves(torch.sin, randn(3), randn(2), **dynamic({0: Dim("n", min=2)}))
    with pytest.raises(offramp.OfframpError, match="2 or more"):
        program(randn(1))


@pytest.mark.parametrize("function", [lambda x: x[:2].sin(), lambda x: x.squeeze().sin()])
def test_size_one_is_refused_where_export_assumed_another_shape(function):
    program = assert_behaves(function, randn(4, 3), randn(2, 3), **dynamic({0: AUTO}))
    with pytest.raises(offramp.OfframpError, match="size 1 on axis 0"):
        program(randn(1, 3))


def test_a_size_inside_a_branch():
    def function(x, flag):
        return torch.cond(flag, lambda x: x.cos() * x.shape[0], torch.tanh, (x,))

    calls = [(randn(n), torch.tensor(flag)) for n, flag in ((4, True), (3, False), (5, True))]
    assert_behaves(function, *calls, **dynamic({0: AUTO}, None), fallback=False)


def test_a_cond_on_a_size():
    def function(x):
        return torch.cond(x.shape[0] > 4, torch.sin, torch.cos, (x,))

    assert_behaves(function, randn(3), randn(9), **dynamic({0: Dim("n")}), fallback=False)


def sentences(*shapes):
    return [(torch.randint(3, 50, shape), padded(*shape)) for shape in shapes]


BATCH_AND_LENGTH = ({0: AUTO, 1: AUTO},) * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "qwen2"])
def test_a_text_model_from_a_file(name):
    calls = sentences((2, 9), (1, 1), (3, 17), (1, 5))

    def exported(module):
        shapes = dynamic(*BATCH_AND_LENGTH)
        return through_a_file(torch.export.export(module, calls[0], **shapes))

    model = FirstOutput(ARCHITECTURES[name]()[0]).eval()
    assert owners(assert_behaves(model, *calls, exported=exported)) == ["host", "xnnpack"]


@pytest.mark.slow
def test_minilm():
    calls = sentences((2, 9), (1, 1), (1, 40), (3, 17))
    program = assert_behaves(MODELS["minilm"]()[0], *calls, **dynamic(*BATCH_AND_LENGTH))
    # Eager broadcasts a mask of one token over the batch, so that size has a variant of its own.
    assert owners(program) == ["host", "xnnpack"] * 2


@pytest.mark.slow
def test_resnet50():
    images = [randn(n, 3, h, w) for n, h, w in ((2, 96, 128), (1, 75, 101), (3, 64, 65))]
    model = MODELS["resnet50"]()[0]
    program = assert_behaves(model, *images, **dynamic({0: AUTO, 2: AUTO, 3: AUTO}))
    assert owners(program) == ["xnnpack"]


@pytest.mark.slow
def test_a_language_model_with_a_static_cache():
    model = enliven(hf.LlamaForCausalLM(hf.LlamaConfig(**{**DECODER, "use_cache": True})))
    model.generation_config = hf.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 16},
    )
    ids = torch.randint(3, 50, (1, 8))
    length = Dim("length", max=15)
    program = offramp.lower(
        hf.TorchExportableModuleWithStaticCache(model).eval(),
        kwargs={"input_ids": ids[:, :3], "cache_position": torch.arange(3)},
        dynamic_shapes={"input_ids": {1: length}, "cache_position": {0: length}},
        backends=["xnnpack"],
        fallback=False,
    )
    with torch.no_grad():
        expected = model(ids, use_cache=False).logits
    for start, end in ((0, 5), (5, 6), (6, 8)):
        logits = program(input_ids=ids[:, start:end], cache_position=torch.arange(start, end))
        assert_close(logits, expected[:, start:end])
