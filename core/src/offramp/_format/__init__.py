"""The `.offramp` file and the default payload. Imports no torch."""
