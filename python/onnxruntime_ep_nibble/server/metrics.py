"""What /metrics reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from .process import EngineProcess

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


def count_responses(registry: CollectorRegistry) -> Counter:
    return Counter("nibble_responses", "By HTTP status; 499 if the client left", ["status"], registry=registry)


class Metrics:
    def __init__(self, engine: EngineProcess) -> None:
        self._engine = engine
        self.registry = registry = CollectorRegistry()

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"nibble_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.first_token = histogram("time_to_first_token", "From a request's arrival to a choice's first token")
        self.between_tokens = histogram("time_between_tokens", "From one token of a choice to the next")
        self.duration = histogram("request_duration", "From a request's arrival to a choice's last token")
        self.responses = count_responses(registry)
        registry.register(self)
        ProcessCollector(registry=registry)
        ProcessCollector("nibble_engine", lambda: engine.pid, registry=registry)

    def text(self) -> bytes:
        return generate_latest(self.registry)

    def collect(self) -> Iterator[Metric]:
        counts = self._engine.counts
        for name, meaning, value in (
            ("requests_running", "Sequences in the batch", counts.running),
            ("requests_waiting", "Sequences in the queue", counts.waiting),
            ("cache_blocks_used", "Blocks that requests hold", counts.blocks_used),
            ("cache_blocks", "The most blocks that there can be", counts.blocks),
            ("cache_usage_ratio", "The share of blocks that requests hold", counts.blocks_used / max(counts.blocks, 1)),
        ):
            yield GaugeMetricFamily(f"nibble_{name}", meaning, value)
        for name, meaning, value in (
            ("prompt_tokens", "Tokens of prompts", counts.prompt_tokens),
            ("prefix_cache_hit_tokens", "Tokens of prompts that came from the prefix cache", counts.cached_tokens),
            ("generated_tokens", "Tokens that were drawn", counts.generated_tokens),
            ("preemptions", "Times that a sequence gave up its blocks", counts.preemptions),
        ):
            yield CounterMetricFamily(f"nibble_{name}", meaning, value)
