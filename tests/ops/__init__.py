"""The operator tests and their float64 reference."""
