"""Views that enter and leave the integers. Their visitors declare `quantized=True`."""

from offramp._ir.values import Value
from offramp._ir.views.base import View


class Quantize(View):
    """Rounds floats to the integers of `output.quantization`."""

    input: Value
    output: Value


class Dequantize(View):
    """The floats that `input.quantization` says the integers stand for."""

    input: Value
    output: Value
