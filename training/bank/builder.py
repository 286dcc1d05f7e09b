"""Building the template bank: its templates, their priors, and the coarse bank's neighborhoods."""

from collections.abc import Callable

import numpy as np

from chirpwatch.kernels.conversions import compute_chirp_mass
from chirpwatch.kernels.fd_waveforms import compute_lead_times
from chirpwatch.stream.core.geometry import MAX_TEMPLATE_SECONDS
from chirpwatch.stream.search.template_bank import TemplateBank
from chirpwatch.training.bank import circular
from chirpwatch.training.bank.eccentric import EccentricLibrary, EccentricTemplate
from chirpwatch.training.bank.placement import StochasticBank
from chirpwatch.training.bank.sky_samples import draw_sky_samples
from chirpwatch.training.recipe import BankRecipe, EccentricRecipe

_PSEUDOCOUNT = 0.2
_PRIOR_EXPONENT = 0.8
"""The reference population is uncertain and has no precession, so its prior is tempered."""

_PRIOR_DRAWS_PER_WAVEFORM = 3
_ECCENTRIC_COMPARISON_COUNT = 640


def _place_circular_templates(recipe: BankRecipe, seed: int) -> np.ndarray:
    """Return mass1, mass2, spin1z and spin2z (n, 4)."""
    bank, templates = StochasticBank(recipe.curve), []
    for parameters in circular.draw_parameters(recipe, recipe.proposals, [seed, 0]):
        if bank.add_if_uncovered(circular.compute_waveform(parameters), recipe.match):
            templates.append(parameters)
    return np.array(templates)


def _place_eccentric_templates(
    bank: StochasticBank, library: EccentricLibrary, recipe: EccentricRecipe, seed: int
) -> list[EccentricTemplate]:
    """Accept up to `recipe.orbits` waveforms, and then propose those at other total masses."""
    rng = np.random.default_rng([seed, 3])
    templates: list[EccentricTemplate] = []
    bank.comparison_count = _ECCENTRIC_COMPARISON_COUNT

    def propose_template(template: EccentricTemplate) -> None:
        if bank.add_if_uncovered(library.compute_waveform(template), recipe.match):
            templates.append(template)

    for template in library.draw_templates(rng):
        if len(templates) < recipe.orbits:
            propose_template(template)
    indices = np.tile([template.waveform_index for template in templates], recipe.trials - 1)
    for template in library.draw_templates(rng, indices):
        propose_template(template)
    return templates


def _compute_prior_counts(
    bank: StochasticBank, recipe: BankRecipe, library: EccentricLibrary | None, seed: int
) -> np.ndarray:
    """Return the weighted number of the prior's binaries that each template recovers."""
    binaries = list(circular.draw_parameters(recipe, recipe.prior, [seed, 1]))
    waveforms, weights = list(map(circular.compute_waveform, binaries)), np.ones(len(binaries))
    if library and recipe.eccentric:
        chirp_masses = np.array([compute_chirp_mass(*binary[:2]) for binary in binaries])
        is_in_range = chirp_masses == chirp_masses.clip(*recipe.eccentric.population.chirp_mass)
        eccentric_fractions = recipe.eccentric.share * is_in_range
        rng = np.random.default_rng([seed, 4])
        batches = [library.draw_templates(rng) for _ in range(_PRIOR_DRAWS_PER_WAVEFORM)]
        draws = [template for batch in batches for template in batch]
        waveforms += map(library.compute_waveform, draws)
        # Dynamical encounters give a thermal distribution, with a density proportional to e.
        densities = library.compute_eccentricities(draws)
        eccentric_weights = densities * eccentric_fractions.sum() / densities.sum()
        weights = np.append(weights - eccentric_fractions, eccentric_weights)
    counts = np.full(len(bank.waveforms), _PSEUDOCOUNT)
    for waveform, weight in zip(waveforms, weights, strict=True):
        template_ids, probabilities = bank.compute_recovery_probabilities(waveform)
        counts[template_ids] += weight * probabilities
    return counts


def build_bank(recipe: BankRecipe, seed: int, on_stage: Callable[[str], None]) -> TemplateBank:
    """Return the bank that `recipe` describes. `on_stage` is called with each stage's name."""
    bank, library, eccentric_fields = StochasticBank(recipe.curve), None, {}
    if recipe.eccentric:
        on_stage("Generating eccentric waveforms")
        library = EccentricLibrary(recipe.eccentric.population, [seed, 5])
    on_stage("Placing circular templates")
    parameters = _place_circular_templates(recipe, seed)
    amplitudes, phases = np.array(list(map(circular.compute_knots, parameters))).swapaxes(0, 1)
    durations = np.minimum(compute_lead_times(phases)[:, 2], MAX_TEMPLATE_SECONDS)
    order = np.argsort(durations, kind="stable")
    parameters, durations = parameters[order], durations[order]
    for row in parameters:
        bank.add_template(circular.compute_waveform(row))
    if library and recipe.eccentric:
        on_stage("Placing eccentric templates")
        templates = _place_eccentric_templates(bank, library, recipe.eccentric, seed)
        eccentric_fields = library.build_bank_fields(templates)
        parameters = np.concatenate([parameters, eccentric_fields.pop("parameters")])
        durations = np.append(durations, eccentric_fields.pop("durations"))
    on_stage("Computing template priors")
    counts = _compute_prior_counts(bank, recipe, library, seed)
    weights = counts**_PRIOR_EXPONENT
    on_stage("Selecting the coarse bank")
    return TemplateBank(
        parameters=parameters.astype(np.float32),
        amplitudes=amplitudes[order].astype(np.float16),
        phases=phases[order].astype(np.float32),
        durations=durations.astype(np.float32),
        log_priors=np.log(weights / weights.sum()).astype(np.float32),
        neighbor_template_ids=bank.select_coarse_bank(counts, recipe.scout_match).astype(np.int32),
        sky_samples=draw_sky_samples(np.random.default_rng([seed, 2])),
        **eccentric_fields,
    )
