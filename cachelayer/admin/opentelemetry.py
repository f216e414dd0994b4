"""Metrics for OpenTelemetry."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter

from cachelayer.admin.metrics import METRICS, Metric, Readings, Series, readings_of
from cachelayer.cache import Cache


def observe(*caches: Cache, meter_provider: MeterProvider | None = None) -> None:
    """Export this process's figures. Call it once, with all its caches."""
    meter = get_meter("cachelayer", meter_provider=meter_provider)
    all_readings = readings_of(caches, all_processes=False)
    latest: dict[Readings, dict[Series, float]] = {}
    unread: set[Metric] = set()

    def observations(metric: Metric, _: CallbackOptions) -> Iterable[Observation]:
        if metric not in unread:  # A collection has begun. One reading serves all its instruments.
            latest.update({readings: readings.read() for readings in all_readings})
            unread.update(METRICS)
        unread.discard(metric)
        return [
            Observation(value, {"cache": readings.namespace, **dict(zip(metric.labels, labels, strict=True))})
            for readings, values in latest.items()
            for (each, labels), value in values.items()
            if each is metric
        ]

    for metric in METRICS:
        create: Any = meter.create_observable_counter if metric.only_rises else meter.create_observable_gauge
        create(f"cachelayer.{metric.name}", [partial(observations, metric)], description=metric.about)
