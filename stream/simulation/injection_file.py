"""Reading injections from PyCBC's HDF5 files and from LIGO_LW `sim_inspiral` tables.

The parameters have PyCBC's meanings and defaults, so a file gives the strain that PyCBC injects.
Only the taper below `f_lower` of the TaylorF2 and ROM approximants can differ.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.sax import SAXException

import h5py
import lal
import lalsimulation
import numpy as np
from igwn_ligolw import ligolw, lsctables
from igwn_ligolw.utils import load_filename

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.simulation.injections import Injection

_SIM_INSPIRAL_NAMES = {"waveform": "approximant", "longitude": "ra", "latitude": "dec"}
_TAPERS = {
    name: getattr(lalsimulation, f"SIM_INSPIRAL_TAPER_{name}")
    for name in ("NONE", "START", "END", "STARTEND")
}

_FREQUENCY_DOMAIN_MODELS = {
    *("TaylorF2", "TaylorF2Ecc", "SpinTaylorF2", "IMRPhenomC", "IMRPhenomD", "IMRPhenomD_NRTidal"),
    *("IMRPhenomPv2", "IMRPhenomPv2_NRTidal", "IMRPhenomHM", "IMRPhenomPv3HM"),
    *("IMRPhenomXHM", "IMRPhenomXPHM"),
}
"""PyCBC transforms these and the ROMs itself, and LAL's own transform gives other phases."""

_POST_MERGER_SECONDS = 5

_LAL_PARAMETER_SETTERS = {
    "phase_order": (-1, lalsimulation.SimInspiralWaveformParamsInsertPNPhaseOrder),
    "amplitude_order": (-1, lalsimulation.SimInspiralWaveformParamsInsertPNAmplitudeOrder),
    "lambda1": (0.0, lalsimulation.SimInspiralWaveformParamsInsertTidalLambda1),
    "lambda2": (0.0, lalsimulation.SimInspiralWaveformParamsInsertTidalLambda2),
}
"""Each parameter's default, and the function that puts another value in a LAL dictionary."""

_UNSUPPORTED_DEFAULTS = {
    "spin_order": -1,
    "tidal_order": -1,
    "eccentricity_order": -1,
    "taper_method": "lal",
    "detector_projection_method": "lal",
}
_UNSUPPORTED_PREFIXES = (
    *("mode_array", "numrel_data", "frame_axis", "modes_choice", "side_bands"),
    *("dchi", "dalpha", "dbeta", "dquad_mon", "lambda_octu", "quadfmode", "octufmode"),
    *("spin1_", "spin2_"),
)
"""These would change the waveform, so they are rejected unless they are zero or empty."""


