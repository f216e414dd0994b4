"""Metrics for prometheus-client."""

from collections.abc import Iterable

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cachelayer.admin.metrics import METRICS, readings_of
from cachelayer.cache import Cache


class CacheCollector(Collector):
    """For `REGISTRY.register(...)`. With `all_processes`, each scrape asks every process of the namespace."""

    def __init__(self, *caches: Cache, all_processes: bool = False) -> None:
        self._readings = readings_of(caches, all_processes)

    def describe(self) -> Iterable[Metric]:
        return _families().values()

    def collect(self) -> Iterable[Metric]:
        families = _families()
        for readings in self._readings:
            for (metric, labels), value in readings.read().items():
                families[metric.name].add_metric([readings.namespace, *labels], value)
        return families.values()


def _families() -> dict[str, CounterMetricFamily | GaugeMetricFamily]:
    """The label isn't `namespace`, which Kubernetes has taken."""
    return {
        name: (CounterMetricFamily if only_rises else GaugeMetricFamily)(
            f"cachelayer_{name}", about, labels=["cache", *labels]
        )
        for name, about, labels, only_rises in METRICS
    }
