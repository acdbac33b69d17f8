"""Records the vendor operations that a visitor emits. They are what gets serialized."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from offramp._errors import Refused
from offramp._ir.dims import Dim
from offramp._ir.executable import Symbol
from offramp._ir.graph import map_leaves
from offramp._ir.subgraph import Op
from offramp._ir.values import Array, Quantization, Value, permuted, reshaped, storage_dtype
from offramp._ir.views.base import View
from offramp._ir.views.movement import Permute, Reshape


class Builder:
    """Records the vendor operations for one node. Offramp makes one for each visit.

    Attributes:
        options: The backend's options.
        for_pte: Whether the operations will run in ExecuTorch's runtime, and not in the plugin's
            own adapter.
        symbols: The range and example of each dynamic size, by name.
    """

    def __init__(
        self,
        options: Any,
        origin: str,
        visit: Callable[[View], Sequence[Op]],
        for_pte: bool,
        symbols: Mapping[str, Symbol],
    ) -> None:
        self.symbols = symbols
        self.options = options
        self.for_pte = for_pte
        self._origin = origin
        self._visit = visit
        self._ops: list[Op] = []

    def require(self, condition: object, reason: str) -> None:
        """Refuse the node unless `condition` holds. Name the argument and the limit in `reason`."""
        if not condition:
            self.refuse(reason)

    def refuse(self, reason: str) -> NoReturn:
        """Refuse the node. It is then decomposed, or offered to the next backend."""
        raise Refused(reason)

    def add(
        self, type: str, inputs: Sequence[Value], outputs: Sequence[Value], /, **attributes: Any
    ) -> None:
        """Record one operation. `Op` says what an attribute may be; lists become tuples."""
        plain = {name: map_leaves(_plain, item) for name, item in attributes.items()}
        self._ops.append(Op(type, tuple(inputs), tuple(outputs), plain, self._origin))

    def emit(
        self, type: str, inputs: Sequence[Value], shape: Sequence[Dim], /, **attributes: Any
    ) -> Value:
        """Record an operation with one new result, of `shape` and the first input's dtype.

        The result is not quantized. For any other, use `value` or `Value.like`, and then `add`.
        """
        result = self.value(shape, inputs[0].dtype)
        self.add(type, inputs, [result], **attributes)
        return result

    def value(
        self,
        shape: Sequence[Dim],
        dtype: str = "float32",
        *,
        quantization: Quantization | None = None,
    ) -> Value:
        """A new intermediate, for a later operation to write."""
        return Value(dtype, tuple(shape), quantization=quantization)

    def constant(self, data: ArrayLike, dtype: str = "float32") -> Value:
        """A constant made now, such as a scalar. For transformed weights use `derive`."""
        with np.errstate(over="ignore"):
            return Value.of(np.asarray(data, dtype))

    def derive(
        self,
        function: Callable[..., Array],
        sources: Sequence[Value],
        shape: Sequence[Dim],
        dtype: str = "float32",
        *,
        quantization: Quantization | None = None,
    ) -> Value:
        """The constant `function(*arrays of sources)`, computed only when it is serialized.

        Refuses the node unless every source is a constant.
        """
        self.require(
            all(source.is_constant for source in sources),
            "an operand that must be a constant is computed at run time",
        )
        sizes = tuple(map(int, shape))

        def compute() -> Array:
            result = function(*(source.data for source in sources))
            return np.asarray(result, storage_dtype(dtype)).reshape(sizes)

        return Value(dtype, sizes, compute, quantization=quantization)

    def constant_indices(self, indices: Value, size: Dim, *, wraps: bool = False) -> Value:
        """Constant indices into an axis of `size`, as int32 and none of them negative.

        With `wraps`, negative ones count from the end. Refuses the node if one is out of range,
        if they are computed at run time, or if `size` is dynamic.
        """
        data, count = indices.data.astype(np.int64), int(size)
        self.require(count <= 2**31, f"an axis of size {count}: indices must fit 32 bits")
        lowest = -count if wraps else 0
        self.require(np.all((lowest <= data) & (data < count)), "an index is out of range")
        return self.constant(data % count, "int32")

    def integer_bias(self, bias: Value | None, input: Value, weight: Value) -> Value:
        """A float bias, or zeros, as int32 at the scale of `input * weight`, for each channel.

        `input` is quantized per tensor. `weight` is per tensor, or per channel on its first axis.
        """
        if input.quantization is None or weight.quantization is None:
            self.refuse("an integer bias needs a quantized input and weight")
        scale = input.quantization.scale.reshape(1) * weight.quantization.scale.reshape(-1)
        qparams = Quantization(scale=scale, zero_point=np.zeros(1, np.int32), bits=32)
        real = np.zeros(int(weight.shape[0])) if bias is None else bias.data
        integers = np.rint(real / scale.astype(np.float64))
        # The accumulator must still have room for the products.
        self.require(np.all(np.abs(integers) < 2**30), "the bias does not fit 32 bits at its scale")
        return Value("int32", integers.shape, integers.astype(np.int32), quantization=qparams)

    def visit(self, view: View) -> None:
        """Run this backend's visitors on `view` and record their operations, or refuse with them.

        They include extensions and the calling visitor, so avoid a view on which that would recurse
        forever. An image in `view` is (N, C, *spatial), even if the caller is `channels_last`.
        """
        self._ops += self._visit(view)

    def permute(self, value: Value, axes: Sequence[int]) -> Value:
        """`value` permuted: lazily if it is a constant, else by the `Permute` visitor."""
        order = tuple(axes)
        if order == tuple(range(value.rank)):
            return value
        result = permuted(value, order)
        if not value.is_constant:
            self.visit(Permute(input=value, axes=order, output=result))
        return result

    def reshape(self, value: Value, shape: Sequence[Dim]) -> Value:
        """`value` reshaped: lazily if it is a constant, else by the `Reshape` visitor."""
        if tuple(shape) == value.shape:
            return value
        result = reshaped(value, tuple(shape))
        if not value.is_constant:
            self.visit(Reshape(input=value, output=result))
        return result


def _plain(attribute: Any) -> Any:
    return attribute.item() if isinstance(attribute, np.generic) else attribute
