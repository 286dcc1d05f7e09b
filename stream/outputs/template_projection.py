"""A trigger's template projected on its strain: the waveform, the SNR series and the PSD."""

import cmath
from dataclasses import dataclass

import numpy as np
import scipy.fft

from chirpwatch.kernels.constants import SAMPLE_RATE, STRAIN_SCALE
from chirpwatch.kernels.matched_filter import compute_band_spectrum, normalize
from chirpwatch.kernels.whitening import compute_passband
from chirpwatch.models.features.heterodyne import HETERODYNE_DURATION
from chirpwatch.models.features.inputs import HETERODYNE_SLICE
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND, to_seconds, to_ticks
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.records import Template, Trigger
from chirpwatch.stream.search.template_bank import TemplateBank

TICKS_PER_SAMPLE = TICKS_PER_SECOND // SAMPLE_RATE


@dataclass(frozen=True)
class TemplateProjection:
    """One detector's whitened strain and the template at the trigger's peak in that detector.

    start, time: the ticks of the first sample and of the peak.
    strain: (samples,), whitened, of HETERODYNE_DURATION seconds.
    response, template: (bins,), the whitening filter and the whitened, unit-norm template.
    snr: the complex SNR of the peak.
    """

    start: int
    strain: np.ndarray
    response: np.ndarray
    template: np.ndarray
    time: int
    snr: complex

    @property
    def frequencies(self) -> np.ndarray:
        """The frequency (bins,) of each bin in Hz."""
        return np.arange(len(self.template)) / HETERODYNE_DURATION

    def get_sample_times(self, time: int) -> np.ndarray:
        """Return the times (samples,) of `strain`, in seconds after tick `time`."""
        return to_seconds(self.start - time) + np.arange(len(self.strain)) / SAMPLE_RATE

    def compute_waveform(self) -> np.ndarray:
        """Return the whitened template (samples,) at the peak's time, phase and SNR."""
        spectrum = self.snr * self._shift_template()
        return scipy.fft.irfft(spectrum / np.sqrt(2), len(self.strain), norm="ortho")

    def compute_snr_series(self, rate: int, half_width: int) -> np.ndarray:
        """Return the complex SNR (2 * half_width + 1,) at `rate` Hz, centered on the peak."""
        products = compute_band_spectrum(self.strain) * self._shift_template().conj()
        series = scipy.fft.ifft(products, HETERODYNE_DURATION * rate, norm="forward")
        return series[np.arange(-half_width, half_width + 1)]

    def compute_psd(self, bins: slice) -> np.ndarray:
        """Return the one-sided PSD (n,) of the whitening filter in 1/Hz, at the n `bins`."""
        gains = np.abs(self.response[bins]) * np.float64(STRAIN_SCALE)
        return 2 / SAMPLE_RATE * (compute_passband(self.frequencies[bins]) / gains) ** 2

    def _shift_template(self) -> np.ndarray:
        delay = to_seconds(self.time - self.start)
        return self.template * np.exp(-2j * np.pi * self.frequencies * delay)


def _has_template(bank: TemplateBank, template: Template) -> bool:
    """Compare the parameters, since a record's settings hash also depends on other settings."""
    recorded = template.mass1, template.mass2, template.spin1z, template.spin2z
    if not 0 <= template.index < len(bank.parameters):
        return False
    stored = *bank.parameters[template.index, :4], bank.get_eccentricity(template.index)
    return np.allclose(stored, (*recorded, template.eccentricity), rtol=0, atol=1e-3)


def project_template(
    trigger: Trigger, event_strain: EventStrain, bank: TemplateBank
) -> dict[str, TemplateProjection]:
    """Return the projection for each detector that is in both `trigger` and `event_strain`."""
    if not _has_template(bank, trigger.template):
        raise InputError(f"{trigger.id} was found with another template bank: pass it as --bank")
    (template,) = bank.compute_spectra(np.array([trigger.template.index]), HETERODYNE_DURATION)
    start = event_strain.start + HETERODYNE_SLICE.start * TICKS_PER_SAMPLE
    rows = zip(event_strain.detectors, event_strain.strains, event_strain.responses, strict=True)
    projections = {}
    for detector, strain, response in rows:
        if peak := trigger.detectors.get(detector):
            time, snr = to_ticks(peak.gpstime), cmath.rect(peak.snr, peak.phase)
            whitened = normalize(template * response)[0]
            projections[detector] = TemplateProjection(
                start, strain[HETERODYNE_SLICE], response, whitened, time, snr
            )
    return projections
