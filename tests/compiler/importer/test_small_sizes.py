"""At sizes 0 and 1, which export does not trace, a program equals eager or refuses the call."""

import copy
import enum
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import randn
from torch.export import Dim

import offramp
from call_sequences import assert_behaves
from cases import net
from lowering_checks import as_module, assert_close, reloaded
from offramp._compiler.importer.entry import import_model
from tiny_architectures import DECODER, enliven, padded

AUTO = Dim.AUTO


def refused_sizes(function, example, shapes, sizes):
    """The shapes among `sizes` that are refused. On all others the program must equal eager."""
    module = as_module(function)
    program = offramp.lower(module, (example,), dynamic_shapes=((shapes,),), backends=["xnnpack"])
    program, refused = reloaded(program, threads=1), []
    for shape in sizes:
        x = randn(shape) * 100
        try:
            result = program(x.clone())
        except offramp.InputError:
            refused.append(shape)
        else:
            assert_close(result, module(x.clone()))
    return refused


def write_to_transposed_copy(copied):
    def function(x):
        y = x * 1
        copied(y.t()).mul_(2)
        return y

    return function


def checked(x):
    assert x.shape[0] > 1
    return x + 1


def in_a_cond(x):
    return torch.cond(x.sum() < 1e9, lambda x: x + (1 if x.shape[0] > 1 else 2), torch.sin, (x,))


def second_last(x):
    return x[-2] * 2


def total(x):
    return x.sum(0)


# Each function of an [n, 3] tensor, and the n among 0 to 4 that must be refused.
ROWS = {
    "greater": (lambda x: x - x.mean(0) if x.shape[0] > 1 else x * 1, []),
    "equal": (lambda x: x + 1 if x.size(0) == 1 else x + 2, []),
    "whole_shape": (lambda x: x + 1 if x.shape == (1, 3) else x + 2, []),
    "numel": (lambda x: x + 1 if x.numel() >= 6 else x + 2, []),
    "truth": (lambda x: x + 1 if x.shape[0] - 1 else x + 2, []),
    "halved": (lambda x: x + 1 if x.shape[0] // 2 > 0 else x + 2, []),
    "float": (lambda x: x + 1 if x.shape[0] / 2 >= 1 else x + 2, []),
    "empty": (lambda x: x.sum(0) + (1 if x.shape[0] > 0 else 2), [0]),
    "max_with_one": (lambda x: x.sum(0) / max(x.shape[0], 1), [0]),
    "max_of_derived": (lambda x: x.sum(0) / max(x.shape[0] - 1, 1), []),
    "loop_count": (lambda x: x.sum(0) + len(range(min(x.shape[0], 2))), [0]),
    "number_in_result": (lambda x: (x + 1, "many" if x.shape[0] > 1 else "few"), [0]),
    "only_large_values": (lambda x: x.clamp(max=50) if x.shape[0] > 1 else x + 0, []),
    "assertion": (checked, [0, 1]),
    "in_a_cond": (in_a_cond, []),
    "index_in_a_cond": (lambda x: torch.cond(x.sum() < 1e9, second_last, total, (x,)), [0, 1]),
    "cond_on_the_size": (lambda x: torch.cond(x.shape[0] > 1, second_last, total, (x,)), []),
    "same_on_both_sides": (lambda x: x.sum(0) if x.shape[0] != 1 else x[0], []),
    "negative_index": (lambda x: x[-2] * 2, [0, 1]),
    "positive_index": (lambda x: x[1] * 2, [0, 1]),
    "last": (lambda x: x[-1] * 2, [0]),
    "index_list": (lambda x: x[[0, -2]] * 2, [0, 1]),
    "narrow": (lambda x: x.narrow(0, 0, 2) * 2, [0, 1]),
    "topk": (lambda x: x.topk(2, 0)[0] * 2, [0, 1]),
    "tail": (lambda x: x[1:] * 2, [0]),
    "length_of_a_slice": (lambda x: x.sum(0) + x[:2].shape[0], [0, 1]),
    "maximum": (lambda x: x.amax(0), [0]),
    "contiguous": (write_to_transposed_copy(torch.Tensor.contiguous), [1]),
    "reshape": (write_to_transposed_copy(lambda y: y.reshape(-1)), [1]),
    "flatten": (write_to_transposed_copy(torch.flatten), [1]),
    "copy_whose_base_is_dead": (lambda x: (x * 1).t().contiguous().mul_(2), []),
    "is_contiguous": (lambda x: x + (1 if x.t().is_contiguous() else 2), []),
}


@pytest.mark.parametrize("name", ROWS)
def test_rows(name):
    function, rows = ROWS[name]
    refused = refused_sizes(function, randn(5, 3), {0: AUTO}, [(n, 3) for n in range(5)])
    assert [shape[0] for shape in refused] == rows


def test_the_error_names_the_line():
    module = as_module(checked)
    shapes = (({0: Dim("batch")},),)
    program = reloaded(offramp.lower(module, (randn(3, 2),), dynamic_shapes=shapes))
    with pytest.raises(offramp.InputError, match=r"size 1 on axis 0.*\(test_small_sizes.py:\d+\)"):
        program(randn(1, 2))
    model = import_model(module, (randn(3, 2),), None, shapes)
    assert [list(sizes.values()) for sizes in model.branches] == [[1]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + (1 if x.shape[0] == 1 and x.shape[1] == 1 else 2),
        lambda x: x + (1 if x.numel() > 1 else 2),
        lambda x: x.flip(1) if x.shape[0] == 1 else x + 0,
    ],
    ids=["nested", "numel", "equal_if_both_are_one"],
)
def test_two_axes(function):
    shapes = list(itertools.product((1, 2, 3), repeat=2))
    assert refused_sizes(function, randn(4, 5), {0: AUTO, 1: AUTO}, shapes) == []


