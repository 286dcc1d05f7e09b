"""Settings files, training recipes and campaigns, each with every key of its first format."""

import json
from pathlib import Path

import typer.main

from chirpwatch.stream.cli.commands import app
from chirpwatch.training.campaign.recipe import Campaign
from chirpwatch.training.recipe import Recipe

EXPECTED_OPTIONS = {
    "files": ["strain"],
    "--event": "GW150914",
    "--start": "1400000000",
    "--end": "2024-05-17T17:00:00",
    "--gps": "1400000040.4",
    "--output": "triggers.jsonl",
    "--overwrite": True,
    "--max-far": 0.05,
    "--screen-threshold": -1.25,
    "--screen": "edat-paper",
    "--estimator": "eanet-paper",
    "--bank": "bank.npz",
    "--device": "auto",
    "--runtime": "onnx",
    "--background": "background.npz",
    "--jobs": 3,
    "--scheduler": "scheduler.example.org:8786",
    "--bootstrap-servers": "kafka1.example.org:9093,kafka2.example.org:9093",
    "--topic": ["H1=Live_LHO_Data", "L1=Live_LLO_Data"],
    "--frame-dir": ["H1=frames/H1", "L1=frames/L1"],
    "--channel": ["H1=GDS-CALIB_STRAIN"],
    "--output-topic": "triggers",
    "--status-topic": "status",
    "--gracedb": "uploads",
    "--rewind": 120,
    "--deadline": 2.5,
    "--idle-timeout": 30,
    "--state": "state",
    "--group": "search",
    "--listen": "127.0.0.1:8751",
    "--log-format": "json",
    "--speed": 4,
    "--tls": True,
    "--tls-ca": "authority.pem",
    "--tls-cert": "client.pem",
    "--tls-key": "client.key",
    "--tls-key-password-file": "key-password",
    "--sasl-user": "observer",
    "--sasl-password-file": "sasl-password",
    "--sasl-mechanism": "SCRAM-SHA-256",
    "records": "earlier.jsonl",
    "--page": "report.html",
    "--id": ["CW1400000040"],
    "--folder": "exported",
}


def test_stored_settings_set_options_of_every_command():
    group, checked_options = typer.main.get_command(app), set()
    for name in ("run", "replay", "search", "estimate", "report", "gracedb"):
        command, parent = group.commands[name], group.context_class(group)
        context = command.make_context(name, ["--config=settings.toml"], parent)
        values = {option.opts[0]: context.params[option.name] for option in command.params}
        values = json.loads(json.dumps(values, default=str))  # Paths become strings.
        for option in values.keys() & EXPECTED_OPTIONS.keys():
            assert values[option] == EXPECTED_OPTIONS[option], f"{name} {option}"
            checked_options.add(option)
    assert checked_options == EXPECTED_OPTIONS.keys()


# The whole dumps must match, since they key training checkpoints and cached campaign results.
def test_stored_recipe_loads_every_key():
    expected = json.loads(Path("recipe.expected.json").read_text())
    assert Recipe.load("recipe.toml").model_dump(mode="json") == expected


def test_stored_campaign_loads_every_key():
    expected = json.loads(Path("campaign.expected.json").read_text())
    assert Campaign.load("campaign.toml").model_dump(mode="json") == expected
