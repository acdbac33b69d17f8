"""What export assumed about sizes and strides, as guards that each call must pass."""
