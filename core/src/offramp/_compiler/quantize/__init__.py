"""`quantize=`: calibration, quantized weights, and the search that meets an error budget."""
