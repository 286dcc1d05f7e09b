"""PyCBC's ratio filter, `pycbc_inspiral_fir` (arXiv:2601.18835), set up for peer_runner.py."""

import hashlib
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from importlib.machinery import SourceFileLoader
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import h5py
import numpy as np

FIR_SECONDS = 224
"""The searched part of one segment of 256 s."""

_Call = Callable[[], object]

_SCRIPT_DIRECTORY = Path(sysconfig.get_path("scripts"))
_PARAMETER_NAMES = "mass1", "mass2", "spin1z", "spin2z"
_APPROXIMANT, _PSD_MODEL = "IMRPhenomXAS", "aLIGO140MpcT1800545"
_SAMPLE_RATE, _LOW_FREQUENCY_CUTOFF = 1024, 20
_START, _CHANNEL = 1_400_000_000, "H1:STRAIN"
_DATA_PAD_SECONDS, _START_PAD_SECONDS, _END_PAD_SECONDS = 8, 28, 4
_INJECTION_TIME, _INJECTED_SNR = _START + 100.25, 20

_BANK_OPTIONS = [
    f"--sample-rate={_SAMPLE_RATE}",
    f"--psd-model={_PSD_MODEL}",
    "--segment-length=32",
    "--min-match=0.999",
]
_SEARCH_OPTIONS = [
    f"--channel-name={_CHANNEL}",
    f"--sample-rate={_SAMPLE_RATE}",
    f"--low-frequency-cutoff={_LOW_FREQUENCY_CUTOFF}",
    f"--pad-data={_DATA_PAD_SECONDS}",
    f"--segment-start-pad={_START_PAD_SECONDS}",
    f"--segment-end-pad={_END_PAD_SECONDS}",
    "--segment-length=256",
    "--strain-high-pass=15",
    "--psd-estimation=median",
    "--psd-segment-length=8",
    "--psd-segment-stride=4",
    "--psd-inverse-length=4",
    "--snr-threshold=4.5",
    "--chisq-snr-threshold=5.25",
    "--chisq-bins=12",
    "--cluster-window=1",
    # Unlike the default of 64, this batch fits in the CPU cache.
    "--batch-size=8",
    "--fft-backends=fftw",
    "--fftw-measure-level=1",
]


def _build_fir_bank(parameters: np.ndarray, directory: Path, cache_directory: Path) -> Path:
    """Return the path of the FIR bank. It takes minutes to build, so it is cached."""
    key = parameters.tobytes() + repr([version("pycbc"), _APPROXIMANT, _BANK_OPTIONS]).encode()
    path = cache_directory / f"pycbc-fir-bank-{hashlib.sha256(key).hexdigest()[:12]}.hdf"
    if not path.exists():
        with h5py.File(input_path := directory / "bank.hdf", "w") as file:
            file.update(zip(_PARAMETER_NAMES, parameters.T.astype(float), strict=True))
            file["f_lower"] = np.full(len(parameters), _LOW_FREQUENCY_CUTOFF, float)
            file["approximant"] = np.full(len(parameters), _APPROXIMANT.encode())
            file.attrs["parameters"] = list(file)
        partial_path = path.with_suffix(".partial.hdf")
        command = [sys.executable, _SCRIPT_DIRECTORY / "pycbc_fir_bank", *_BANK_OPTIONS, "--force"]
        command += [f"--fine-bank={input_path}", f"--output-file={partial_path}"]
        subprocess.run(command, check=True, stdout=sys.stderr)
        partial_path.replace(path)
    return path


def _write_strain(path: Path, parameters: np.ndarray, end: int) -> None:
    """Write a frame file of Gaussian noise, with one injection of the template `parameters`."""
    import pycbc.psd
    from pycbc.filter import sigma
    from pycbc.frame import write_frame
    from pycbc.noise import noise_from_psd
    from pycbc.waveform import get_fd_waveform

    start, duration = _START - _DATA_PAD_SECONDS, end - _START + 2 * _DATA_PAD_SECONDS
    bin_count = duration * _SAMPLE_RATE // 2 + 1
    psd = pycbc.psd.from_string(_PSD_MODEL, bin_count, 1 / duration, 15)
    signal, _ = get_fd_waveform(
        approximant=_APPROXIMANT,
        f_lower=_LOW_FREQUENCY_CUTOFF,
        delta_f=1 / duration,
        **dict(zip(_PARAMETER_NAMES, parameters.tolist(), strict=True)),
    )
    signal.resize(bin_count)
    signal *= _INJECTED_SNR / sigma(signal, psd, _LOW_FREQUENCY_CUTOFF)
    strain = noise_from_psd(duration * _SAMPLE_RATE, 1 / _SAMPLE_RATE, psd, seed=0)
    merger_sample = round((_INJECTION_TIME - start) * _SAMPLE_RATE)
    strain.data += np.roll(signal.to_timeseries().numpy(), merger_sample)
    strain.start_time = start
    write_frame(str(path), _CHANNEL, strain)


def _record_calls(function: Callable[..., object], calls: list[_Call]) -> Callable[..., object]:
    """Return `function` with a wrapper that appends each call to `calls`, to be repeated later."""

    def record_call(*arguments: object, **keywords: object) -> object:
        # The program changes some of the arrays in place after the call.
        copies = (item.copy() if isinstance(item, np.ndarray) else item for item in arguments)
        calls.append(partial(function, *copies, **keywords))
        return function(*arguments, **keywords)

    return record_call


def build_fir_filter(parameters: np.ndarray, directory: Path, cache_directory: Path) -> _Call:
    """Return a function that computes the SNR peaks and chi-squares of FIR_SECONDS of one detector.

    `parameters` (n, 4) are the bank's masses and aligned spins, and `directory` is for temporary
    files. The program is run once here, and must recover an injection. The function repeats its
    filter and chi-square calls, and so excludes what the program does once for a job (templates and
    FFT plans), as well as conditioning, clustering and output.
    """
    from pycbc.filter.matched_filter_ratio import MatchedFilterRatioControl as Control

    end = _START + _START_PAD_SECONDS + FIR_SECONDS + _END_PAD_SECONDS
    frame_path, output_path = directory / "strain.gwf", directory / "H1-triggers.hdf"
    _write_strain(frame_path, parameters[len(parameters) // 2], end)
    script = str(_SCRIPT_DIRECTORY / "pycbc_inspiral_fir")
    arguments = [script, *_SEARCH_OPTIONS, f"--gps-start-time={_START}", f"--gps-end-time={end}"]
    arguments += [f"--frame-files={frame_path}", f"--output={output_path}"]
    arguments += [f"--bank-file={_build_fir_bank(parameters, directory, cache_directory)}"]
    program, calls = ModuleType("pycbc_inspiral_fir"), list[_Call]()
    SourceFileLoader(program.__name__, script).exec_module(program)
    program.compute_batch_chisq = _record_calls(program.compute_batch_chisq, calls)
    with (
        patch.object(sys, "argv", arguments),
        patch.object(Control, "process_segment", _record_calls(Control.process_segment, calls)),
    ):
        program.main()
    with h5py.File(output_path) as file:
        snrs, times = file["H1/snr"][:], file["H1/end_time"][:]
    snr, offset = snrs.max(), times[snrs.argmax()] - _INJECTION_TIME
    assert abs(snr - _INJECTED_SNR) < 4, f"pycbc_inspiral_fir found an SNR of {snr}"
    assert abs(offset) < 0.1, f"pycbc_inspiral_fir's loudest trigger is off by {offset} s"
    return lambda: [call() for call in calls]
