"""The Typer application with all commands."""

from chirpwatch.stream.cli.console import create_app
from chirpwatch.stream.cli.demo import demo
from chirpwatch.stream.cli.estimate import estimate
from chirpwatch.stream.cli.gracedb import gracedb
from chirpwatch.stream.cli.replay import replay
from chirpwatch.stream.cli.report import report
from chirpwatch.stream.cli.run import run
from chirpwatch.stream.cli.search import search

app = create_app("Detect black-hole mergers in LIGO strain, and estimate their eccentricity.")
for command in (demo, run, replay, search, estimate, report, gracedb):
    app.command()(command)
