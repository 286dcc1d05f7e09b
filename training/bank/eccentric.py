"""Eccentric templates: stored SEOBNRv5EHM waveforms, each scaled to one or more total masses."""

from dataclasses import dataclass

import numpy as np

from chirpwatch.kernels.fd_waveforms import transform_waveforms
from chirpwatch.kernels.td_waveforms import KNOTS_PER_CYCLE, SOLAR_MASS_SECONDS
from chirpwatch.models.prior import compute_chirp_mass_fraction, evolve_eccentricity
from chirpwatch.stream.search.template_bank import MAX_ECCENTRIC_TEMPLATE_SECONDS
from chirpwatch.training.bank.placement import DURATION_FREQUENCY, FREQUENCIES, TemplateWaveform
from chirpwatch.training.data.waveforms import Population, Waveforms, generate_waveforms, pack_knots

_MAX_LOG_MASS_SCALE = 0.12
_FFT_SECONDS = 4
_START_FREQUENCY = 15.0
"""Hz. From this orbit-averaged frequency on, a waveform's higher harmonics are in the band."""


@dataclass(frozen=True)
class EccentricTemplate:
    """A waveform of an EccentricLibrary, at `mass_scale` times its original total mass."""

    waveform_index: int
    mass_scale: float


class EccentricLibrary:
    """The waveforms of `population`, from which eccentric templates are drawn."""

    def __init__(self, population: Population, seed: list[int]) -> None:
        counts = enumerate(population.shards.values())
        shards = [generate_waveforms(population, [*seed, index], count) for index, count in counts]
        waveforms = Waveforms.concatenate(shards)
        # The phase of a few massive binaries is not monotonic, which the knots cannot represent.
        is_monotonic = [np.diff(times).min() > 0 for times, _ in waveforms.split_knots()]
        self._waveforms = waveforms.take(np.flatnonzero(is_monotonic))
        self._chirp_mass_range = population.chirp_mass
        self._knots, binaries = self._waveforms.split_knots(), self._waveforms.binaries
        fractions = compute_chirp_mass_fraction(binaries["mass_ratio"])
        self._chirp_masses = binaries["total_mass"] * fractions

    def draw_templates(
        self, rng: np.random.Generator, indices: np.ndarray | None = None
    ) -> list[EccentricTemplate]:
        """Rescale each waveform, or `indices` (n,), and return those in the chirp mass range."""
        indices = np.arange(len(self._knots)) if indices is None else indices
        scales = np.exp(_MAX_LOG_MASS_SCALE * rng.uniform(-1, 1, len(indices)))
        chirp_masses = self._chirp_masses[indices] * scales
        mask = chirp_masses == chirp_masses.clip(*self._chirp_mass_range)
        return list(map(EccentricTemplate, indices[mask].tolist(), scales[mask].tolist()))

    def compute_eccentricities(self, templates: list[EccentricTemplate]) -> np.ndarray:
        """Return the eccentricities (n,) of `templates` at the reference frequency."""
        binaries = self._waveforms.binaries[[template.waveform_index for template in templates]]
        scales = np.array([template.mass_scale for template in templates])
        return evolve_eccentricity(binaries["eccentricity"], scales)

    def _get_total_mass(self, template: EccentricTemplate) -> float:
        original_mass = self._waveforms.binaries["total_mass"][template.waveform_index]
        return float(original_mass) * template.mass_scale

    def _compute_knot_times(self, template: EccentricTemplate) -> np.ndarray:
        times, _ = self._knots[template.waveform_index]
        return times * (self._get_total_mass(template) * SOLAR_MASS_SECONDS)

    def _compute_duration(self, template: EccentricTemplate, frequency: float) -> float:
        """Return the seconds from the orbit-averaged `frequency` in Hz to the merger."""
        # An average over three cycles covers about one radial period.
        times, width = self._compute_knot_times(template), 3 * KNOTS_PER_CYCLE
        mean_frequencies = np.maximum.accumulate(3 / (times[width:] - times[:-width]))
        return -float(np.interp(frequency, mean_frequencies, times[width // 2 : -width // 2]))

    def compute_waveform(self, template: EccentricTemplate) -> TemplateWaveform:
        """Return the waveform for placement."""
        (spectrum,) = transform_waveforms(
            self._waveforms.compressed,
            np.array([template.waveform_index]),
            np.array([self._get_total_mass(template)]),
            _FFT_SECONDS,
            MAX_ECCENTRIC_TEMPLATE_SECONDS,
        )
        duration = self._compute_duration(template, DURATION_FREQUENCY)
        return TemplateWaveform(spectrum[_FFT_SECONDS * FREQUENCIES], duration)

    def build_bank_fields(self, templates: list[EccentricTemplate]) -> dict[str, np.ndarray]:
        """Return the rows of TemplateBank's fields for `templates`."""
        library_indices = [template.waveform_index for template in templates]
        stored_indices, waveform_indices = np.unique(library_indices, return_inverse=True)
        binaries = self._waveforms.binaries[library_indices]
        scales = np.array([template.mass_scale for template in templates])
        mass1 = binaries["total_mass"] * scales / (1 + binaries["mass_ratio"])
        mass2 = mass1 * binaries["mass_ratio"]
        # The template of lowest mass needs the most cycles of its waveform.
        descending = sorted(templates, key=lambda template: -template.mass_scale)
        min_mass_templates = {template.waveform_index: template for template in descending}
        knots = []
        for index in stored_indices:
            times = self._compute_knot_times(min_mass_templates[index])
            mask = times > -MAX_ECCENTRIC_TEMPLATE_SECONDS - 0.2
            knots.append(tuple(column[mask] for column in self._knots[index]))
        stored = pack_knots(knots)
        durations = [self._compute_duration(template, _START_FREQUENCY) for template in templates]
        return {
            "parameters": np.c_[mass1, mass2, binaries["spin1"], binaries["spin2"]],
            "durations": np.clip(durations, 1, MAX_ECCENTRIC_TEMPLATE_SECONDS),
            "eccentricities": self.compute_eccentricities(templates),
            "waveform_indices": waveform_indices.astype(np.int32),
            "waveform_byte_planes": stored.pack(),
            "waveform_offsets": stored.offsets,
        }
