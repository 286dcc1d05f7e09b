"""The `estimate` command."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from chirpwatch.kernels.storage import open_atomic
from chirpwatch.stream.cli import options
from chirpwatch.stream.cli.console import make_progress_bar, messages
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import parse_gps_time
from chirpwatch.stream.estimation.event_strain import EventStrain
from chirpwatch.stream.offline.archive_search import analyze_event
from chirpwatch.stream.offline.search_interval import SearchInterval
from chirpwatch.stream.outputs.formatting import format_line
from chirpwatch.stream.outputs.record_file import check_writable, is_stream, write_records
from chirpwatch.stream.posterior.event_sampling import check_exact_is_available, sample_event
from chirpwatch.stream.posterior.samples_file import SUFFIXES, SamplesFile
from chirpwatch.stream.records import Estimate
from chirpwatch.stream.settings import DEFAULTS, Settings
from chirpwatch.stream.sources.archive.archive import Archive

logger = logging.getLogger(__name__)

_SUMMARIZED_PARAMETERS = (
    *("chirp_mass", "chirp_mass_source", "mass_ratio", "chi_eff"),
    *("eccentricity", "eccentricity_10hz", "luminosity_distance"),
)


def _check_samples_path(path: Path, output: Path | None, overwrite: bool) -> None:
    check_writable(path, overwrite)
    if path.suffix not in SUFFIXES or is_stream(path):
        raise InputError(f"--samples {path}: specify a regular file that ends in .h5 or .hdf5")
    if output and output.resolve() == path.resolve():
        raise InputError("--output and --samples name the same file")


def _sample_with_progress(
    event: EventStrain, record: Estimate, is_exact: bool, jobs: int
) -> SamplesFile:
    with make_progress_bar() as bar:
        task = bar.add_task("Sampling", total=None)

        def show_progress(completed: int, total: int) -> None:
            bar.update(task, description="Reweighting", completed=completed, total=total)

        return sample_event(event, record, is_exact, jobs, show_progress)


def _print_summary(samples: SamplesFile, is_exact: bool) -> None:
    metadata, sample_count = samples.metadata, len(samples.eccentric["chirp_mass"])
    lines = [f"{name}: {samples.format_parameter(name)}" for name in _SUMMARIZED_PARAMETERS]
    lines += samples.format_evidence()
    if is_exact:
        lines.append(f"Sample efficiency: {metadata['effective_sample_size'] / sample_count:.1%}")
    title = f"{sample_count:,} samples from {metadata['IFOs']} with {metadata['approximant']}"
    messages.print(f"{title}, for an eccentric orbit (90% bounds):", *lines, sep="\n  ")


def estimate(
    files: options.FilesUnlessEvent = None,
    event: options.Event = None,
    gps: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="The merger's GPS or UTC time, to within 0.2 s."),
    ] = None,
    output: options.Output = None,
    samples: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.h5", help="A file for posterior samples, which PESummary reads."
        ),
    ] = None,
    exact: Annotated[
        bool,
        typer.Option("--exact", help="Reweight the samples with SEOBNRv5EHM. It takes minutes."),
    ] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Processes for --exact.")] = 1,
    overwrite: options.Overwrite = False,
    channel: options.Channels = None,
    estimator: options.Estimator = DEFAULTS.estimator,
    bank: options.BankFile = DEFAULTS.bank,
    device: options.DeviceName = DEFAULTS.device,
    runtime: options.RuntimeName = DEFAULTS.runtime,
    config: options.Config = None,
) -> None:
    """Estimate the parameters of one merger, print its record, and sample its posterior."""
    check_writable(output, overwrite)
    if samples:
        _check_samples_path(samples, output, overwrite)
    if exact:
        check_exact_is_available()
    time, files = options.resolve_input_files(files, event)
    if gps is not None:
        time = parse_gps_time("--gps", gps)
    if time is None:
        raise typer.BadParameter("specify the merger's time with --gps TIME")
    channels = options.parse_detector_assignments("--channel", channel)
    archive = Archive(
        files, channels, include_snr_only=True, gps_range=SearchInterval(time, time).padded
    )
    options.check_not_input(output, [*files, *archive.paths])
    options.check_not_input(samples, [*files, *archive.paths], "--samples")
    settings = Settings(estimator=estimator, bank=bank, device=device, runtime=runtime)
    record, event_strain = analyze_event(archive, time, settings)
    messages.print(format_line(record))
    print(record.to_json(), flush=True)
    write_records([record], output, overwrite)
    if samples or exact:
        samples_file = _sample_with_progress(event_strain, record, exact, jobs)
        _print_summary(samples_file, exact)
        if samples:
            # Another process may have created the file during the reweighting.
            check_writable(samples, overwrite)
            with open_atomic(samples.resolve()) as file:
                file.write(samples_file.to_bytes())
            logger.info("Wrote the samples to %s", samples)
