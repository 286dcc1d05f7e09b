"""A run that ends and is started again, in this process."""

import shutil

import pytest
from kafka import KafkaAdminClient, TopicPartition

from chirpwatch.stream.online.checkpoint import StateDirectory
from chirpwatch.stream.outputs.event_data_store import EventDataStore
from chirpwatch.stream.pipeline.pipeline import Pipeline
from chirpwatch.stream.significance.background_file import load_backgrounds, save_backgrounds
from chirpwatch.stream.simulation.injections import split_into_blocks
from chirpwatch.stream.sources.archive.archive import Archive
from support.frame_producer import START_GPS, FrameProducer, send_archive
from support.run_process import (
    get_record_keys,
    make_record_keys,
    read_file_records,
    read_topic_records,
)
from support.strain_files import write_gwosc


def test_restart_gives_the_records_of_an_uninterrupted_run(
    run_on_directories, frames, tmp_path, output_path
):
    frames.write(range(365))
    assert run_on_directories().status == 0
    frames.write(range(365, 384))
    # The frames that are no longer needed are deleted, and --rewind is only for a first run.
    uninterrupted = tmp_path / "uninterrupted.jsonl"
    run_on_directories("--rewind=1000", output=uninterrupted)
    for second in range(60):
        frames.get_path("H1", second).unlink()
    result = run_on_directories("--rewind=0")
    assert f"Resuming at GPS {START_GPS + 365}.0" in result.err
    assert result.out.count("trigger") == 1
    assert get_record_keys(read_file_records(uninterrupted))[-2:] == make_record_keys(370)
    assert read_file_records(output_path) == read_file_records(uninterrupted)
    event_store, last = (
        EventDataStore.from_records_path(output_path),
        read_file_records(output_path)[-2],
    )
    assert event_store.load_event_strain(last["id"], last["gpstime"]).detectors == ["H1", "L1"]
    assert (
        event_store.read_segments()
        == EventDataStore.from_records_path(uninterrupted).read_segments()
        != []
    )


def test_run_appends_only_to_a_file_that_it_created(
    run_on_directories, frames, tmp_path, output_path
):
    frames.write(range(30))
    run_on_directories()
    shutil.copy(output_path, copy := tmp_path / "copy.jsonl")
    assert "copy.jsonl exists" in run_on_directories(output=copy).err
    output_path.write_text("unrelated")
    result = run_on_directories()
    assert (result.status, output_path.read_text()) == (1, "unrelated")
    assert run_on_directories("--overwrite").status == 0
    assert read_file_records(output_path) == read_file_records(copy) != []
    output_path.unlink()
    run_on_directories()
    assert read_file_records(output_path) == read_file_records(copy)


def test_background_file_is_added_once_and_mismatched_one_is_refused(
    run_on_directories, frames, tmp_path, output_path
):
    pipeline, path = Pipeline(["H1", "L1"]), tmp_path / "background.npz"
    pipeline.search(split_into_blocks(frames.strains, START_GPS - 10_000, frames.sample_rate))
    save_backgrounds(pipeline.backgrounds, path)
    initial_seconds = pipeline.backgrounds["H1L1"].seconds
    for seconds in (range(30), range(30, 60)):
        frames.write(seconds)
        assert run_on_directories("--background", path).status == 0
    first, _, second, _ = read_file_records(output_path)
    assert (
        initial_seconds
        < first["background_seconds"]
        < second["background_seconds"]
        < 2 * initial_seconds
    )
    assert (
        "counted with another"
        in run_on_directories("--background", path, "--screen-threshold=3").err
    )


def test_ranking_change_keeps_offsets_and_backs_up_the_background(
    run_on_directories, frames, tmp_path, output_path
):
    frames.write(range(45))
    run_on_directories("--state", tmp_path)
    frames.write(range(45, 60))
    result = run_on_directories("--state", tmp_path, "--screen-threshold=3")
    assert "the background is reset" in result.err
    assert get_record_keys(read_file_records(output_path)) == make_record_keys(20, 50)
    pipeline = Pipeline(["H1", "L1"])
    backgrounds = load_backgrounds(tmp_path / "previous.npz", pipeline.engine.ranking_fingerprint)
    assert backgrounds["H1"].livetime == pytest.approx(36, abs=2)


def test_state_of_another_output_file_is_refused(run_on_directories, frames, tmp_path, output_path):
    state_option, other_path = f"--state={tmp_path / 'state'}", tmp_path / "other.jsonl"
    frames.write(range(30))
    run_on_directories(state_option)
    frames.write(range(30, 60))
    result = run_on_directories(state_option, "--overwrite", output=other_path)
    assert f"belongs to a run that writes to {output_path}, not to {other_path}" in result.err
    assert result.status == 1
    assert not other_path.exists()
    assert run_on_directories(state_option).status == 0
    assert get_record_keys(read_file_records(output_path)) == make_record_keys(20, 50)


@pytest.mark.parametrize("option", ["--state", "--group"])
def test_state_of_another_output_topic_is_refused(
    chirpwatch, broker, topics, frames, tmp_path, monkeypatch, option
):
    def run(topic):
        options = [f"--bootstrap-servers={broker}", f"--output-topic={topic}", option, topics["H1"]]
        return chirpwatch(
            "run", *frames.options, *options, "--idle-timeout=0", "--listen=127.0.0.1:0"
        )

    monkeypatch.chdir(tmp_path)
    frames.write(range(30))
    assert run(topics["H1"]).status == 0
    result = run(topics["L1"])
    assert f"writes to topic {topics['H1']}, not to topic {topics['L1']}" in result.err
    assert f"a separate {option}" in result.err
    assert result.status == 1


