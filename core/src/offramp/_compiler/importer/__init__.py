"""Turns a PyTorch model into Offramp's graph. `entry` runs these steps.

1. Export: `export` calls `torch.export`, and `state/` keeps the state that it would drop.
   `retrace` removes mutation, where `mutation` finds that necessary.
2. Translation: `model` builds the signature, and `translate/` turns fx nodes into ours.
3. Checks: `assumptions/` finds the sizes and strides for which the export does not hold, and
   guards against them.

Later stages share `calls`, `folding`, `symbols`, `weights` and `readers/` (the op views).
"""
