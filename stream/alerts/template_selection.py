"""The template from which to localize a merger that has an estimate, but no trigger."""

import numpy as np

from chirpwatch.kernels import fft
from chirpwatch.kernels.constants import HIGH_FREQUENCY_CUTOFF
from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.kernels.matched_filter import compute_band_spectrum, normalize
from chirpwatch.models.features.heterodyne import HETERODYNE_DURATION, MERGER_TIME
from chirpwatch.models.features.inputs import HETERODYNE_SLICE
from chirpwatch.stream.core.detectors import SEARCH_DETECTORS
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.search.template_bank import TemplateBank

_COARSE_TEMPLATE_COUNT, _NEIGHBORHOOD_COUNT = 192, 3
_MAX_OFFSET_SECONDS, _SERIES_RATE = 1 / 16, 2 * HIGH_FREQUENCY_CUTOFF
_PEAK_SAMPLES = slice(
    round((MERGER_TIME - _MAX_OFFSET_SECONDS) * _SERIES_RATE),
    round((MERGER_TIME + _MAX_OFFSET_SECONDS) * _SERIES_RATE),
)


def find_best_template(event: EventStrain, bank: TemplateBank, chirp_mass: float) -> int:
    """Return the id of the most probable template near `chirp_mass`, in H1 and L1.

    As in the search, the best coarse templates select the neighborhoods to filter.
    """
    event, neighborhoods = event.select_detectors(SEARCH_DETECTORS), bank.neighbor_template_ids
    coarse_masses = compute_chirp_mass(*bank.parameters[neighborhoods[:, 0], :2].T)
    rows = np.argsort(abs(np.log(coarse_masses / chirp_mass)))[:_COARSE_TEMPLATE_COUNT]
    powers = _compute_peak_powers(event, bank, neighborhoods[rows, 0])
    template_ids = np.unique(neighborhoods[rows[np.argsort(-powers)[:_NEIGHBORHOOD_COUNT]]])
    log_likelihoods = _compute_peak_powers(event, bank, template_ids) / 2
    return int(template_ids[np.argmax(log_likelihoods + bank.log_priors[template_ids])])


def _compute_peak_powers(
    event: EventStrain, bank: TemplateBank, template_ids: np.ndarray
) -> np.ndarray:
    """The sum (templates,) over the detectors of the largest squared SNR near the merger."""
    templates = bank.compute_spectra(template_ids, HETERODYNE_DURATION)[:, None]
    spectra = compute_band_spectrum(event.strains[:, HETERODYNE_SLICE])
    products = spectra * normalize(templates * event.responses)[0].conj()
    series = fft.ifft(np.concatenate([products, np.zeros_like(products)], axis=2))
    return (abs(series[..., _PEAK_SAMPLES]) ** 2).max(axis=2).sum(axis=1)