def test_corrupt_or_locked_state_is_refused(run_on_directories, tmp_path):
    with StateDirectory(tmp_path).acquire_lock():
        assert "another run has the same output" in run_on_directories("--state", tmp_path).err
    run_on_directories("--state", tmp_path)
    (tmp_path / "checkpoint.npz").write_bytes(b"PK\3\4")
    assert "checkpoint.npz is corrupt" in run_on_directories("--state", tmp_path).err


@pytest.fixture
def run_to_both_outputs(run_on_topics, broker, topics, output_path):
    """Run with an output topic and an output file, and return the keys of their records."""

    def run(*options):
        result = run_on_topics(f"--output-topic={topics['H1']}-out", *options)
        assert result.status == 0
        assert read_topic_records(broker, f"{topics['H1']}-out") == read_file_records(output_path)
        return get_record_keys(read_file_records(output_path))

    return run


def test_repeated_and_out_of_order_replays_give_one_record_each(
    run_to_both_outputs, broker, topics, frames, tmp_path, output_path
):
    def replay_at(offset):
        files = [
            write_gwosc(tmp_path, name, START_GPS + offset, strain[: 30 * frames.sample_rate])
            for name, strain in frames.strains.items()
        ]
        send_archive(Archive(files), broker, topics, speed=0)

    replay_at(0)
    replay_at(0)
    assert run_to_both_outputs() == make_record_keys(20)
    replay_at(-1000)
    replay_at(0)
    assert run_to_both_outputs() == make_record_keys(20, -980)
    stored_ids = {
        path.stem for path in EventDataStore.from_records_path(output_path).directory.glob("*.npz")
    }
    assert stored_ids == {f"CW{START_GPS + 20}", f"CW{START_GPS - 980}"}


def test_recreated_topics_are_read_from_their_start(run_to_both_outputs, broker, topics, frames):
    with FrameProducer(broker, topics, frames.strains, frames.sample_rate) as producer:
        producer.send_frames(range(1000, 1400))
    before = run_to_both_outputs()
    with KafkaAdminClient(bootstrap_servers=broker) as admin:
        admin.delete_topics(list(topics.values()))
    with FrameProducer(broker, topics, frames.strains, frames.sample_rate) as producer:
        producer.send_frames(range(128))
    assert run_to_both_outputs() == before + make_record_keys(20, 50, 84, 114)


def test_restart_after_record_deletion_searches_the_remaining_frames(
    run_to_both_outputs, broker, topics, frames, caplog
):
    with FrameProducer(broker, topics, frames.strains, frames.sample_rate) as producer:
        producer.send_frames(range(30))
        run_to_both_outputs()
        producer.send_frames(range(30, 128))
    with KafkaAdminClient(bootstrap_servers=broker) as admin:
        admin.delete_records({TopicPartition(topic, 0): 64 for topic in topics.values()})
    assert run_to_both_outputs("--rewind=0") == make_record_keys(20, 84, 114)
    assert f"Topic {topics['L1']} has deleted 64 records" in caplog.text


def test_failed_export_does_not_block_checkpoints(
    run_on_directories, frames, tmp_path, monkeypatch, output_path
):
    monkeypatch.setattr("chirpwatch.stream.outputs.gracedb.write_gracedb", lambda *_, **__: 1 / 0)
    frames.write(range(30))
    assert "cannot be created" in run_on_directories("--gracedb", tmp_path / "gracedb").err
    assert f"Resuming at GPS {START_GPS + 30}.0" in run_on_directories().err
    assert get_record_keys(read_file_records(output_path)) == make_record_keys(20)


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--topic=H1=h1"], "specify one input"),
        (["--arrakis=grpc://127.0.0.1:1"], "specify one input"),
        (["--output-topic=out"], "needs --bootstrap-servers"),
        (["--group=pair"], "--group needs --output-topic"),
        (["--listen=8750"], "takes HOST:PORT"),
        (["--frame-dir=K1=kagra"], "only H1 and L1"),
        ([f"--frame-dir=V1={__file__}"], "is not a directory"),
        ([f"--state={__file__}"], "--state"),
    ],
)
def test_invalid_options_are_refused(run_on_directories, options, expected_error, output_path):
    result = run_on_directories(*options)
    assert result.status == 1
    assert not output_path.exists()
    assert expected_error in result.err.splitlines()[-1]


def test_each_trigger_gets_gracedb_files(run_on_directories, frames, tmp_path, output_path):
    from igwn_ligolw import lsctables, utils

    frames.write(range(30))
    assert run_on_directories("--gracedb", tmp_path / "gracedb").status == 0
    trigger, stem = read_file_records(output_path)[0], tmp_path / "gracedb" / f"CW{START_GPS + 20}"
    (summary,) = read_file_records(stem.with_suffix(".json"))
    assert summary["far"] == trigger["far"]
    assert summary["channels"] == ["H1:GDS-CALIB_STRAIN", "L1:GDS-CALIB_STRAIN"]
    document = utils.load_filename(str(stem.with_suffix(".coinc.xml")))
    assert lsctables.CoincInspiralTable.get_table(document)[0].end_time == trigger["end_time"]
