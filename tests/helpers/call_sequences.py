"""Holds a program to its module over a series of calls."""

import copy

import torch

import offramp
from lowering_checks import as_module, assert_close, reloaded


def assert_behaves(function, *calls, tolerance=1e-4, exported=None, **options):
    """Lower on the first call's arguments, then make each call, before and after save and load.

    Results, the caller's tensors and the use of random numbers must all be as in eager mode.
    `exported` turns the module into the exported program to lower.
    """
    module = as_module(function) if not isinstance(function, torch.nn.Module) else function
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    options = {"backends": ["xnnpack"], "threads": 1, **options}
    given = (exported(module),) if exported else (module, calls[0])
    program = offramp.lower(*given, **options)
    for candidate in (reloaded(program, threads=1), program):
        eager = copy.deepcopy(module)
        for call in calls:
            theirs, ours = copy.deepcopy(call), copy.deepcopy(call)
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                expected = eager(*theirs)
            assert_close(candidate(*ours), expected, tolerance)
            assert_close(ours, theirs, tolerance)
    return program
