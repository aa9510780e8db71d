"""Generates text from an exported folder. docs/engine.md says how its parts fit together."""
