import resource
import signal
from contextlib import closing

import pytest

from chirpwatch.stream.alerts.alert import Alert
from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.messaging.kafka_clients import KafkaClientFactory
from chirpwatch.stream.online.record_outputs import AlertIndex, OutputTopic, RecordFile, RecordIndex
from chirpwatch.stream.records import Estimate
from support.reference_clients import read_topic
from support.run_process import read_topic_records


def make_record(second, flags=()):
    nulls = dict.fromkeys(["chirp_mass", "eccentricity", "log_odds_eccentric"])
    return Estimate(
        id=f"CW{second}",
        gpstime=second,
        ifos=["H1"],
        snr=9,
        flags=flags,
        model_hash="",
        reference_frequency=15,
        **nulls,
    )


def encode_lines(*seconds):
    return "".join(f"{make_record(second).to_json()}\n" for second in seconds).encode()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.mark.parametrize("padding", [b"", bytes(99)], ids=["truncated", "zero-filled"])
def test_file_truncated_at_any_byte_ends_with_each_record_once(path, padding):
    content = encode_lines(1, 2)
    for length in [*range(0, len(content), 7), len(content) - 1, len(content)]:
        path.write_bytes(content[:length] + padding)
        with closing(RecordFile(path)) as output:
            for second in (1, 2, 1, 3):
                output.write(make_record(second))
            assert path.read_bytes() == encode_lines(1, 2, 3)


@pytest.mark.parametrize("content", [b"text", b"text\n", b'{"a":', encode_lines(1) + b"text"])
def test_file_with_other_text_is_rejected_unless_overwriting(path, content):
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"is not a record.*--overwrite"):
        RecordFile(path)
    assert path.read_bytes() == content
    RecordFile(path, overwrite=True).close()
    assert path.read_bytes() == b""


def test_retry_completes_failed_file_write(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with closing(RecordFile(path)) as output:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                output.write(make_record(1))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        output.write(make_record(1))
    assert path.read_bytes() == encode_lines(1)


def test_topic_gets_each_record_once_keyed_by_id(broker, topics):
    for seconds in ([1, 1], [2, 1]):
        output = OutputTopic(KafkaClientFactory(broker), topics["H1"], RecordIndex())
        for second in seconds:
            output.write(make_record(second))
        output.close()
    assert [record.key for record in read_topic(broker, topics["H1"])] == [b"CW1", b"CW2"]


def test_failed_delivery_raises_and_next_write_succeeds(broker, topics):
    output = OutputTopic(KafkaClientFactory(broker), topics["H1"], RecordIndex())
    with pytest.raises(InputError, match="CW1 was not delivered"):
        output.write(make_record(1, ["x" * 2_000_000]))
    output.write(make_record(2))
    output.close()
    assert [record["id"] for record in read_topic_records(broker, topics["H1"])] == ["CW2"]


def test_reconnection_reads_only_new_notices(broker, topics, monkeypatch):
    def make_alert(name):
        return Alert(name, {"alert_type": "RETRACTION", "superevent_id": name, "event": None})

    factory = KafkaClientFactory(broker)
    output, other = (OutputTopic(factory, topics["H1"], AlertIndex()) for _ in range(2))
    output.write(make_alert("CW1"))
    output.close()
    # This is the state after a delivery that was not acknowledged.
    other.write(make_alert("CW2"))
    other.close()
    values, add_json = [], output.index.add_json
    monkeypatch.setattr(
        output.index, "add_json", lambda value: values.append(value) or add_json(value)
    )
    for name in ("CW2", "CW1"):
        output.write(make_alert(name))
        output.close()
    assert values == [make_alert("CW2").to_json().encode()]
    assert [record.key for record in read_topic(broker, topics["H1"])] == [b"CW1", b"CW2"]


def test_reader_starts_again_if_its_offset_is_past_the_end(broker, topics):
    factory = KafkaClientFactory(broker)
    with factory.create_producer([topics["H1"]]) as producer:
        producer.send(topics["H1"], b"value").get()
    offsets = {0: 5}
    for expected in ([b"value"], []):
        assert list(factory.read_topic(topics["H1"], offsets)) == expected
