"""Alerts from real processes, through a real broker."""

import base64
import json
import re
import subprocess
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import gwframe
import pytest
from gwframe.types import Compression

from chirpwatch.stream.core.gps_time import parse_gps_time
from chirpwatch.stream.messaging.kafka_clients import KafkaClientFactory
from chirpwatch.stream.online.frame_replay import iterate_site_frames
from chirpwatch.stream.outputs.event_data_store import EventDataStore
from chirpwatch.stream.posterior.samples_file import SamplesFile
from chirpwatch.stream.simulation.injections import Injection, simulate_strain
from chirpwatch.stream.sources.archive.archive import Archive
from chirpwatch.stream.sources.live.directory_source import DirectorySource
from chirpwatch.stream.sources.live.fragments import fragment_frame
from chirpwatch.stream.sources.live.frame_source import SourceConfig
from support.frame_producer import START_GPS, iterate_blocks, make_kafka_source, send_archive
from support.run_process import RunProcess, read_file_records, read_topic_records, wait_until
from support.strain_files import generate_noise, write_gwosc

ALERTS_PAGE = Path(__file__).parents[3] / "docs" / "alerts.md"
IDS = [f"CW{START_GPS + second}" for second in (20, 50)]


def get_current_gps():
    return parse_gps_time("now", datetime.now(UTC))


def summarize(notices):
    return [(notice["superevent_id"], notice["alert_type"]) for notice in notices]


def test_each_notice_arrives_once_through_kill_and_outage(
    broker_process, frames, tmp_path, output_path
):
    address, alert_directory = broker_process.address, tmp_path / "alerts"
    options = [*frames.options, f"--output={output_path}", f"--bootstrap-servers={address}"]
    options += ["--alert-topic=alerts", f"--alert-dir={alert_directory}"]
    expected = [(f"M{name}", kind) for name in IDS for kind in ("PRELIMINARY", "UPDATE")]
    frames.write(range(21))
    with RunProcess(tmp_path, *options) as run:
        run.wait_for_gps_time(21)
        run.wait_until(lambda: read_topic_records(address, "alerts"))
    assert summarize(read_topic_records(address, "alerts")) == expected[:1]

    frames.write(range(21, 40))
    with RunProcess(tmp_path, *options) as run:
        run.wait_until(lambda: len(read_topic_records(address, "alerts")) == 2)
        broker_process.stop()
        try:
            frames.write(range(40, 60))
            run.wait_until(lambda: len(read_file_records(output_path)) == 4)
            run.wait_until((alert_directory / IDS[1] / "alert.json").exists)
        finally:
            broker_process.start()
        run.wait_until(lambda: not run.fetch_heartbeat()["undelivered_records"])
        assert run.terminate() == 0

    notices = read_topic_records(address, "alerts")
    assert summarize(notices) == expected
    assert json.loads((alert_directory / IDS[1] / "alert.json").read_text()) == notices[-1]
    sky_map = (alert_directory / IDS[1] / "skymap.multiorder.fits").read_bytes()
    assert base64.b64decode(notices[-1]["event"]["skymap"]) == sky_map
    assert notices[0]["event"]["classification"]["BBH"] > 0.99
    assert notices[1]["event"]["properties"]["HasEccentricity"] < 0.2

    (code,) = re.findall(r"```python\n(.*?)```", ALERTS_PAGE.read_text(), re.S)
    command = [sys.executable, "-c", code, address]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as listener:
        try:
            wait_until(lambda: listener.poll() or (tmp_path / f"M{IDS[1]}.fits").exists())
            lines = [tuple(listener.stdout.readline().split()[:2]) for _ in expected]
        finally:
            listener.kill()
    assert lines == expected
    assert (tmp_path / f"M{IDS[1]}.fits").read_bytes() == sky_map


@pytest.mark.parametrize(
    ("suffix", "age", "expected"), [("", 5, False), ("", 9e5, True), ("_O3Replay", 5, True)]
)
def test_old_data_and_replay_topics_are_tests(broker, topics, suffix, age, expected):
    with make_kafka_source(broker, {"H1": topics["H1"] + suffix}) as source:
        assert source.is_replay(get_current_gps() - age) == expected


def test_replay_command_marks_even_current_data(broker, topics, tmp_path):
    gps, topics = int(get_current_gps()), {"H1": topics["H1"]}
    send_archive(
        Archive([write_gwosc(tmp_path, "H1", gps, generate_noise(3))]), broker, topics, speed=0
    )
    source = make_kafka_source(broker, topics, idle_timeout=0)
    assert len(list(iterate_blocks(source))) == 3
    assert source.is_replay(gps)


