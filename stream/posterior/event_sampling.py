"""From an event's strain and estimate to its samples file."""

from collections.abc import Callable
from importlib.util import find_spec

from chirpwatch.stream.alerts.sampler_input import SamplerInput
from chirpwatch.stream.alerts.upstream_filter import list_corrected_strains
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.posterior.sampler import sample_posterior
from chirpwatch.stream.posterior.samples import merge_samples
from chirpwatch.stream.posterior.samples_file import SamplesFile
from chirpwatch.stream.records import Estimate


def check_exact_is_available() -> None:
    """Raise InputError if the extra that reweighting needs is not installed."""
    if find_spec("pyseobnr") is None:
        raise InputError("--exact needs pyseobnr: install chirpwatch[eob]")


def sample_event(
    event: EventStrain,
    estimate: Estimate,
    is_exact: bool = False,
    jobs: int = 1,
    on_progress: Callable[[int, int], None] | None = None,
) -> SamplesFile:
    """Return the posterior samples of `event`. Raise InputError if `estimate` has no chirp mass.

    With `is_exact`, they pass through `reweight_samples`, which takes `jobs` and `on_progress`.
    """
    if not (mass := estimate.chirp_mass):
        raise InputError(
            f"{estimate.id} has no posterior samples, since its estimate has no chirp mass"
            f" (flags: {', '.join(estimate.flags)})"
        )
    # After an upstream filter these are a zero-phase and a causal one, whose delays differ.
    parts = []
    for corrected in list_corrected_strains(event)[:2]:
        samples = sample_posterior(corrected, (mass.lower, mass.median, mass.upper))
        if is_exact:
            # Its imports take half a second, which every command would pay.
            from chirpwatch.stream.posterior.reweighting import reweight_samples

            samples = reweight_samples(corrected, samples, jobs, on_progress)
        parts.append(samples)
    return SamplesFile.from_samples(merge_samples(parts), event, estimate)


def sample_stored_input(data: bytes) -> bytes:
    """Return the contents of the samples file for the result of `SamplerInput.to_bytes`."""
    stored = SamplerInput.from_bytes(data)
    return sample_event(stored.event_strain, stored.estimate).to_bytes()
