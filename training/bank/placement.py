"""Stochastic placement (arXiv:0908.2090): a proposal is added if no template matches it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy.fft

from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF
from chirpwatch.kernels.matched_filter import normalize
from chirpwatch.stream.simulation.noise import compute_design_psd

FREQUENCIES = np.arange(20, HIGH_FREQUENCY_CUTOFF)
"""Hz. A 1 Hz grid is fine enough to compare waveforms of similar duration."""

DURATION_FREQUENCY = 30.0
_BATCH_SIZE, _NEIGHBORHOOD_SIZE = 24, 48
_RECOVERY_SNR = 12


@dataclass(frozen=True)
class TemplateWaveform:
    """A `spectrum` at FREQUENCIES, and the seconds from DURATION_FREQUENCY to the merger."""

    spectrum: np.ndarray
    duration: float


class StochasticBank:
    """A bank under construction, whose matches use the LALSimulation PSD named `psd_name`.

    A waveform is compared only with the `comparison_count` templates of most similar duration.
    """

    def __init__(self, psd_name: str) -> None:
        self.comparison_count = 384
        self.waveforms: list[TemplateWaveform] = []
        self._inverse_asd = compute_design_psd(psd_name, FREQUENCIES) ** -0.5
        self._spectra = np.empty((1, len(FREQUENCIES)), np.complex64)
        self._duration_keys = np.empty(0)

    def _whiten_waveform(self, waveform: TemplateWaveform) -> tuple[np.ndarray, float]:
        """Return the whitened spectrum of unit norm, and the key by which durations compare."""
        spectrum = normalize(waveform.spectrum * self._inverse_asd)[0].astype(np.complex64)
        return spectrum, np.sqrt(max(waveform.duration, 0) + 0.05)

    def _iterate_matches(
        self, waveform: TemplateWaveform
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield batches of template ids and their matches, the most similar durations first."""
        spectrum, duration_key = self._whiten_waveform(waveform)
        nearest = np.argsort(np.abs(self._duration_keys - duration_key))[: self.comparison_count]
        for offset in range(0, len(nearest), _BATCH_SIZE):
            template_ids = nearest[offset : offset + _BATCH_SIZE]
            products = self._spectra[template_ids] * spectrum.conj()
            overlaps = scipy.fft.fft(products, 4 * HIGH_FREQUENCY_CUTOFF)
            yield template_ids, np.abs(overlaps).max(axis=1)

    def find_neighbors(self, waveform: TemplateWaveform) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids and matches (n,) of the best-matching templates, in descending order."""
        batches = zip(*self._iterate_matches(waveform), strict=True)
        template_ids, matches = map(np.concatenate, batches)
        order = np.argsort(-matches)[:_NEIGHBORHOOD_SIZE]
        return template_ids[order], matches[order]

    def compute_recovery_probabilities(
        self, waveform: TemplateWaveform
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return template ids (n,), and each one's probability to recover `waveform` at SNR 12."""
        template_ids, matches = self.find_neighbors(waveform)
        likelihoods = np.exp(_RECOVERY_SNR**2 * (matches - matches[0]))
        return template_ids, likelihoods / likelihoods.sum()

    def add_template(self, waveform: TemplateWaveform) -> None:
        """Append `waveform` to the bank."""
        if len(self.waveforms) == len(self._spectra):
            self._spectra = np.tile(self._spectra, (2, 1))
        self._spectra[len(self.waveforms)], duration_key = self._whiten_waveform(waveform)
        self._duration_keys = np.append(self._duration_keys, duration_key)
        self.waveforms.append(waveform)

    def add_if_uncovered(self, waveform: TemplateWaveform, min_match: float) -> bool:
        """Add `waveform` unless a template matches it to `min_match`. Return whether it did."""
        batches = self._iterate_matches(waveform)
        if is_uncovered := all(matches.max() < min_match for _, matches in batches):
            self.add_template(waveform)
        return is_uncovered

    def select_coarse_bank(self, prior_weights: np.ndarray, min_match: float) -> np.ndarray:
        """Return the template ids (coarse templates, neighbors) of each coarse neighborhood.

        Templates join the coarse bank in descending order of `prior_weights` (n,), until every
        template matches one of them to `min_match`. Each row starts with its coarse template.
        """
        is_covered, neighborhoods = np.zeros(len(self.waveforms), bool), []
        for template_id in np.argsort(-prior_weights, kind="stable"):
            if not is_covered[template_id]:
                neighbor_ids, matches = self.find_neighbors(self.waveforms[template_id])
                is_covered[neighbor_ids[matches >= min_match]] = True
                neighborhoods.append(neighbor_ids)
        return np.array(neighborhoods)
