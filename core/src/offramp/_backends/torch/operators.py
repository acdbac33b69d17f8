"""Finds PyTorch's operators by name, and says which of them a program may call.

A file names its ops, so none that it can name may reach files, the network or raw memory.
"""

import re
from typing import Any

import torch

from offramp._errors import OfframpError
from offramp._torch_internals import OpOverload
from offramp._torch_internals.dispatcher import decomposition_of, has_kernel

# What PyTorch registers beside `aten` and `prims`: collectives, compiler internals and kernels
# for packed formats. Any other namespace holds custom ops, which the user chose to import.
_INTERNAL_NAMESPACE = re.compile(
    r"_?c10d\w*|_dtensor|symm_mem|fsdp|cplib|streams|triton|profiler|export|static_runtime"
    r"|prim|debugprims|rngprims|debug_mode_ops|_?inductor(_prims|_test)?|_test|_native|cuda"
    r"|_?quantized|quantization|sparse|mkl|mkldnn(_prepacked)?|onednn|prepacked"
)
_UNSAFE_OP = re.compile(
    r"from_file|set|_reshape_alias(_copy)?|_resize_output|_sobol_engine_draw|_spdiags|_foobar"
    r"|(_test|_cufft|_nnpack|_wrapped|_convert_indices|fbgemm|quantized|inductor|_low_memory)_\w+"
    r"|_fused_(adam|adamw|adagrad|sgd)|_make_per_\w+|\w*(sparse|nested|jagged|mkldnn)\w*"
)


def is_custom(op: Any) -> bool:
    return op.namespace not in ("aten", "prims")


def find_op(name: str) -> Any:
    """The registered operator of a name such as "aten.add.Tensor"."""
    try:
        namespace, packet, overload = name.split(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    except (AttributeError, RuntimeError, ValueError):
        op = None
    if not isinstance(op, OpOverload):
        raise OfframpError(
            f"PyTorch {torch.__version__} has no operator {name[:200]}. If it is a custom op, "
            "import the module that registers it before the call"
        )
    if not _is_allowed(op):
        raise OfframpError(f"a program may not call {op}: take it out of the model")
    return op


def _is_allowed(op: Any) -> bool:
    # TorchScript's builtins, such as `aten.save` and `aten.manual_seed`, have no kernel.
    if not has_kernel(op) or _INTERNAL_NAMESPACE.fullmatch(op.namespace):
        return False
    if is_custom(op):
        return True
    return not _UNSAFE_OP.fullmatch(op.overloadpacket.__name__) and kernel_of(op) is not None


def kernel_of(op: Any) -> Any:
    """What to call for `op`, if anything.

    Backward kernels trust the indices and shapes that they are given. Their decompositions are
    made of ops that check.
    """
    if is_custom(op) or "backward" not in op.name() or torch.Tag.pointwise in op.tags:
        return op
    return decomposition_of(op)
