"""`offramp.tune`: builds each backend's settings, measures them here, and keeps the fastest."""