def test_a_guard_with_a_minimum_is_checked_at_each_call():
    def function(x):
        return x + 1 if torch.sym_min(x.shape[0], x.shape[1]) > 3 else x

    shapes = [(4, 9), (3, 9), (9, 3), (6, 6)]
    assert refused_sizes(function, randn(4, 5), {0: AUTO, 1: AUTO}, shapes) == [(3, 9), (9, 3)]


def test_a_derived_size_of_one():
    def function(x):
        y = x[::4].t().sin()
        return y + (1 if y.shape[1] == 1 else 2)

    refused = refused_sizes(function, randn(12, 3), {0: AUTO}, [(n, 3) for n in range(1, 7)])
    # Where export's guard does not name the model's code, as in torch 2.16, they get variants.
    assert [shape[0] for shape in refused] in ([1, 2, 3, 4], [])


def test_a_mask_that_only_one_branch_applies():
    module = as_module(lambda x, mask: x * mask if x.shape[0] > 1 else x * 1)
    example, batch = (randn(3, 4), torch.ones(3, 4, dtype=torch.int64)), {0: Dim("batch")}
    program = offramp.lower(module, example, dynamic_shapes=((batch, batch),))
    call = randn(1, 4), torch.tensor([[1, 0, 1, 0]])
    assert_close(program(*call), module(*call))


def test_trying_a_branch_leaves_the_model_as_it_was():
    def forward(self, x):
        self.total = self.total + (x.sum(0) if x.shape[0] != 1 else x[0])
        self.steps += 1
        self.seen.append(1)
        return F.dropout(self.total * self.steps, 0.5, True)

    module = net(forward, total=randn(3), steps=torch.zeros(())).eval()
    module.seen = []
    before, x, seed = copy.deepcopy(module.state_dict()), randn(4, 3), torch.get_rng_state()
    offramp.partition(module, (x,), dynamic_shapes=({0: AUTO},))
    assert_close((module.state_dict(), torch.get_rng_state()), (before, seed), 0)
    assert module.seen == []
    assert_behaves(module, x, randn(1, 3), randn(2, 3), dynamic_shapes=({0: AUTO},))


def test_a_buffer_that_only_the_other_branch_writes():
    def forward(self, x):
        y = x + self.offset
        if x.shape[0] == 1:
            self.offset += 1
        return y

    module = net(forward, offset=torch.zeros(3)).eval()
    program = offramp.lower(module, (randn(4, 3),), dynamic_shapes=({0: AUTO},))
    assert not module.offset.any()
    for x in randn(1, 3), randn(2, 3), randn(1, 3), randn(4, 3):
        assert_close(program(x), module(x))


def test_a_dynamic_int():
    module = as_module(lambda x, n: x * n if n > 1 else x - 1)
    program = offramp.lower(module, (randn(2), 3), dynamic_shapes=((None, Dim.DYNAMIC),))
    x = randn(2)
    assert_close(program(x, 2), x * 2)
    with pytest.raises(offramp.InputError, match="is 1"):
        program(x, 1)


class Pool(enum.Enum):
    SUM = 1


def test_a_branch_beside_an_enum():
    def function(x, pool):
        return (x.sum(0) if x.shape[0] != 1 else x[0]) * (2 if pool is Pool.SUM else 3)

    calls = [(randn(n, 3), Pool.SUM) for n in (4, 1)]
    assert_behaves(function, *calls, dynamic_shapes=(({0: AUTO}, None),))


def test_pytorch_is_left_unpatched():
    before = dict(vars(torch.SymInt))
    with pytest.raises(offramp.OfframpError):
        offramp.partition(as_module(lambda x: x if x.sum() > 0 else -x), (randn(2),))
    assert dict(vars(torch.SymInt)) == before


def test_batch_statistics_of_one_row():
    assert refused_sizes(
        lambda x: F.batch_norm(x, None, None, training=True),
        randn(4, 3),
        {0: AUTO},
        [(1, 3), (2, 3)],
    ) == [(1, 3)]


TRANSFORMERS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    ),
    "bert": lambda: hf.BertModel(
        hf.BertConfig(
            vocab_size=50,
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=16,
        )
    ),
}


@pytest.mark.parametrize("masked", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", ["gpt2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("llama", "bert"))]
)
def test_transformers_take_one_token(name, masked):
    model = enliven(TRANSFORMERS[name]())
    module = net(
        lambda self, *inputs: self.model(inputs[0], attention_mask=inputs[1] if masked else None)[
            0
        ],
        model=model,
    )
    shapes = ((2, 9), (1, 1), (3, 1), (1, 5))
    calls = [(torch.randint(3, 50, shape), padded(*shape))[: 1 + masked] for shape in shapes]
    assert_behaves(module.eval(), *calls, dynamic_shapes=(({0: AUTO, 1: AUTO},) * (1 + masked),))
