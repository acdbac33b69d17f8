"""The host's NumPy kernels against PyTorch's, on many sizes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from offramp._backends.host import images, top_k
from offramp._backends.host.kernels import Result


@pytest.mark.parametrize("size", [1, 3, 8, 17, 64, 130, 700])
def test_ties_and_nan_come_in_the_order_of_pytorch(size):
    x = (torch.randn(6, size) * torch.tensor([0, 0.5, 1, 3, 30, 1e4])[:, None]).round()
    x[x == 1] = torch.nan
    for down in (True, False):
        for stable in (True, False):
            wanted = x.T.sort(dim=0, descending=down, stable=stable).indices
            assert np.array_equal(top_k.sort_order(x.T.numpy(), 0, down, stable), wanted)
        for k in {0, 1, min(2, size), size // 64, size // 3, size}:
            for ordered in (True, False):
                wanted = x.topk(k, 1, down, ordered).indices
                assert np.array_equal(top_k.top_indices(x.numpy(), k, 1, down, ordered), wanted)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "cubic", "linear_aa"])
def test_resizing_reads_the_pixels_that_pytorch_reads(mode):
    random = np.random.default_rng(0)
    for trial in range(300):
        axes = 2 if mode in ("cubic", "linear_aa") else 1 + trial % 3
        limit = (300, 120, 12)[axes - 1] if trial % 4 else 5
        x = torch.randn(1, 2, *random.integers(2, limit, axes))
        size = tuple(random.integers(1, limit, axes).tolist())
        scale = float(random.choice([0, 0, 0.7, 1.1, 1.3, 2.1]))
        corners = mode in ("linear", "cubic") and trial % 5 == 0
        prefix = "" if "nearest" in mode else ("", "bi", "tri")[axes - 1]
        options = {"scale_factor": scale} if scale else {"size": size}
        options |= {"antialias": "_aa" in mode, "align_corners": corners or None}
        wanted = F.interpolate(x, mode=prefix + mode.removesuffix("_aa"), **options)
        if "_aa" in mode and wanted.shape[-1] == 1:
            continue  # PyTorch's kernel then repeats the first row.
        out = Result((1, 2, *((-1,) * axes if scale else size)), np.dtype("float32"))
        how = {"mode": mode, "corners": corners, "scales": (scale,) * axes}
        got = images.KERNELS["resize"](out, x.numpy(), **how)
        np.testing.assert_allclose(got, wanted, atol=1e-4, err_msg=f"{x.shape} {options}")
