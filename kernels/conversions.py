"""Conversions between the parameters of a binary."""

SOLAR_MASS_SECONDS = 4.925490947641267e-6
MEGAPARSEC_SECONDS = 1.0292712505433899e14


def compute_chirp_mass(mass1: float, mass2: float) -> float:
    """Return the chirp mass, in the unit of `mass1` and `mass2`. Arrays are accepted too."""
    return (mass1 * mass2) ** 0.6 / (mass1 + mass2) ** 0.2
