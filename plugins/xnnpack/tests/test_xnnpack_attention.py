"""Large attention runs in blocks, whatever is broadcast."""

import pytest
import torch.nn.functional as F
from torch import randn

from lowering_checks import assert_lowers


def softmaxes(program, *args):
    return sum(operator.type == "softmax" for operator in program.profile(*args).operators)


def spelled_out(q, k, v, mask):
    return (q @ k + mask).softmax(-1) @ v


def scaled(q, k, v, scale, mask):
    return (q @ k / 2 * scale - mask).softmax(-1) @ v


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.scaled_dot_product_attention, [(1, 2, 1031, 4), (1, 2, 701, 4), (1, 2, 701, 3)]),
        (F.scaled_dot_product_attention, [(7, 13, 120, 4)] * 3 + [(7, 1, 1, 120)]),
        (spelled_out, [(1201, 4), (4, 1000), (1000, 5), (1000,)]),
        (spelled_out, [(600, 4), (3, 1, 4, 500), (2, 500, 5), (2, 600, 1)]),
        (spelled_out, [(3, 2, 600, 4), (2, 4, 500), (3, 1, 500, 5), (600, 500)]),
        (scaled, [(3, 700, 4), (3, 4, 600), (3, 600, 5), (3, 1, 1), (700, 600)]),
    ],
    ids=["queries", "heads", "matrices", "widened by the mask", "broadcast", "scaled"],
)
def test_blocks_equal_the_whole(function, shapes, request):
    args = [randn(shape) for shape in shapes]
    program = assert_lowers(function, *args)
    assert (softmaxes(program, *args) == 1) == ("widened" in request.node.name)


def test_scores_that_are_also_returned_stay_whole():
    def function(q, k, v):
        weights = (q @ k).softmax(-1)
        return weights @ v, weights

    args = randn(1100, 4), randn(4, 1000), randn(1000, 4)
    assert softmaxes(assert_lowers(function, *args), *args) == 1


def test_a_causal_mask_follows_its_block():
    def function(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    x = randn(1, 1, 1100, 4)
    assert softmaxes(assert_lowers(function, x), x) > 1