@dataclass(frozen=True, kw_only=True)
class FileInjection(Injection):
    """An injection whose amplitude is set by its luminosity `distance` in Mpc.

    `project` returns the strain at that distance, to be added as it is. `snr` is NaN.
    Frequencies are in Hz, and `taper` is one of LAL's SIM_INSPIRAL_TAPER values.
    """

    snr: float = math.nan
    distance: float
    f_lower: float
    f_ref: float = 0.0
    f_final: float = 0.0
    long_asc_nodes: float = 0.0
    eccentricity: float = 0.0
    mean_per_ano: float = 0.0
    taper: int = lalsimulation.SIM_INSPIRAL_TAPER_NONE
    lal_parameters: Mapping[str, float] = field(default_factory=dict)

    def compute_polarizations(self, rate: int) -> tuple[Any, Any]:
        """Return plus and cross as LAL series at `rate` Hz, with the merger at time 0."""
        options = lal.CreateDict()
        for name, value in self.lal_parameters.items():
            _LAL_PARAMETER_SETTERS[name][1](options, value)
        arguments = (
            *(self.mass1 * lal.MSUN_SI, self.mass2 * lal.MSUN_SI, *self.spin1, *self.spin2),
            *(self.distance * 1e6 * lal.PC_SI, self.inclination, self.phase),
            *(self.long_asc_nodes, self.eccentricity, self.mean_per_ano),
        )
        model = options, lalsimulation.GetApproximantFromString(self.model)
        try:
            if self.model in _FREQUENCY_DOMAIN_MODELS or self.model.endswith("_ROM"):
                polarizations = self._transform_from_frequency_domain(arguments, model, rate)
            else:
                polarizations = lalsimulation.SimInspiralChooseTDWaveform(
                    *arguments, 1 / rate, self.f_lower, self.f_ref, *model
                )
        except RuntimeError as error:
            raise InputError(
                f"LALSimulation cannot generate the {self.model} injection at GPS {self.gps:.3f} "
                f"from f_lower {self.f_lower:g} Hz at {rate} Hz: {error}"
            ) from error
        for series in polarizations if self.taper else ():
            lalsimulation.SimInspiralREAL8WaveTaper(series.data, self.taper)
        return tuple(polarizations)

    def _compute_duration(self, frequency: float) -> float:
        """Return the approximate seconds from when the highest mode is at `frequency` Hz."""
        if self.model.endswith(("HM", "HM_ROM")):
            frequency /= 2
        # IMRPhenomD's estimate overflows at high masses, so it is scaled from a total mass of 70.
        scale = (self.mass1 + self.mass2) / 70
        masses = self.mass1 / scale * lal.MSUN_SI, self.mass2 / scale * lal.MSUN_SI
        spins = self.spin1[2], self.spin2[2]
        duration = lalsimulation.SimIMRPhenomDChirpTime(*masses, *spins, frequency * scale)
        return 1.1 * scale * duration

    def _transform_from_frequency_domain(
        self, arguments: tuple[float, ...], model: tuple[Any, int], rate: int
    ) -> list[Any]:
        """Follow PyCBC's `get_td_waveform_from_fd`: start earlier, and taper up to `f_lower`."""
        f_start = self.f_lower
        duration = min_duration = self._compute_duration(f_start)
        while duration < 1.5 * min_duration:
            duration, f_start = self._compute_duration(f_start), 0.99 * f_start
        padded_duration = 1.5 * (max(duration, 0) + 0.1 + _POST_MERGER_SECONDS)
        sample_count = 2 ** math.ceil(math.log2(int(padded_duration * rate)))
        delta_f, frequencies = rate / sample_count, np.fft.rfftfreq(sample_count, 1 / rate)
        first_bin, ramp_length = int(f_start / delta_f), int((self.f_lower - f_start) / delta_f)
        gains = rate * np.exp(2j * np.pi * frequencies * _POST_MERGER_SECONDS)
        gains[:first_bin] = 0
        gains[first_bin:][:ramp_length] *= np.kaiser(2 * ramp_length + 1, 8)[:ramp_length]
        epoch, polarizations = _POST_MERGER_SECONDS - 1 / delta_f, []
        for spectrum in lalsimulation.SimInspiralChooseFDWaveform(
            *arguments, delta_f, f_start, self.f_final, self.f_ref or self.f_lower, *model
        ):
            values = spectrum.data.data[: len(gains)]
            series = lal.CreateREAL8TimeSeries("", epoch, 0, 1 / rate, lal.StrainUnit, sample_count)
            series.data.data = np.fft.irfft(values * gains[: len(values)], sample_count)
            polarizations.append(series)
        return polarizations


def read_injection_file(path: Path) -> list[FileInjection]:
    """Return the injections of a PyCBC HDF5 file or a LIGO_LW XML file, in the file's order.

    Masses are in the detector frame. Raise InputError if the file is empty or corrupt, or if a
    row has a missing, invalid or unsupported parameter.
    """
    try:
        rows = list(_read_hdf5_rows(path) if h5py.is_hdf5(path) else _read_xml_rows(path))
    except (OSError, EOFError, KeyError, ValueError, SAXException, ligolw.ElementError) as error:
        raise InputError(
            f"{path} is not a readable PyCBC HDF5 or LIGO_LW sim_inspiral injection file: {error}"
        ) from error
    if not rows:
        raise InputError(f"{path} contains no injections")
    injections = []
    for index, row in enumerate(rows):
        try:
            injections.append(_build_injection(row))
        except ValueError as error:
            raise InputError(f"{path}, row {index}: {error}") from error
    return injections


