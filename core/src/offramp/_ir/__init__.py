"""The graph and the types that every other layer shares. Imports no torch."""
