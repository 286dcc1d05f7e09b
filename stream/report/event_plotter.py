"""Plotting one event from its stored strain, with the bank and the models of its records."""

from dataclasses import dataclass, field
from pathlib import Path

from chirpwatch.stream.alerts.alert_directory import SAMPLES_FILE_NAME, get_event_directory
from chirpwatch.stream.alerts.sky_map import compute_sky_map
from chirpwatch.stream.alerts.sky_plot import plot_sky_map
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS, SNR_ONLY_DETECTORS
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.outputs.event_data_store import EventDataStore
from chirpwatch.stream.outputs.record_file import Event
from chirpwatch.stream.outputs.template_projection import project_template
from chirpwatch.stream.pipeline.factory import load_estimator
from chirpwatch.stream.posterior.event_sampling import sample_event
from chirpwatch.stream.posterior.samples_file import SamplesFile, compute_strain_hash
from chirpwatch.stream.records import Estimate, Trigger
from chirpwatch.stream.report import event_plots
from chirpwatch.stream.report.attention import AttentionExtractor
from chirpwatch.stream.report.corner_plot import plot_corner
from chirpwatch.stream.report.plot_style import render_as_data_url
from chirpwatch.stream.search.template_bank import TemplateBank
from chirpwatch.stream.settings import Settings


@dataclass
class EventFigures:
    """`figures` are data URLs by description, as are `sky_map` and `corner_plot`.

    `notes` explain what is missing. `is_unsampled` marks samples that were not computed.
    """

    event: Event
    figures: dict[str, str] = field(default_factory=dict)
    sky_map: str | None = None
    corner_plot: str | None = None
    is_unsampled: bool = False
    notes: list[str] = field(default_factory=list)

    def note_model_mismatch(self, missing: str, role: str, digest: str) -> None:
        """Note that the figure `missing` needs the model `digest`, as the option `role`."""
        cause = f"the records came from another {role} ({digest})"
        self.notes.append(f"No {missing}: {cause}. Pass it as --{role}.")


class EventPlotter:
    """Plots the events whose strain is in `store`, with the bank and the models of `settings`."""

    def __init__(self, store: EventDataStore, settings: Settings, alert_directory: Path) -> None:
        self._store, self._bank = store, TemplateBank.load(settings.bank)
        self._alert_directory = alert_directory
        self._screen = AttentionExtractor(settings.screen)
        self._estimator = load_estimator(Settings(estimator=settings.estimator))

    def plot_event(self, event: Event, may_sample: bool) -> EventFigures:
        """Return the figures of `event`. With `may_sample`, missing samples are computed."""
        result = EventFigures(event)
        try:
            event_strain = self._store.load_event_strain(event.record.id, event.record.gpstime)
            if event_strain is None:
                result.notes.append("No figures: the strain is not stored beside the records.")
                return result
            if not event_strain.detectors:
                result.notes.append("No figures: no detector has stored strain at the merger.")
                return result
            if event.trigger:
                self._plot_detectors(result, event.trigger, event_strain)
                if not (event.estimate and "superseded" in event.estimate.flags):
                    self._plot_sky_map(result, event.trigger, event_strain)
        except InputError as error:
            result.notes.append(f"No figures: {error}.")
            return result
        if event.estimate and event.estimate.chirp_mass:
            self._plot_posteriors(result, event.estimate, event_strain)
            self._plot_corner(result, event.estimate, event_strain, may_sample)
        return result

    def _plot_detectors(
        self, result: EventFigures, trigger: Trigger, event_strain: EventStrain
    ) -> None:
        projections = project_template(trigger, event_strain, self._bank)
        attentions = {}
        if trigger.model_hash == self._screen.digest:
            attentions = self._screen.extract_attention(event_strain)
        else:
            result.note_model_mismatch("mask or attention", "screen", trigger.model_hash)
        seconds = max(map(event_plots.compute_plot_duration, projections.values()), default=0)
        for detector, projection in projections.items():
            figure = event_plots.plot_detector(
                detector, projection, attentions.get(detector), event_strain.time, seconds
            )
            result.figures[f"{detector}: Q-scan, whitened strain and template, screen"] = figure

    def _plot_sky_map(self, result: EventFigures, trigger: Trigger, strain: EventStrain) -> None:
        if unknown := set(strain.detectors) - {*SEARCH_DETECTORS, *SNR_ONLY_DETECTORS}:
            result.notes.append(f"No sky map: the detector {min(unknown)} is not supported.")
            return
        try:
            sky_map = compute_sky_map(strain, self._bank, trigger.template.index)
        except ValueError as error:
            result.notes.append(f"No sky map: {error}.")
        else:
            result.sky_map = render_as_data_url(plot_sky_map)(sky_map)

    def _plot_posteriors(
        self, result: EventFigures, estimate: Estimate, event_strain: EventStrain
    ) -> None:
        """The histograms are not valid for an estimate without values."""
        if not estimate.eccentricity:
            return
        if estimate.model_hash != self._estimator.model.digest:
            result.note_model_mismatch("posterior", "estimator", estimate.model_hash)
        elif histograms := self._estimator.compute_histograms(event_strain):
            figure = event_plots.plot_posteriors(estimate, histograms)
            result.figures["Posteriors of chirp mass and eccentricity"] = figure

    def _plot_corner(
        self, result: EventFigures, estimate: Estimate, event_strain: EventStrain, may_sample: bool
    ) -> None:
        path = get_event_directory(self._alert_directory, event_strain.id) / SAMPLES_FILE_NAME
        try:
            samples = SamplesFile.load(path) if path.is_file() else None
            # The directory may hold another search's samples under the same id.
            if not samples or samples.metadata["strain_hash"] != compute_strain_hash(event_strain):
                samples = sample_event(event_strain, estimate) if may_sample else None
        except (InputError, ValueError) as error:
            result.notes.append(f"No corner plot: {error}.")
        else:
            result.corner_plot = plot_corner(samples) if samples else None
            result.is_unsampled = not samples
