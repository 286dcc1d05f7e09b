"""The first half of the engine, from raw samples to the screen's scores, as one device program."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np

from chirpwatch.kernels.backend import Array, to_host
from chirpwatch.stream.conditioning.conditioner import StrainConditioner
from chirpwatch.stream.conditioning.schedule import Schedule
from chirpwatch.stream.conditioning.validation import StrainSegment
from chirpwatch.stream.search.screen import Screen

TableShapes = tuple[tuple[str, tuple[int, ...]], ...]


class WindowScorer:
    """On a GPU, a live step is a CUDA graph: at that size, launches cost more than the work.

    The graph holds the upload, every kernel and the download. Everything that varies from step to
    step is in the schedule's tables, so one graph serves all steps whose tables have its shapes.
    """

    def __init__(self, conditioner: StrainConditioner, screen: Screen) -> None:
        self._conditioner, self._screen, self._xp = conditioner, screen, conditioner.buffer.xp
        self._graphs: dict[tuple, Callable[[np.ndarray], np.ndarray]] = {}

    def score_segments(self, segments: list[StrainSegment]) -> tuple[Schedule, np.ndarray]:
        """Condition `segments`, and return their schedule and the scores of its windows."""
        schedule = self._conditioner.scheduler.schedule(segments)
        samples = [segment.samples for segment in segments]
        sample_rates = tuple(segment.sample_rate for segment in segments)
        shapes = tuple((name, table.shape) for name, table in schedule.tables.items())
        tables = np.concatenate([table.ravel() for table in schedule.tables.values()])
        if self._xp is not np and _is_live_step(segments, schedule):
            outputs = self._replay_graph(samples, sample_rates, shapes, tables)
        else:
            samples = [self._xp.asarray(segment_samples) for segment_samples in samples]
            outputs = to_host(self._run(samples, sample_rates, shapes, self._xp.asarray(tables)))
        count = len(outputs) - len(schedule.windows)
        schedule, rows = self._conditioner.monitor.store_summaries(schedule, outputs[:count])
        return schedule, outputs[count:][rows]

    def _run(
        self,
        samples: Sequence[Array],
        sample_rates: Sequence[int],
        shapes: TableShapes,
        packed: Array,
    ) -> Array:
        """The conditioner's summaries, then the windows' scores. `packed` holds all tables."""
        parts = zip(shapes, _split(packed, [prod(shape) for _, shape in shapes]), strict=True)
        tables = {name: part.reshape(shape) for (name, shape), part in parts}
        summaries = self._conditioner.run(samples, sample_rates, tables)
        if "window_slots" not in tables:
            return summaries
        scores = self._screen.score_windows(self._conditioner.buffer, tables["window_slots"])
        return self._xp.concatenate([summaries, scores])

    def _replay_graph(
        self,
        samples: list[np.ndarray],
        sample_rates: tuple[int, ...],
        shapes: TableShapes,
        tables: np.ndarray,
    ) -> np.ndarray:
        packed = np.concatenate([*samples, tables.view(np.float32)])
        if (key := (sample_rates, shapes)) not in self._graphs:
            from chirpwatch.models.inference.cuda_graph import CudaGraph

            sizes = [*map(len, samples), len(tables)]
            self._graphs[key] = CudaGraph(partial(self._run_packed, sizes, *key), packed)
        return self._graphs[key](packed)

    def _run_packed(
        self, sizes: list[int], sample_rates: Sequence[int], shapes: TableShapes, packed: Array
    ) -> Array:
        *samples, tables = _split(packed, sizes)
        return self._run(samples, sample_rates, shapes, tables.view(np.int32))


def _split(packed: Array, sizes: list[int]) -> list[Array]:
    return [packed[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]


def _is_live_step(segments: list[StrainSegment], schedule: Schedule) -> bool:
    """Whether the segments are one step on the host, which gives each of its detectors a window."""
    steps = {step for segment in segments for step in (segment.first_step, segment.last_step)}
    whitened_count = len(schedule.tables.get("whitening_slots", ()))
    return (
        len(steps) == 1
        and len(segments) == len(schedule.windows) == whitened_count
        and all(isinstance(segment.samples, np.ndarray) for segment in segments)
    )