@pytest.mark.parametrize("is_replay_first", [True, False])
def test_replay_and_live_frames_in_one_topic_are_told_apart(
    broker, topics, tmp_path, is_replay_first
):
    gps, topics = int(get_current_gps()), {"H1": topics["H1"]}
    expected = {gps: is_replay_first, gps + 3: not is_replay_first}
    for start, is_replay in expected.items():
        archive = Archive([write_gwosc(tmp_path, "H1", start, generate_noise(3))])
        if is_replay:
            send_archive(archive, broker, topics, speed=0)
            continue
        with KafkaClientFactory(broker).create_producer(topics.values()) as producer:
            for second, files in iterate_site_frames(archive):
                for record in fragment_frame(files["H1"], second, second):
                    producer.send(topics["H1"], record).get()
    source = make_kafka_source(broker, topics, idle_timeout=0)
    assert len(list(iterate_blocks(source))) == 6
    assert {start: source.is_replay(start + 1.5) for start in expected} == expected


def test_channel_name_marks_test_without_temporary_file(tmp_path, monkeypatch):
    gps = int(get_current_gps())
    frame = gwframe.Frame(start=gps, duration=1, name="H1")
    frame.add_channel("H1:GDS-CALIB_STRAIN_O3Replay", generate_noise(1), 1024)
    (tmp_path / f"H-H1_llhoft-{gps}-1.gwf").write_bytes(frame.write_bytes(Compression.RAW))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    source = DirectorySource({"H1": str(tmp_path)}, SourceConfig(idle_timeout=0), {})
    assert len(list(iterate_blocks(source))) == 1
    assert source.is_replay(gps)


def test_restart_completes_alerts_of_trigger_published_at_different_time(
    run_on_directories, frames, tmp_path, output_path
):
    frames.write(range(30))
    run_on_directories(f"--state={tmp_path / 'state'}")
    trigger, _ = read_file_records(output_path)
    # The state after a kill that followed the trigger, if that run had found another peak.
    output_path.write_text(json.dumps(trigger | {"gpstime": trigger["gpstime"] + 0.004}) + "\n")
    (tmp_path / "state" / "checkpoint.npz").unlink()
    run_on_directories(f"--state={tmp_path / 'state'}", f"--alert-dir={tmp_path / 'alerts'}")
    assert len(read_file_records(output_path)) == 2
    notice = json.loads((tmp_path / "alerts" / IDS[0] / "alert.json").read_text())
    assert notice["alert_type"] == "UPDATE"


@pytest.mark.parametrize("cause", ["signal", "idle timeout"])
def test_exit_while_waiting_for_virgo_loses_no_update(
    run_on_directories, frames, tmp_path, output_path, cause
):
    detectors, notice_path = ("H1", "L1", "V1"), tmp_path / "alerts" / IDS[0] / "alert.json"
    injection = Injection(START_GPS + 20.3, 36, 29, snr=30, declination=0.2, detectors=detectors)
    frames.strains = simulate_strain(START_GPS, 30, [injection], 1024, detectors=detectors)
    options = [f"--frame-dir=V1={tmp_path / 'V1'}", f"--alert-dir={tmp_path / 'alerts'}"]
    options.append(f"--state={tmp_path / 'state'}")
    frames.write(range(28))
    if cause == "idle timeout":
        assert run_on_directories(*options).status == 0
    else:
        with RunProcess(tmp_path, *frames.options, *options, f"--output={output_path}") as run:
            run.wait_for_gps_time(28)
            assert run.terminate() == 0
    assert json.loads(notice_path.read_text())["event"]["instruments"] == ["H1", "L1"]
    assert EventDataStore.from_records_path(output_path).read_segments()
    frames.write(range(28), ["V1"])
    frames.write(range(28, 30), detectors)
    assert run_on_directories(*options).status == 0
    assert json.loads(notice_path.read_text())["event"]["instruments"] == list(detectors)
    assert SamplesFile.load(notice_path.with_name("posterior.h5")).metadata["IFOs"] == "H1 L1 V1"
    assert len(read_file_records(output_path)) == 2


def test_late_retraction_deletes_files_of_superseded_trigger(
    run_on_directories, frames, tmp_path, output_path, monkeypatch
):
    # The first trigger is then not tentative, and has its estimate before the second is found.
    monkeypatch.setattr("chirpwatch.stream.significance.selection.TENTATIVE_STATISTIC", 0)
    injections = [Injection(START_GPS + 20.3, 36, 29, 14), Injection(START_GPS + 22.8, 36, 29, 60)]
    frames.write(range(28), strains=simulate_strain(START_GPS, 28, injections, 1024))
    assert run_on_directories(f"--gracedb={tmp_path / 'gracedb'}").status == 0
    first, estimate, second, _ = read_file_records(output_path)
    assert (estimate["flags"], second["supersedes"]) == ([], first["id"])
    names = {path.name for path in (tmp_path / "gracedb").iterdir()}
    assert names == {f"{second['id']}.json", f"{second['id']}.coinc.xml"}


def test_alert_topic_must_differ_from_other_topics(run_on_directories, broker):
    result = run_on_directories(
        f"--bootstrap-servers={broker}", "--output-topic=a", "--alert-topic=a"
    )
    assert "--alert-topic a is the output topic" in result.err
    assert result.status == 1
