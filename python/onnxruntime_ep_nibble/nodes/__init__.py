"""Single nodes with random weights, and their right answers, by which `bench` and `inspect` check what they run."""
