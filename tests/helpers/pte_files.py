"""Writes `.pte` files and runs them in ExecuTorch's runtime, for the core's and plugins' tests."""

import copy
import tempfile
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import offramp
from lowering_checks import as_module, assert_close


def load(path):
    """A function from flat inputs to flat outputs, with the state of one loaded program."""
    import executorch.kernels.quantized  # noqa: F401
    from executorch.runtime import Runtime

    program = Runtime.get().load_program(Path(path))
    method = program.load_method("forward")

    def call(*inputs, _keep=program):
        inputs = pytree.tree_map_only(torch.Tensor, dense, list(inputs))
        return pytree.tree_map_only(torch.Tensor, torch.clone, list(method.execute(inputs)))

    return call


def dense(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


def delegates(path):
    """The file's delegates, each with `.id` and `.compile_specs`, and then their payloads."""
    from executorch.exir._serialize._program import deserialize_pte_binary

    program = deserialize_pte_binary(Path(path).read_bytes()).program
    found = program.execution_plan[0].delegates
    return found, [program.backend_delegate_data[item.processed.index].data for item in found]


def assert_runs(
    function, *args, more=(), tolerance=1e-4, backends=("xnnpack",), oracle=None, **options
):
    """The file equals eager, or `oracle`, on `args` and then on each of `more`. Gives the plan."""
    module, args = as_module(function), pytree.tree_map_only(torch.Tensor, dense, args)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pte")
        plan = offramp.to_pte(module, args, path=path, backends=list(backends), **options)
        run = load(path)
        for inputs in (args, *more):
            with torch.no_grad():
                expected = pytree.tree_leaves((oracle or module)(*copy.deepcopy(inputs)))
            assert_close(run(*inputs)[-len(expected) :], expected, tolerance)
    return plan