def _read_hdf5_rows(path: Path) -> Iterator[dict[str, Any]]:
    with h5py.File(path) as file:
        if (injection_type := _decode(file.attrs.get("injtype", "cbc"))) != "cbc":
            raise ValueError(f"injtype is {injection_type}, but only cbc is supported")
        columns = {name: item[()] for name, item in file.items() if isinstance(item, h5py.Dataset)}
        static_names = map(_decode, file.attrs.get("static_args", ()))
        static_values = {name: _decode(file.attrs[name]) for name in static_names}
    if len(lengths := {np.size(column) for column in columns.values()}) > 1:
        raise ValueError(f"its datasets have different lengths, {sorted(lengths)}")
    # A file with only static parameters holds one injection.
    for values in zip(*map(np.ravel, columns.values()), strict=True) if columns else [()]:
        yield dict(zip(columns, map(_decode, values), strict=True)) | static_values


def _read_xml_rows(path: Path) -> Iterator[dict[str, Any]]:
    table = lsctables.SimInspiralTable.get_table(load_filename(str(path)))
    for row in table:
        values = {
            _SIM_INSPIRAL_NAMES.get(name, name): getattr(row, name)
            for name in table.columnnames
            if getattr(row, name) is not None
        }
        if "geocent_end_time" in values:
            values["tc"] = row.geocent_end_time + 1e-9 * values.get("geocent_end_time_ns", 0)
        yield values


def _decode(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


def _build_injection(row: Mapping[str, Any]) -> FileInjection:
    def get_number(name: str, default: float | None = None, is_positive: bool = False) -> float:
        if (value := row.get(name, default)) is None:
            raise ValueError(f"{name} is missing")
        if not math.isfinite(value := float(value)) or (is_positive and value <= 0):
            raise ValueError(f"{name} must be finite{' and positive' * is_positive}, not {value}")
        return value

    def get_spin(name: str) -> tuple[float, float, float]:
        x, y, z = (get_number(name + axis, 0) for axis in "xyz")
        if math.hypot(x, y, z) > 1:
            raise ValueError(f"{name} has a magnitude of {math.hypot(x, y, z):g}, which exceeds 1")
        return x, y, z

    _check_supported(row)
    approximant, phase_order = _parse_approximant(row.get("approximant"))
    taper_name = str(row.get("taper") or "NONE").upper().removeprefix("TAPER_")
    if (taper := _TAPERS.get(taper_name)) is None:
        raise ValueError(f"taper {row['taper']} is none of TAPER_{', TAPER_'.join(_TAPERS)}")
    row = {"phase_order": phase_order, **row}
    return FileInjection(
        gps=get_number("tc", is_positive=True),
        mass1=get_number("mass1", is_positive=True),
        mass2=get_number("mass2", is_positive=True),
        distance=get_number("distance", is_positive=True),
        f_lower=get_number("f_lower", is_positive=True),
        spin1=get_spin("spin1"),
        spin2=get_spin("spin2"),
        right_ascension=get_number("ra"),
        declination=get_number("dec"),
        polarization=get_number("polarization"),
        inclination=get_number("inclination", 0),
        phase=get_number("coa_phase", 0),
        f_ref=get_number("f_ref", 0),
        f_final=get_number("f_final", 0),
        long_asc_nodes=get_number("long_asc_nodes", 0),
        eccentricity=get_number("eccentricity", 0),
        mean_per_ano=get_number("mean_per_ano", 0),
        model=approximant,
        taper=taper,
        lal_parameters={
            name: type(default)(value)
            for name, (default, _) in _LAL_PARAMETER_SETTERS.items()
            if (value := get_number(name, default)) != default
        },
    )


def _check_supported(row: Mapping[str, Any]) -> None:
    """Reject a parameter that would be ignored here but would change the waveform."""
    for name, value in row.items():
        if name in _UNSUPPORTED_DEFAULTS:
            is_default = value == _UNSUPPORTED_DEFAULTS[name]
        else:
            is_default = not (name.startswith(_UNSUPPORTED_PREFIXES) and np.any(value))
        if not is_default:
            raise ValueError(f"{name} = {value} is not supported")


def _parse_approximant(text: Any) -> tuple[str, int]:
    """Split a name such as "TaylorT4threePointFivePN" into the approximant and the phase order."""
    if not text:
        raise ValueError("approximant is missing")
    try:
        approximant = lalsimulation.GetApproximantFromString(str(text))
    except RuntimeError:
        raise ValueError(f"approximant {text} is not in LALSimulation") from None
    name = lalsimulation.GetStringFromApproximant(approximant)
    return name, lalsimulation.GetOrderFromString(str(text)) if str(text).endswith("PN") else -1
