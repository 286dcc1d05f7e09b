"""Signals, a full disk, outages and a standby, with real processes."""

import resource
import signal

from chirpwatch.stream.messaging.kafka_clients import KafkaClientFactory
from chirpwatch.stream.online.record_outputs import OutputTopic, RecordIndex
from support.frame_producer import FrameProducer
from support.run_process import (
    RunProcess,
    get_record_keys,
    make_kafka_options,
    make_record_keys,
    read_file_records,
    read_topic_records,
)
from support.soak_scenarios import run_corruption_scenario, run_kill_scenario, run_memory_scenario


def test_kills_and_broker_restart_change_no_record(broker_process, tmp_path):
    result = run_kill_scenario(broker_process, tmp_path, count=3, restart_count=1)
    assert result["passed"], result


def test_corrupt_frames_cause_no_crash_or_trigger(broker_process, tmp_path):
    result = run_corruption_scenario(broker_process, tmp_path, count=400)
    assert result["passed"], result
    assert result["counted"] > 300


def test_memory_does_not_grow(broker_process, tmp_path):
    result = run_memory_scenario(broker_process, tmp_path, hours=0.25)
    assert result["passed"], result


def test_restart_completes_an_estimate_pending_at_shutdown(
    run_on_directories, frames, tmp_path, output_path
):
    frames.write(range(51))
    with RunProcess(tmp_path, *frames.options, f"--output={output_path}") as run:
        run.wait_for_gps_time(51)
        assert run.terminate() == 0
    assert get_record_keys(read_file_records(output_path)) == make_record_keys(20, 50)[:3]
    frames.write(range(51, 60))
    run_on_directories()
    run_on_directories(output=tmp_path / "uninterrupted.jsonl")
    assert read_file_records(output_path) == read_file_records(tmp_path / "uninterrupted.jsonl")


def test_full_disk_delays_only_the_file_and_loses_no_record(
    broker, topics, frames, tmp_path, output_path
):
    def limit_file_size(size):
        resource.prlimit(run.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    options = [*frames.options, f"--output={output_path}", f"--output-topic={topics['H1']}"]
    with RunProcess(tmp_path, *options, f"--bootstrap-servers={broker}") as run:
        run.wait_for_log_message("Ready")
        limit_file_size(100)
        frames.write(range(30))
        run.wait_until(
            lambda: (
                get_record_keys(read_topic_records(broker, topics["H1"])) == make_record_keys(20)
            )
        )
        run.wait_until(
            lambda: f"cannot write {output_path}" in str(run.fetch_heartbeat()["problems"])
        )
        assert (run.fetch_page("health")[0], output_path.stat().st_size) == (503, 100)
        limit_file_size(resource.RLIM_INFINITY)
        run.wait_until(lambda: not run.fetch_heartbeat()["undelivered_records"])
        assert get_record_keys(read_file_records(output_path)) == make_record_keys(20)
        limit_file_size(output_path.stat().st_size + 100)
        frames.write(range(30, 130))
        run.wait_for_gps_time(130)
    with RunProcess(tmp_path, *options, f"--bootstrap-servers={broker}", "--idle-timeout=0") as run:
        assert run.wait() == 0
    assert read_file_records(output_path) == read_topic_records(broker, topics["H1"])
    assert get_record_keys(read_file_records(output_path)) == make_record_keys(20, 50, 84, 114)


def test_standby_takes_over_and_suspended_leader_adds_no_record(broker, topics, frames, tmp_path):
    output_topic, leader_path = topics["H1"] + "-out", tmp_path / "leader.jsonl"
    options = [
        *make_kafka_options(broker, topics),
        f"--output-topic={output_topic}",
        "--rewind=1000",
    ]
    OutputTopic(KafkaClientFactory(broker), output_topic, RecordIndex()).close()
    with (
        FrameProducer(broker, topics, frames.strains, frames.sample_rate) as producer,
        RunProcess(
            tmp_path / "first host", *options, f"--group={output_topic}", f"--output={leader_path}"
        ) as first,
    ):
        producer.send_frames(range(400))
        first.wait_for_gps_time(400)
        with RunProcess(
            tmp_path / "second host", *options, f"--group={output_topic}", "--rewind=0"
        ) as second:
            second.wait_for_log_message("Standing by")
            producer.send_frames(range(400, 470))
            first.wait_for_gps_time(470)
            assert second.fetch_heartbeat()["role"] == "standby"
            first.process.send_signal(signal.SIGSTOP)
            producer.send_frames(range(470, 530))
            second.wait_for_gps_time(530)
            first.process.send_signal(signal.SIGCONT)
            first.wait_for_log_message("expired")
            assert second.terminate() == 0
        producer.send_frames(range(530, 570))
        first.wait_for_gps_time(570)
        assert first.terminate() == 0
    expected_path = tmp_path / "expected.jsonl"
    with RunProcess(
        tmp_path, *make_kafka_options(broker, topics), f"--output={expected_path}", "--rewind=1000"
    ) as run:
        run.wait_for_gps_time(570)
        run.terminate()
    assert get_record_keys(read_file_records(expected_path))[-2:] == make_record_keys(562)
    assert read_topic_records(broker, output_topic) == read_file_records(expected_path)
    stored_ids = {path.stem for path in tmp_path.glob("leader.jsonl.evidence/*/*.npz")}
    assert stored_ids >= {
        read_file_records(expected_path)[0]["id"],
        read_file_records(expected_path)[-1]["id"],
    }
