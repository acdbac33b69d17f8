"""The visitors, by op family.

None checks dtypes: validation refuses what they record if ENN lacks its dtypes. Those registered
twice also take quantized values, whose operations `quantization.legalize` completes.
"""
