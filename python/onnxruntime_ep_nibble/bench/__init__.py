"""The benchmark behind `nibble bench`."""
