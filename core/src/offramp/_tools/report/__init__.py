"""What users read about a lowered model."""
