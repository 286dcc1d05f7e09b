"""Measure FFTW's plans for the search's long transforms, and replace those in the package.

Run it on a quiet machine after an upgrade of pyFFTW, since wisdom holds for one build of FFTW.
"""

import pyfftw
from pyfftw import builders

from chirpwatch.kernels.fft import WISDOM_PATH

LENGTHS = {"ifft": [8192], "fft": [4096, 16384], "rfft": [32768], "irfft": [16384]}


def main():
    for kind, lengths in LENGTHS.items():
        for length in lengths:
            size = length // 2 + 1 if kind == "irfft" else length
            row = pyfftw.empty_aligned((1, size), "float32" if kind == "rfft" else "complex64")
            getattr(builders, kind)(row, planner_effort="FFTW_PATIENT", threads=1)
    _, single_precision, _ = pyfftw.export_wisdom()
    WISDOM_PATH.write_bytes(single_precision)


if __name__ == "__main__":
    main()
