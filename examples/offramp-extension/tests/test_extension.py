"""Which package claims each node, and that the results are PyTorch's."""

import pytest
import torch

import offramp


@torch.library.custom_op("mylib::swish", mutates_args=())
def swish(x: torch.Tensor, beta: float = 1.0) -> torch.Tensor:
    return x * torch.sigmoid(beta * x)


@swish.register_fake
def _(x, beta=1.0):
    return torch.empty_like(x)


class Function(torch.nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.function = forward

    def forward(self, x):
        return self.function(x)


X = torch.linspace(-3, 3, 32).reshape(4, 8)


def lower(function, x=X, **options):
    return offramp.lower(Function(function).eval(), (x,), backends=["xnnpack"], **options)


def claims(program):
    return [(node.op, node.package) for part in program.plan.partitions for node in part.nodes]


def test_the_plan_names_the_package_that_claimed_each_node(tmp_path):
    def function(x):
        return swish(x, 1.5) ** 5 + x**2

    program = lower(function)
    program.save(tmp_path / "model.offramp")
    for each in (program, offramp.load(tmp_path / "model.offramp")):
        assert [partition.backend for partition in each.plan.partitions] == ["xnnpack"]
        assert claims(each) == [
            ("mylib.swish.default", "offramp-extension"),
            ("aten.pow.Tensor_Scalar", "offramp-extension"),
            ("aten.pow.Tensor_Scalar", "offramp-xnnpack"),
            ("aten.add.Tensor", "offramp-xnnpack"),
        ]
        assert "claimed by offramp-extension: mylib.swish, pow" in str(each.plan)
        torch.testing.assert_close(each(X), function(X))


def test_swish_with_its_default_and_a_dynamic_size():
    program = lower(swish, dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert claims(program) == [("mylib.swish.default", "offramp-extension")]
    torch.testing.assert_close(program(X[:3]), swish(X[:3]))


def test_swish_in_float64_stays_in_pytorch():
    program = lower(swish, X.double())
    assert [partition.backend for partition in program.plan.partitions] == ["torch"]
    torch.testing.assert_close(program(X.double()), swish(X.double()))


@pytest.mark.parametrize("exponent", [5, 7, 8, 15, 16.0])
def test_whole_powers_are_products(exponent):
    x = torch.cat([X.flatten(), torch.tensor([0, 1e30, -torch.inf, torch.nan])])
    program = lower(lambda x: x**exponent, x)
    assert claims(program) == [("aten.pow.Tensor_Scalar", "offramp-extension")]
    assert "pow" not in [operator.type for operator in program.profile(x).operators]
    torch.testing.assert_close(program(x), x**exponent, rtol=2e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("exponent", [4, 5.5, 17, -5])
def test_other_powers_are_left_to_the_backend(exponent):
    program = lower(lambda x: x**exponent)
    assert claims(program) == [("aten.pow.Tensor_Scalar", "offramp-xnnpack")]
    torch.testing.assert_close(program(X), X**exponent, equal_nan=True)


def test_a_pattern_takes_both_nodes_unless_the_root_is_needed():
    x = torch.cat([X.flatten(), torch.tensor([0, 1e30, torch.inf, torch.nan])])
    program = lower(lambda x: x.sqrt().reciprocal(), x)
    assert claims(program) == [
        ("aten.sqrt.default", "offramp-extension"),
        ("aten.reciprocal.default", "offramp-extension"),
    ]
    torch.testing.assert_close(program(x), x.sqrt().reciprocal(), equal_nan=True)

    program = lower(lambda x: ((root := x.sqrt()).reciprocal(), root))
    assert {package for _, package in claims(program)} == {"offramp-xnnpack"}
