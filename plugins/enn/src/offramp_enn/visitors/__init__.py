"""The visitors, by op family.

None checks dtypes: `dtypes.fault` refuses what they record if ENN lacks its dtypes. Those marked
twice also take quantized values, to which the serializer adds what integers need.
"""
