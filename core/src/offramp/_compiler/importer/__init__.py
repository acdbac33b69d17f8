"""Exports a model, and translates the export into Offramp's graph. Start at `entry`."""
