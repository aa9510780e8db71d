"""Reads llama.cpp's GGUF files as checkpoints."""
