"""`offramp.check`: compares a program with its model, and finds where they part."""
