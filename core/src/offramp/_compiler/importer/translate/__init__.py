"""Translates a functional fx graph into Offramp's graph. Start at `fx_graph`."""
