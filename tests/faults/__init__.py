"""A test for each kind of fault that other implementations of these operators have shipped."""
