"""The implementations of `offramp.sdk.kernels`."""
