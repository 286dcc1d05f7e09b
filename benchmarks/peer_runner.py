# /// script
# requires-python = "==3.14.*"
# dependencies = ["castor-gw==0.1.0", "ml4gw==0.8.5", "pycbc==2.12.1", "pywavelets"]
# [tool.uv]
# # castor-gw asks for NumPy 1, but only its torch network runs here.
# override-dependencies = ["numpy>=2"]
# ///
"""Time the peer codes that pin an older NumPy or torch. uv builds and caches their environment.

The arguments are a job's name, an npz file of its inputs, and the minimum seconds of a measurement.
Each output line is a JSON object with the `peer`, the `seconds` of data in one call, and the
`times` in seconds that the calls took.
"""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
from pycbc_fir import FIR_SECONDS, build_fir_filter
from timing import measure_durations

Peers = Iterator[tuple[str, float, Callable[[], object]]]

DETECTOR_COUNT = 2
BLOCK_SECONDS = 8
"""Seconds that PyCBC Live analyzes in each call."""

_INJECTED_SNR = 20


def build_pycbc_live_filter(templates: np.ndarray) -> Callable[[], object]:
    """Return a function that computes one block's SNR series, peaks and chi-squares.

    `templates` (n, bins) are spectra of 16 s up to 512 Hz. Whitening, coincidence and time slides
    are excluded, and the sample rate is half of PyCBC Live's usual one, which is enough for this
    band. FFTW measures its plans, and the batches fit in the CPU cache.
    """
    from pycbc.fft import backend_cpu, fftw
    from pycbc.filter.matchedfilter import LiveBatchMatchedFilter
    from pycbc.types import FrequencySeries

    backend_cpu.set_backend(["fftw"])
    if backend_cpu.cpu_backend != "fftw":
        sys.exit("PyCBC needs FFTW for a fair comparison: apt install libfftw3-dev")
    fftw.set_measure_level(1)
    seconds, rate, f_lower = 16, 1024, 16

    def make_series(values: np.ndarray) -> FrequencySeries:
        return FrequencySeries(np.pad(values, (0, 1)), 1 / seconds, copy=False)

    bank, rows = [], np.rec.fromarrays([np.arange(len(templates))], names="row")
    for row, spectrum in zip(rows, templates, strict=True):
        template = make_series(spectrum / np.linalg.norm(spectrum))
        template.id, template.params, template.f_lower = row.row, row, f_lower
        template.sigmasq = lambda _: 4 / seconds
        bank.append(template)
    noise = np.random.default_rng(0).standard_normal((templates.shape[1], 2), np.float32)
    signal = bank[0].numpy()[:-1] * np.exp(-2j * np.pi * np.arange(len(noise)) * 12 / seconds)
    strain = noise.view(np.complex64)[:, 0] + _INJECTED_SNR * signal.astype(np.complex64)
    psd = FrequencySeries(np.ones(len(noise) + 1, np.float32), 1 / seconds)

    def make_reader(spectrum: np.ndarray) -> SimpleNamespace:
        overwhitened = make_series(spectrum * np.float32(seconds**0.5 / 2))
        overwhitened.psd = psd
        settings = {
            "trim_padding": rate,
            "blocksize": BLOCK_SECONDS,
            "sample_rate": rate,
            "start_time": 0,
        }
        return SimpleNamespace(overwhitened_data=lambda _: overwhitened, **settings)

    no_veto = SimpleNamespace(values=lambda *_: None)
    batch_filter = LiveBatchMatchedFilter(
        bank, 4.5, "12", no_veto, maxelements=2**19, max_triggers_in_batch=30
    )
    max_snr = batch_filter.process_data(make_reader(strain))["snr"].max()
    assert abs(max_snr - _INJECTED_SNR) < 4, f"PyCBC found an SNR of {max_snr}"
    noise_reader = make_reader(noise.view(np.complex64)[:, 0])
    return lambda: [batch_filter.process_data(noise_reader) for _ in range(DETECTOR_COUNT)]


