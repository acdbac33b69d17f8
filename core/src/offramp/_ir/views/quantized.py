"""Views of quantize and dequantize nodes. Their visitors declare `quantized=True`."""

from offramp._ir.values import Value
from offramp._ir.views.base import View


class Quantize(View):
    """Quantizes floats with the scale and zero point of `output.quantization`."""

    input: Value
    output: Value


class Dequantize(View):
    """Dequantizes integers with the scale and zero point of `input.quantization`."""

    input: Value
    output: Value
