"""The visitors, by op family. `vocabulary.dtype_fault` refuses integer work for all of them."""
