"""In-place ops, aliases and state behave as in eager mode."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import offramp
from call_sequences import assert_behaves
from cases import net
from lowering_checks import assert_close, owners


def through_views(x):
    y = x * 2
    row = y[1]
    y.t()[0].add_(1)
    y[:, 1:3] *= 3
    y.diagonal().zero_()
    y.chunk(2, 1)[1].neg_()
    return y, row


def after_common_subexpressions(x):
    a, b, c = x.sin(), x.sin(), x.clone()
    return a.add_(1), b, c.mul_(2), x


def in_a_fresh_constant(x):
    zeros, same = torch.zeros(3, 4), torch.zeros(3, 4)
    zeros += x
    return zeros, same + torch.tensor([1.0, 2, 3, 4]).mul_(x[0])


def on_the_input_through(alias):
    def function(x):
        alias(x).add_(1)
        return x.new_ones(1)

    return function


def after_hidden_views(x):
    y = x.sin()
    views = F.dropout(y, training=False), torch.einsum("ij->ji", y), torch.atleast_2d(y)
    y.add_(1)
    return *views, y.sum_to_size(3, 4).mul_(2), F.dropout(y, training=True)


def twins(x):
    counts = (x > 0).to(torch.int32)
    return (x * x).pow_(1.5), counts.cumsum_(0), (x + 1).float_power(2).pow_(x.double())


def keeps_its_dtype(x):
    return (x * 2).gt_(0), x.half().add_(x), (x > 0).logical_or_(x)


def by_masks_and_indices(x):
    y = x.clone()
    y[x > 0] = 7
    y[torch.tensor([2, 0])] += x[:2]
    y[:, x[0] < 0] = torch.tensor(-1.0)
    return y


def out_argument(x):
    y = torch.empty(3, 4)
    torch.add(x, 1, out=y)
    return y.unsqueeze_(0).transpose_(0, 1)


def without_grad(x):
    y = x.sin()
    with torch.no_grad():
        y.add_(1)
        x.mul_(2)
    return y.requires_grad_(False)


FUNCTIONS = {
    **{
        function.__name__: function
        for function in (
            *(through_views, after_common_subexpressions, in_a_fresh_constant, twins),
            *(keeps_its_dtype, by_masks_and_indices, out_argument, without_grad),
            after_hidden_views,
        )
    },
    "contiguous": on_the_input_through(torch.Tensor.contiguous),
    "same_dtype": on_the_input_through(lambda x: x.float().detach()),
    "dropout": on_the_input_through(lambda x: F.dropout(x, training=False)),
    "dropout_in_place": on_the_input_through(lambda x: F.dropout1d(x, 0.5, False, True)),
    "einsum": on_the_input_through(lambda x: torch.einsum("ij->ji", x)),
    "foreach": lambda x: (torch._foreach_add_([x, x.sin()], 1), x * 2)[1],
    "unbind": on_the_input_through(lambda x: x.unbind()[1]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_in_place(name):
    assert_behaves(FUNCTIONS[name], randn(3, 4), randn(3, 4), tolerance=1e-3)


def test_the_out_of_place_twin_runs_in_pytorch():
    program = assert_behaves(twins, randn(3, 4), exclude_modules=[""])
    assert owners(program) == ["torch"]


def test_buffers_are_state():
    def forward(self, x):
        before = self.window.clone()
        self.window[:-1] = before[1:]
        self.window[-1] = x
        self.total = self.total + x
        self.calls += 1
        with torch.no_grad():
            self.weight.mul_(0.5)
        return before, self.window, self.total / self.calls * self.weight

    module = net(
        forward,
        window=randn(3, 2),
        total=randn(2),
        calls=torch.tensor(0),
        weight=nn.Parameter(randn(2)),
    ).eval()
    program = assert_behaves(module, randn(2), randn(2), randn(2))
    program.reset()
    x = randn(2)
    assert_close(program(x), module(x))


def test_a_tensor_behind_a_plain_attribute_is_state_too():
    module = net(lambda self, x: self.cache.total.add_(x) * 2, total=torch.zeros(2))
    module.cache = SimpleNamespace(total=module.total)
    assert_behaves(module.eval(), randn(2), randn(2))


def test_a_module_with_state_that_is_used_twice():
    counter = net(lambda self, x: x * self.count.add_(1), count=torch.ones(1))
    assert_behaves(nn.Sequential(counter, counter).eval(), randn(2), randn(2))


@pytest.mark.parametrize("register", [nn.Module.register_buffer, setattr])
def test_state_that_shares_memory_is_an_error(register):
    module = net(lambda self, x: self.whole.add_(x).sum() + self.part, whole=torch.zeros(4))
    register(module, "part", module.whole[:2])
    with pytest.raises(offramp.OfframpError, match="shares memory"):
        offramp.lower(module.eval(), (randn(4),))


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True)], ids=type
)
def test_norms_in_training_mode_warn_and_keep_their_statistics(norm):
    module = net(lambda self, x: (self.norm(x), self.norm.running_mean + 0), norm=norm).train()
    with pytest.warns(UserWarning, match="training mode") as warned:
        assert_behaves(module, randn(2, 3, 5), randn(2, 3, 5))
    assert warned[0].filename.endswith("call_sequences.py")


def test_lowering_changes_nothing_of_the_users():
    def forward(self, x):
        self.total += x.mul_(2) + torch.rand(4)
        return self.norm(self.conv(self.total.view(1, 1, 4)))

    module = net(forward, total=randn(4), conv=nn.Conv1d(1, 2, 1), norm=nn.BatchNorm1d(2)).eval()
    x = randn(4)

    def snapshot():
        tensors = (x, torch.get_rng_state(), *module.state_dict().values())
        return [tensor.clone() for tensor in tensors]

    before = snapshot()
    offramp.lower(module, (x,), backends=["xnnpack"], verify=True)
    assert_close(snapshot(), before, 0)


def test_a_program_does_not_follow_later_changes_to_the_model():
    module = net(lambda self, x: (self.linear(x).sort()[0], self.kept), kept=randn(2))
    module.linear = nn.Linear(2, 2)
    x = randn(2)
    program = offramp.lower(module.eval(), (x,), backends=[])
    before = program(x)
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert_close(program(x), before, 0)


@torch.library.custom_op("mutation_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    total += x
    return total * 2


accumulate.register_fake(lambda total, x: torch.empty_like(total))


def test_a_custom_op_that_mutates():
    def forward(self, x):
        y = x.sin()
        return accumulate(self.total[1], y), accumulate(y[1:], x[1:]), accumulate(x, y), y

    assert_behaves(net(forward, total=randn(2, 3)).eval(), randn(3), randn(3), verify=True)


def test_effects_keep_their_place_when_mutation_is_removed(capfd):
    def function(x):
        torch.ops.aten._print("first")
        x.add_(1)
        torch.ops.aten._print("second")
        return torch.linalg.inv(x)

    program = assert_behaves(function, randn(2, 2))
    capfd.readouterr()
    program(randn(2, 2))
    assert capfd.readouterr().out.split() == ["first", "second"]


def test_an_input_that_is_reshaped_in_place_is_an_error():
    with pytest.raises(offramp.OfframpError, match=r"in.place"):
        offramp.lower(net(lambda _, x: x.add_(1).t_()).eval(), (randn(2, 3),))