def iterate_search_peers(
    templates: np.ndarray, parameters: np.ndarray, cache_directory: np.ndarray
) -> Peers:
    """Yield the searches. The networks are untrained, and their preprocessing is not timed."""
    yield (
        f"PyCBC {version('pycbc')}'s live filter, with FFTW",
        BLOCK_SECONDS,
        build_pycbc_live_filter(templates),
    )
    with TemporaryDirectory() as directory:
        fir_filter = build_fir_filter(parameters, Path(directory), Path(cache_directory.item()))
    # Each call filters one detector.
    yield f"PyCBC {version('pycbc')}'s pycbc_inspiral_fir", FIR_SECONDS / DETECTOR_COUNT, fir_filter

    import torch
    from castor_gw.models import TDSiameseModel
    from ml4gw.nn.norm import GroupNorm1DGetter
    from ml4gw.nn.resnet import ResNet1D

    aframe = ResNet1D(DETECTOR_COUNT, [3, 4, 6, 3], 1, norm_layer=GroupNorm1DGetter(16))
    for name, network, sample_count, windows_per_second in (
        ("Aframe's network", aframe, 3072, 4),
        (f"castor-gw {version('castor-gw')}'s network", TDSiameseModel(), 2048, 10),
    ):
        # The faster of the two batch sizes is reported.
        for seconds in (1, 4):
            windows = torch.randn(seconds * windows_per_second, DETECTOR_COUNT, sample_count)
            yield name, seconds, partial(torch.inference_mode()(network.eval().forward), windows)


def iterate_mask_peers(strain: np.ndarray, settings: np.ndarray) -> Peers:
    """Yield ml4gw's energy mask. It has no DWT, so PyWavelets transforms the whole batch."""
    import pywt
    import torch
    from ml4gw.transforms import MinimumPhaseWhiten, SingleQTransform, SpectralDensity

    options = SimpleNamespace(**json.loads(settings.item()))
    rate, length = options.rate, options.length
    estimate_psd = SpectralDensity(rate, 2, 1.5, "median", fast=True)
    whiten = MinimumPhaseWhiten(2, rate, *options.band)
    plane = SingleQTransform(1, rate, (length, length), options.q, options.band, options.mismatch)

    def resize_rows(rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.interpolate(rows, length, mode="linear", align_corners=True)

    def normalize_range(rows: torch.Tensor) -> torch.Tensor:
        minima, maxima = rows.aminmax(dim=-1, keepdim=True)
        return (rows - minima) / (maxima - minima)

    @torch.inference_mode()
    def compute_masks(series: torch.Tensor) -> torch.Tensor:
        whitened = whiten(series[None, None], estimate_psd(series)).float()
        windows = whitened[0].unfold(1, rate, rate // 2)
        plane.compute_qtiles(windows, norm=None)
        q_energy = normalize_range(sum(map(resize_rows, plane.qtiles)))
        bands = pywt.wavedec(windows.numpy(), "db4", "periodization", options.levels)
        energy = sum(resize_rows(normalize_range(torch.from_numpy(band) ** 2)) for band in bands)
        return (options.alpha * q_energy + (1 - options.alpha) * energy) / (len(bands) + 1)

    for seconds in options.sizes:
        series = torch.from_numpy(strain[: seconds * rate])
        assert compute_masks(series).isfinite().all()
        yield f"ml4gw {version('ml4gw')} with PyWavelets", seconds, partial(compute_masks, series)


def main(job_name: str, input_path: str, min_seconds: str) -> None:
    """Time each peer of a job, and print the results."""
    iterate_peers = {"searches": iterate_search_peers, "masks": iterate_mask_peers}[job_name]
    for peer, seconds, function in iterate_peers(**np.load(input_path)):
        times = measure_durations(function, float(min_seconds)).tolist()
        print(json.dumps({"peer": peer, "seconds": seconds, "times": times}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
