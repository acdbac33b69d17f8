"""The kernels. `offramp.sdk.kernels` is their public face."""
