"""Tests of `nibble serve`, through the official client and plain HTTP."""
