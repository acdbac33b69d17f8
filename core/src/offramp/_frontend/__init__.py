"""From PyTorch to our graph: export, import, fold, decompose, interpret."""
