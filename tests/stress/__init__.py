"""Seeded tests of the library under load, abuse and want."""
