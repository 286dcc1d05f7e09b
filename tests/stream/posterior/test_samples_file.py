import json
import os
import subprocess
from dataclasses import replace

import h5py
import numpy as np
import pytest

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.posterior.samples_file import SamplesFile, compute_strain_hash
from support.requirements import skip_or_fail
from support.synthetic_samples import make_event, make_samples

READ_WITH_PESUMMARY = """
import json, sys
from pesummary.gw.conversions import convert
from pesummary.io import read

result = read(sys.argv[1])
samples = result.samples_dict["eccentric"]
names = "chirp_mass", "mass_ratio", "spin_1z", "spin_2z", "luminosity_distance"
metadata = result.extra_kwargs[0]["meta_data"]
converted = convert({name: samples[name] for name in names}, cosmology=metadata["cosmology"])
summary = {
    "labels": result.labels,
    "approximants": result.approximant,
    "metadata": metadata,
    "priors": result.priors["analytic"]["eccentric"],
    "samples": {name: values.tolist() for name, values in samples.items()},
    "converted": {name: values.tolist() for name, values in converted.items()},
}
print(json.dumps(summary))
"""


@pytest.fixture
def samples_file():
    event_strain, estimate = make_event()
    samples = replace(make_samples(200), flags=["few_effective_samples"])
    estimate = estimate.model_copy(update={"flags": ["cbc_cat2"]})
    return SamplesFile.from_samples(samples, event_strain, estimate)


@pytest.fixture
def samples_path(samples_file, tmp_path):
    (path := tmp_path / "posterior.h5").write_bytes(samples_file.to_bytes())
    return path


def test_file_keeps_both_orbits_and_metadata(samples_file, samples_path):
    loaded, (event_strain, _) = SamplesFile.load(samples_path), make_event()
    np.testing.assert_equal(vars(loaded), vars(samples_file))
    assert (len(loaded.eccentric["chirp_mass_source"]), len(loaded.circular["chi_eff"])) == (
        200,
        50,
    )
    assert loaded.metadata["flags"] == "cbc_cat2 few_effective_samples"
    assert loaded.metadata["strain_hash"] == compute_strain_hash(event_strain)
    assert loaded.metadata["strain_hash"] != compute_strain_hash(
        event_strain.select_detectors(["H1"])
    )


def test_pesummary_reads_file_and_derives_same_parameters(samples_file, samples_path):
    # PESummary requires older releases of NumPy and Matplotlib, so it has its own environment.
    python = os.environ.get("CHIRPWATCH_PESUMMARY_PYTHON") or skip_or_fail(
        "set CHIRPWATCH_PESUMMARY_PYTHON to an interpreter that has pesummary"
    )
    output = subprocess.check_output([python, "-I", "-c", READ_WITH_PESUMMARY, samples_path])
    summary = json.loads(output.splitlines()[-1])
    assert summary["labels"] == ["eccentric", "circular"]
    assert summary["approximants"] == ["synthetic"] * 2
    assert summary["metadata"].items() >= samples_file.metadata.items()
    assert summary["priors"]["mass_ratio"] == "uniform from 0.2 to 1"
    np.testing.assert_equal(summary["samples"], samples_file.eccentric)
    for name in ("mass_1", "mass_2_source", "chirp_mass_source", "redshift", "chi_eff"):
        assert samples_file.eccentric[name] == pytest.approx(summary["converted"][name], rel=1e-4)


def test_eccentricity_is_an_upper_limit_unless_odds_are_high(samples_file):
    values = samples_file.eccentric["eccentricity"]
    assert samples_file.format_parameter("eccentricity") == f"< {np.quantile(values, 0.9):.2f}"
    samples_file.metadata["log_bayes_factor_eccentric"] = 3.0
    assert samples_file.format_parameter("eccentricity").startswith(f"{np.median(values):.2f} (")


def test_other_file_is_rejected(samples_path):
    h5py.File(samples_path, "w").close()
    with pytest.raises(InputError, match="not a valid samples file"):
        SamplesFile.load(samples_path)
    samples_path.write_text("text")
    with pytest.raises(InputError, match="not a valid samples file"):
        SamplesFile.load(samples_path)
