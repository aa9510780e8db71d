"""The engine behind `nibble.load`: its sampler, its caches and its public interface."""
