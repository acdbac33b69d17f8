import pytest

import offramp
from offramp_xnnpack import binding, selftest


def test_a_build_with_other_numbers_for_quantized_datatypes_is_rejected(monkeypatch):
    selftest.tested_library()
    signed, unsigned = binding.DATATYPE["qs8"], binding.DATATYPE["qu8"]
    monkeypatch.setitem(binding.DATATYPE, "qs8", unsigned)
    monkeypatch.setitem(binding.DATATYPE, "qu8", signed)
    with pytest.raises(offramp.OfframpError, match=r"not a compatible build.*rounding to int8"):
        selftest.tested_library.__wrapped__()
