"""The visitors, by op family.

None checks dtypes: validation refuses what they record if ENN lacks its dtypes. Those registered
twice also take quantized values, to which `quantization.with_clips` adds what they need.
"""
