"""A campaign's directory, which caches each pipeline's output for each segment."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from chirpwatch.kernels.storage import load_npz, open_atomic
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.offline.executor import TaskExecutor
from chirpwatch.stream.pipeline.engine import Engine
from chirpwatch.stream.pipeline.factory import build_engine
from chirpwatch.training.campaign.pipelines import (
    BASELINE_VERSION,
    Arrays,
    analyze_segment,
    load_circular_templates,
)
from chirpwatch.training.campaign.recipe import Campaign, PipelineName
from chirpwatch.training.campaign.segments import SegmentGenerator

_UNHASHED_KEYS = {"hours", "repeats", "rivals", "background", "reference"}
"""These keys of a run do not change the contents of any segment."""


class ResultCache:
    """The results in `directory`. Paths in `campaign` are relative to `data_directory`.

    Each path holds a digest of the run and the pipeline, so a changed campaign reads no stale file.
    """

    def __init__(self, campaign: Campaign, directory: Path, data_directory: Path) -> None:
        self.campaign, self.directory, self._data_directory = campaign, directory, data_directory
        self._generators: dict[str, SegmentGenerator] = {}

    @cached_property
    def engine(self) -> Engine:
        """A two-detector engine with the campaign's settings."""
        return build_engine(SEARCH_DETECTORS, self.campaign.settings)

    def get_segment_generator(self, run_name: str) -> SegmentGenerator:
        """Return a run's segment generator. The first call opens the run's input files."""
        if run_name not in self._generators:
            run, seed = self.campaign.runs[run_name], self.campaign.seed
            self._generators[run_name] = SegmentGenerator(run_name, run, seed, self._data_directory)
        return self._generators[run_name]

    def _list_paths(self, run_name: str, pipeline: PipelineName) -> list[Path]:
        run = self.campaign.runs[run_name]
        data_key = f"{self.campaign.seed} {run.model_dump_json(exclude=_UNHASHED_KEYS)}"
        if pipeline == "pycbc":
            templates = load_circular_templates(self.campaign.settings)
            pipeline_key = bytes([BASELINE_VERSION]) + templates.tobytes()
        else:
            pipeline_key = self.engine.ranking_fingerprint.encode()
        generator = self.get_segment_generator(run_name)
        file_key = generator.injection_path.read_bytes() if generator.injection_path else b""
        digest = hashlib.sha256(data_key.encode() + pipeline_key + file_key).hexdigest()[:12]
        segment_count = generator.count_segments(run.pipeline_hours[pipeline])
        directory = self.directory / "stretches" / f"{run_name}-{pipeline}-{digest}"
        return [directory / f"{index:06d}.npz" for index in range(segment_count)]

    def compute_missing_results(self, run_name: str, executor: TaskExecutor) -> Iterator[float]:
        """Compute a run's missing results, and yield the completed fraction after each."""
        pipelines = self.campaign.runs[run_name].pipeline_hours
        paths = {pipeline: self._list_paths(run_name, pipeline) for pipeline in pipelines}
        missing: defaultdict[int, list[PipelineName]] = defaultdict(list)
        for pipeline in pipelines:
            for index, path in enumerate(paths[pipeline]):
                if not path.exists():
                    missing[index].append(pipeline)
        if missing and self.engine.screen.model.device == "cuda":
            executor.assign_gpus()
        generator = self.get_segment_generator(run_name)
        fingerprint = self.engine.ranking_fingerprint
        analyze = partial(analyze_segment, generator, self.campaign.settings, fingerprint)
        results = executor.map_tasks(analyze, sorted(missing.items()))
        total_count = sum(map(len, missing.values()))
        for completed_count, (index, pipeline, arrays) in enumerate(results, 1):
            paths[pipeline][index].parent.mkdir(parents=True, exist_ok=True)
            with open_atomic(paths[pipeline][index]) as file:
                np.savez(file, allow_pickle=False, **arrays)
            yield completed_count / total_count

    def read_results(self, run_name: str, pipeline: PipelineName) -> Iterator[Arrays]:
        """Return an iterator over a pipeline's output for each segment of a run, in order."""
        return map(load_npz, self._list_paths(run_name, pipeline))
