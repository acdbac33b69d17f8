"""What users inspect programs with: the command line, reports, `check` and the scaffold."""
