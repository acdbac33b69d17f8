"""From a PyTorch model to a lowered program. `pipeline` calls the stages, which have a folder each:

importer -> passes -> quantize -> partition (with decompose) -> link -> verify
"""
