"""The parts that families make their layers of. Each names its tensors, and lays out its own nodes."""
