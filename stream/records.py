"""The published records. docs/records.schema.json is generated from these classes."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter


class _FrozenModel(BaseModel):
    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, serialize_by_alias=True
    )


def _require_constants(schema: dict[str, Any]) -> None:
    """Any other field with a default is optional, since earlier records of this version lack it."""
    schema["required"] = ["schema", "kind", *schema["required"]]


class _Record(_FrozenModel):
    model_config = ConfigDict(json_schema_extra=_require_constants)

    version: Literal[1] = Field(default=1, alias="schema")
    kind: str
    id: str
    """`CW` and the merger's GPS second. A trigger and its estimate share it."""
    gpstime: float
    """The merger time in the detector with the highest SNR."""
    ifos: list[str]
    """The detectors whose data the values are computed from."""
    snr: float
    """Network SNR."""
    flags: list[str]
    """Hardware-injection and data-quality flags and, in an estimate, the estimator's flags."""
    model_hash: str

    def to_json(self) -> str:
        """Return the record as one line of JSON, without a line break."""
        return self.model_dump_json()


class Template(_FrozenModel):
    """The best template, in the detector frame and in solar masses. It is not a measurement."""

    index: int
    mass1: float
    mass2: float
    spin1z: float
    spin2z: float
    chirp_mass: float
    eccentricity: float = 0.0
    """At 15 Hz."""


class Detection(_FrozenModel):
    """The best template's peak in one detector."""

    snr: float
    gpstime: float
    phase: float
    """Radians."""
    chi_square: float
    """Reduced: near 1 for a signal."""
    edat_score: float
    """The screen's log odds for the window."""
    flags: list[str]


class Trigger(_Record):
    """A candidate whose false-alarm rate is low enough to publish."""

    kind: Literal["trigger"] = "trigger"
    end_time: int
    end_time_ns: int
    utc: str | None = None
    """`gpstime` in ISO 8601, such as 2015-09-14T09:50:45.423Z."""
    detection_statistic: float
    """A log likelihood ratio. Values for one detector and for two are not comparable."""
    far: float
    """False alarms per second at least this significant, over all combinations of detectors."""
    far_method: Literal["counted", "extrapolated"] = "counted"
    """Whether `far` is counted in the run's background, or extrapolated from reference noise."""
    far_is_upper_limit: bool
    """True when no background event was as loud."""
    background_seconds: float
    significant: bool = False
    """True when `far` is at most 1 in 210 days."""
    p_astro: float | None = None
    """The probability of an astrophysical origin, for a stated population and merger rate."""
    supersedes: str | None = None
    """The id of an earlier trigger that was a part of this merger's signal. Only `run` sets it."""
    reweighted_snr: float
    """Network SNR, reweighted by each detector's chi-square."""
    template: Template
    detectors: dict[str, Detection]
    """The detectors of `ifos`, and Virgo if its data had arrived."""
    settings_hash: str
    latency: float
    """Seconds of data after the merger that the trigger needed."""


class Interval(_FrozenModel):
    """The posterior's median, and a 90% credible interval."""

    median: float
    lower: float
    upper: float


class Estimate(_Record):
    """A flag gives the reason for values that are null, or that the estimator's domain limits."""

    kind: Literal["estimate"] = "estimate"
    chirp_mass: Interval | None
    """In the detector frame, in solar masses."""
    eccentricity: Interval | None
    """At `reference_frequency`, for a flat prior. While the odds against a circular orbit are under
    19, the interval runs from 0 to the 90% quantile."""
    log_odds_eccentric: float | None
    """The natural log of the Bayes factor of an eccentric orbit against a circular one."""
    log_odds_eccentric_by_detector: dict[str, float | None] = {}
    """The same from each detector alone: null where that detector alone gives no estimate."""
    reference_frequency: float
    """Hz, the orbit-averaged frequency of the (2,2) mode."""
    eccentricity_10hz: Interval | None = None
    """`eccentricity` evolved to 10 Hz."""
    max_eccentricity: float | None = None
    """Where the flat prior of `eccentricity` ends, at the median mass and spin."""
    mass_ratio: Interval | None = None
    """The lighter mass divided by the heavier one."""
    chi_eff: Interval | None = None
    """The mass-weighted mean of the spins along the orbital axis."""
    chirp_mass_source: Interval | None = None
    """In the source frame, in solar masses, for the Planck 2015 cosmology."""
    luminosity_distance: Interval | None = None
    """Mpc, from the sky map."""
    sky_area_90: float | None = None
    """Square degrees of the sky map's 90% credible region."""

    @property
    def eccentricity_is_upper_limit(self) -> bool:
        """Whether `eccentricity.upper` is a 90% upper limit, and not the end of an interval."""
        # An estimator without odds gives central intervals, which it may clip at zero.
        has_odds = self.log_odds_eccentric is not None
        return has_odds and self.eccentricity is not None and self.eccentricity.lower == 0


Record = Trigger | Estimate
_ADAPTER: TypeAdapter[Record] = TypeAdapter(Annotated[Record, Field(discriminator="kind")])


def parse_record(text: str | bytes) -> Record:
    """Return the record in JSON `text`. Raise pydantic's ValidationError if it is not valid."""
    return _ADAPTER.validate_json(text)


def build_json_schema() -> dict[str, Any]:
    """Return the JSON Schema of the records."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | _ADAPTER.json_schema(mode="serialization")
