"""Metrics for OpenTelemetry."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter

from cachelayer.admin.metrics import METRICS, Metric, MetricsReader, Series, readers_for
from cachelayer.cache import Cache


def observe(*caches: Cache, meter_provider: MeterProvider | None = None) -> None:
    """Export this process's metrics to OpenTelemetry. Call it once, with all the process's caches.

    Args:
        *caches: The caches. Each one's namespace is its `cache` attribute.
        meter_provider: By default, the global provider.

    Raises:
        ConfigError: Two of the caches have the same namespace.
    """
    meter = get_meter("cachelayer", meter_provider=meter_provider)
    readers = readers_for(caches, all_processes=False)
    latest: dict[MetricsReader, dict[Series, float]] = {}
    unread: set[Metric] = set()

    def observations(metric: Metric, _: CallbackOptions) -> Iterable[Observation]:
        if metric not in unread:  # A collection has begun. One reading serves all its instruments.
            latest.update({reader: reader.read() for reader in readers})
            unread.update(METRICS)
        unread.discard(metric)
        return [
            Observation(value, {"cache": reader.namespace, **dict(zip(metric.labels, labels, strict=True))})
            for reader, values in latest.items()
            for (each, labels), value in values.items()
            if each is metric
        ]

    for metric in METRICS:
        create: Any = meter.create_observable_counter if metric.only_rises else meter.create_observable_gauge
        create(f"cachelayer.{metric.name}", [partial(observations, metric)], description=metric.about)
