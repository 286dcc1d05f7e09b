"""A run's Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chirpwatch.stream.core.gps_time import to_seconds
from chirpwatch.stream.core.segment_tracker import ANALYZED, WARMING_UP, StateSegment
from chirpwatch.stream.online.heartbeat import Heartbeat
from chirpwatch.stream.sources.gap_causes import FaultCounter

_BUCKET_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 30, 300)


class Metrics(Collector):
    """The metrics in `registry`. `window_counts` are the numbers screened and passed."""

    def __init__(self, build_heartbeat: Callable[[], Heartbeat]) -> None:
        self._build_heartbeat = build_heartbeat
        self.faults, self.window_counts = FaultCounter(), (0, 0)
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="chirpwatch", registry=self.registry)
        histogram = partial(Histogram, namespace="chirpwatch", registry=self.registry)
        self.record_counter = counter("records", "Records published.", ["kind"])
        self._gap_counter = counter("gaps", "Segments of unusable data.", ["detector", "cause"])
        self._data_counter = counter(
            "data_seconds", "Seconds of data, by state.", ["detector", "state"]
        )
        self._stage_histogram = histogram(
            "stage_seconds", "Latency by stage.", ["stage"], buckets=_BUCKET_SECONDS
        )

    def observe_stages(self, stages: Mapping[str, float]) -> None:
        """Add the latency in seconds of each of `stages` to the histogram."""
        for stage, seconds in stages.items():
            self._stage_histogram.labels(stage).observe(seconds)

    def count_segment(self, segment: StateSegment, is_new: bool) -> None:
        """Count the duration of `segment`, and one more gap if it starts one."""
        seconds = to_seconds(segment.end - segment.start)
        self._data_counter.labels(segment.detector, segment.state).inc(seconds)
        if is_new and segment.state not in (ANALYZED, WARMING_UP):
            self._gap_counter.labels(segment.detector, segment.state).inc()

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that are computed at each scrape."""
        status, (screened, passed) = self._build_heartbeat(), self.window_counts
        for name, description, value in [
            ("healthy", "1 if /health finds no problem.", not status.problems),
            ("active", "0 while standing by.", status.role == "active"),
            ("lag_seconds", "The age of the current frame.", status.lag),
            ("undelivered_records", "Records queued for an output.", status.undelivered_records),
            ("screen_pass_ratio", "The fraction of windows passed.", passed / max(screened, 1)),
        ]:
            yield GaugeMetricFamily(f"chirpwatch_{name}", description, value)
        yield CounterMetricFamily("chirpwatch_windows", "Windows screened.", screened)
        yield CounterMetricFamily("chirpwatch_passed_windows", "Windows that passed.", passed)
        detectors = status.detectors.items()
        blind = {name: float(detector.state == "blind") for name, detector in detectors}
        ranges = {name: detector.range_mpc or 0 for name, detector in detectors}
        for name, description, label, values in [
            ("blind", "1 while a detector is not analyzed.", "detector", blind),
            ("range_mpc", "The binary neutron star range.", "detector", ranges),
            ("background_seconds", "Background livetime.", "detectors", status.background_seconds),
        ]:
            gauge = GaugeMetricFamily(f"chirpwatch_{name}", description, labels=[label])
            for label_value, value in values.items():
                gauge.add_metric([label_value], value)
            yield gauge
        faults = CounterMetricFamily(
            "chirpwatch_faults", "Frames or records not used.", labels=["detector", "cause"]
        )
        for labels, count in dict(self.faults).items():
            faults.add_metric(labels, count)
        yield faults
