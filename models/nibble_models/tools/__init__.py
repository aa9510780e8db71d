"""Tool calls and JSON schemas. docs/tools.md says what they do for a user."""
