"""The dtype and shape rules of ENN's operators, and the check of a payload against them."""
