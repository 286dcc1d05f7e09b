"""Write the stored-format fixtures. Run this against a checkout of commit dd7fb74 only.

    PYTHONPATH=CHECKOUT/tests python tests/compatibility/generate_fixtures.py OUTPUT_DIRECTORY

`chirpwatch` must be installed from that checkout with the train and eob extras, and the Kafka
broker needs Java and Maven. The TOML files in fixtures/ are inputs. Files that are mostly zeros or
repeats go into compressed.tar.xz. The checkpoint holds wall-clock times, so it differs each run.

The committed fixtures stand for files that users keep: never regenerate them to make a test pass.
"""

import json
import shutil
import subprocess
import sys
import tarfile
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from broker import running_broker
from broker.runs import START, Sites, kafka_options
from broker.strain import write_gwosc

from chirpwatch.models import WEIGHTS
from chirpwatch.models.networks import Fitted, build_network
from chirpwatch.stream import background
from chirpwatch.stream.cli import app
from chirpwatch.stream.simulation import Merger, simulate
from chirpwatch.training.campaign.recipe import Campaign
from chirpwatch.training.evaluation import metrics_file
from chirpwatch.training.export import export
from chirpwatch.training.fit import weights_file
from chirpwatch.training.recipe import Recipe
from chirpwatch.training.workspace import Workspace

INPUT_DIRECTORY = Path(__file__).resolve().parent / "fixtures"
SAMPLE_RATE = 1024
SEARCH_OPTIONS = ["--bank=bank.npz", "--max-far=0.001"]
CHUNK_START = START // 1024 * 1024


def run_command(*arguments):
    with suppress(SystemExit):
        app([*map(str, arguments)], standalone_mode=False)


def simulate_segment(start, duration, merger_offset, seed):
    merger = Merger(start + merger_offset, 36, 29, snr=16)
    return simulate(start, duration, [merger], SAMPLE_RATE, seed)


def write_segment(directory, start, duration, merger_offset, seed):
    directory.mkdir(exist_ok=True)
    for detector, strain in simulate_segment(start, duration, merger_offset, seed).items():
        write_gwosc(directory, detector, start, strain, SAMPLE_RATE)


def write_bank():
    recipe = f"--recipe={INPUT_DIRECTORY / 'recipe.toml'}"
    command = [sys.executable, "-m", "chirpwatch.training", "bank", recipe, "--output=bank.npz"]
    subprocess.run(command, check=True)


def write_records_and_background():
    write_segment(Path("strain"), START, 100, 70.4, seed=1)
    options = "--output=records.jsonl", "--background=background.npz"
    # A small capacity fills the histogram, which otherwise takes hours of data.
    with patch.object(background, "CAPACITY", 40):
        run_command("search", "strain", *SEARCH_OPTIONS, *options)


def write_search_part():
    """Keep the first chunk's file: that is what an interrupted search leaves."""
    write_segment(Path("long-strain"), CHUNK_START + 100, 80, 60.4, seed=2)
    write_segment(Path("long-strain"), CHUNK_START + 1200, 60, 40.4, seed=3)
    with patch("chirpwatch.stream.commands.search.shutil"):
        run_command("search", "long-strain", *SEARCH_OPTIONS, "--output=uninterrupted.jsonl")
    first_part = min(Path(".uninterrupted.jsonl.chirpwatch-parts").glob("*/*.npz"))
    Path("parts").mkdir()
    shutil.copy(first_part, "parts")


def write_checkpoint():
    topics, strains = {"H1": "h1", "L1": "l1"}, simulate_segment(START, 330, 70.4, seed=4)
    with running_broker() as broker, Sites(broker.address, topics, strains, SAMPLE_RATE) as sites:
        sites.send(range(330))
        run_command(
            "run",
            *kafka_options(broker.address, topics),
            *SEARCH_OPTIONS,
            "--channel=H1=GDS-CALIB_STRAIN",
            "--output=live.jsonl",
            "--state=state",
            "--idle-timeout=2",
            "--listen=127.0.0.1:0",
        )
    shutil.copy("state/checkpoint.npz", ".")


def write_models():
    """Export the real architectures with periodic weights, which compress to a few kilobytes."""
    workspace = Workspace(Path("training"), Recipe.load(str(INPUT_DIRECTORY / "recipe.toml")))
    workspace.folder.mkdir()
    for name, shipped_name in {"screen": "edat", "estimator": "eanet"}.items():
        torch.manual_seed(0)
        design = workspace.recipe.models[name].design
        network = build_network(design).eval()
        with torch.no_grad():
            for parameter in network.parameters():
                period = parameter.detach().numpy().ravel()[:13].copy()
                parameter.copy_(torch.from_numpy(np.resize(period, parameter.shape)))
        Fitted(design, network, {"hardware": "untrained"}).save(weights_file(workspace, name))
        metrics = json.loads((WEIGHTS / f"{shipped_name}.json").read_text())["metrics"]
        metrics_file(workspace, name).write_text(json.dumps(metrics))
        export(workspace, name, Path("models"))


def write_recipe_dumps(output_directory):
    for name, model in {"recipe": Recipe, "campaign": Campaign}.items():
        values = model.load(str(INPUT_DIRECTORY / f"{name}.toml")).model_dump(mode="json")
        (output_directory / f"{name}.expected.json").write_text(json.dumps(values, indent=1) + "\n")


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    output_directory = Path(sys.argv[1]).resolve()
    output_directory.mkdir(exist_ok=True)
    write_recipe_dumps(output_directory)
    with TemporaryDirectory() as temporary_directory, chdir(temporary_directory):
        write_bank()
        write_records_and_background()
        write_search_part()
        write_checkpoint()
        write_models()
        for name in ("bank.npz", "records.jsonl", "uninterrupted.jsonl"):
            shutil.copy(name, output_directory)
        for name in ("records.jsonl.evidence", "parts"):
            shutil.copytree(name, output_directory / name, dirs_exist_ok=True)
        with tarfile.open(output_directory / "compressed.tar.xz", "w:xz") as archive:
            for name in ("background.npz", "checkpoint.npz", "models"):
                archive.add(name, filter=remove_owner)


if __name__ == "__main__":
    main()
