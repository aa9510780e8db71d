"""Scores a model on texts, alone or against another export."""
