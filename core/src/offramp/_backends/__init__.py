"""The two built-in backends. Each is an ordinary plugin."""
