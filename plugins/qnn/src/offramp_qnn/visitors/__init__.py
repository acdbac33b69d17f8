"""Node visitors by family. They record QNN's own op types and parameter names."""
