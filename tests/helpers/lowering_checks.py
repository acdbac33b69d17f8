"""What the tests of the core and of every plugin share."""

import copy
import re
import tempfile
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import offramp
from cases import CASES, net
from offramp._compiler.compare import relative_error
from offramp._compiler.request import Request, forward_example
from offramp._compiler.targets import with_whole_graph
from offramp._plugin import discovery


def as_module(function):
    if isinstance(function, torch.nn.Module):
        return function.eval()
    return net(lambda _, *args: function(*args)).eval()


def configured(backend):
    return offramp.backend(backend) if isinstance(backend, str) else backend


def tolerance_of(backend):
    backend = configured(backend)
    declared = discovery.plugin(backend.name).backend.tolerance
    return declared(backend.options) if callable(declared) else declared


def owners(program):
    """The backend of each partition, in order."""
    return [partition.backend for partition in getattr(program, "plan", program).partitions]


def assert_close(actual, expected, tolerance=1e-4):
    """The same structure, types and NaN, and floats within `tolerance` of the largest."""
    (got, got_tree), (wanted, wanted_tree) = map(pytree.tree_flatten, (actual, expected))
    assert got_tree == wanted_tree
    for position, (a, b) in enumerate(zip(got, wanted, strict=True)):
        if not isinstance(b, torch.Tensor):
            assert a == b
            continue
        a = torch.as_tensor(a)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"result {position}"
        a, b = (x.float() if x.dtype == torch.bfloat16 else x for x in (a, b))
        error = relative_error(a.numpy(force=True), b.numpy(force=True))
        assert error <= tolerance, f"result {position} is off by {error:.1e}"


def whole_graph_plan(model, args, backend, dynamic_shapes=None, **options):
    """A plan in which the backend is offered even masks and lone shape ops."""
    request = Request(model=model, forward=forward_example(args, None, dynamic_shapes), **options)
    return offramp.Plan._of(*request.plan(with_whole_graph(backend)))


def lower_all(function, *args, backend, verify=False, threads=1, **options):
    """Lower with even lone shape ops kept on the backend, and compare with eager."""
    module = as_module(function)
    plan = whole_graph_plan(module, args, backend, **options)
    program = plan.lower(simulate=True, verify=verify, threads=threads)
    with torch.no_grad():
        expected = module(*copy.deepcopy(args))
    assert_close(program(*copy.deepcopy(args)), expected, tolerance_of(backend))
    return program


def assert_lowers(function, *args, backend="xnnpack", **options):
    """Every node runs on the backend, but for masks that its pieces need, and equals eager."""
    program = lower_all(function, *args, backend=backend, **options)
    assert not program.plan.refusals, program.plan
    assert configured(backend).name in owners(program), program.plan
    return program


def assert_refused(function, *args, reason, backend="xnnpack", **options):
    """The backend refuses a node for a reason that matches, and the result still equals eager."""
    program = lower_all(function, *args, backend=backend, **options)
    assert any(re.search(reason, r.reason) for r in program.plan.refusals), program.plan
    return program


def reloaded(program, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.offramp")
        program.save(path)
        return offramp.load(path, **options)


def run_case(name, backends, **options):
    """One of `cases.CASES` equals eager, before and after save and load. Returns the program."""
    case = CASES[name]()
    program = offramp.lower(
        case.module,
        case.args,
        case.kwargs,
        dynamic_shapes=case.dynamic_shapes,
        backends=backends,
        simulate=True,
        threads=1,
        **options,
    )
    tolerance = max(map(tolerance_of, backends), default=1e-4)
    for candidate in (reloaded(program, simulate=True, threads=1), program):
        eager, ours = CASES[name](), CASES[name]()
        for (args, kwargs), given in zip(eager.calls(), ours.calls(), strict=True):
            with torch.no_grad():
                expected = eager.module(*args, **kwargs)
            assert_close(candidate(*given[0], **given[1]), expected, tolerance)
            assert_close(given, (args, kwargs), tolerance)
    return program
