"""Metrics for prometheus-client."""

from collections.abc import Iterable

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cachelayer.admin.metrics import METRICS, readers_for
from cachelayer.cache import Cache


class CacheCollector(Collector):
    """Exports metrics to Prometheus: `REGISTRY.register(CacheCollector(cache))`.

    Args:
        *caches: The caches. Each one's namespace is its `cache` label.
        all_processes: Have each scrape ask every process of the namespace, and add up their metrics.
            By default, the metrics are those of this process.

    Raises:
        ConfigError: Two of the caches have the same namespace.
    """

    def __init__(self, *caches: Cache, all_processes: bool = False) -> None:
        self._readers = readers_for(caches, all_processes)

    def describe(self) -> Iterable[Metric]:
        """Name the metrics, so that registering the collector asks no server."""
        return _families().values()

    def collect(self) -> Iterable[Metric]:
        """Read the current values. The registry calls this at each scrape."""
        families = _families()
        for reader in self._readers:
            for (metric, labels), value in reader.read().items():
                families[metric.name].add_metric([reader.namespace, *labels], value)
        return families.values()


def _families() -> dict[str, CounterMetricFamily | GaugeMetricFamily]:
    """The label isn't `namespace`, which Kubernetes has taken."""
    return {
        name: (CounterMetricFamily if only_rises else GaugeMetricFamily)(
            f"cachelayer_{name}", about, labels=["cache", *labels]
        )
        for name, about, labels, only_rises in METRICS
    }
