"""The operators that keep a whole decoder on an NVIDIA GPU, alone and together."""
