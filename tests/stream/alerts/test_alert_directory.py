import errno
import json
from dataclasses import replace

import pytest

from chirpwatch.stream.alerts.alert import Alert
from chirpwatch.stream.alerts.alert_directory import AlertDirectory
from chirpwatch.stream.core.errors import InputError


def make_alert(alert_type, instruments=("H1", "L1"), prefix=""):
    event = None if alert_type == "RETRACTION" else {"instruments": list(instruments)}
    fits = event and f"{alert_type} {len(instruments)}".encode()
    return Alert(
        "CW1", {"alert_type": alert_type, "superevent_id": f"{prefix}CW1", "event": event}, fits
    )


def test_directory_keeps_latest_notice_through_repeats_and_restarts(tmp_path):
    alerts = [make_alert("PRELIMINARY"), make_alert("UPDATE"), make_alert("UPDATE", "HLV")]
    assert all(map(AlertDirectory(tmp_path).write, alerts))
    assert not any(map(AlertDirectory(tmp_path).write, alerts))
    assert json.loads((tmp_path / "CW1/alert.json").read_text()) == alerts[-1].notice
    assert (tmp_path / "CW1/skymap.multiorder.fits").read_bytes() == b"UPDATE 3"


def test_retraction_removes_sky_map(tmp_path):
    directory = AlertDirectory(tmp_path)
    assert all(map(directory.write, [make_alert("UPDATE"), make_alert("RETRACTION")]))
    assert [path.name for path in (tmp_path / "CW1").iterdir()] == ["alert.json"]


def test_overwrite_replaces_only_notices_of_earlier_process(tmp_path):
    AlertDirectory(tmp_path).write(make_alert("RETRACTION"))
    directory = AlertDirectory(tmp_path, overwrite=True)
    assert directory.write(make_alert("UPDATE"))
    assert not directory.write(make_alert("PRELIMINARY"))


def test_standby_with_overwrite_keeps_notices_of_active_instance(tmp_path):
    standby = AlertDirectory(tmp_path, overwrite=True)
    AlertDirectory(tmp_path).write(make_alert("RETRACTION"))
    assert not standby.write(make_alert("PRELIMINARY"))


def test_real_notice_replaces_test_notice_and_not_the_reverse(tmp_path):
    directory = AlertDirectory(tmp_path)
    assert directory.write(make_alert("UPDATE", prefix="M"))
    assert directory.write(make_alert("PRELIMINARY"))
    assert not directory.write(make_alert("UPDATE", "HLV", prefix="M"))


def test_deferred_alerts_are_written_in_order_when_block_ends(tmp_path, caplog):
    with AlertDirectory(tmp_path).defer_writes() as add_alert:
        for alert_type in ("PRELIMINARY", "UPDATE", "PRELIMINARY"):
            add_alert(make_alert(alert_type))
        assert not any(tmp_path.iterdir())
    assert (tmp_path / "CW1/skymap.multiorder.fits").read_bytes() == b"UPDATE 2"
    assert caplog.text.count("already has an alert for CW1") == 1


def test_failed_overwrite_leaves_no_replaced_alert_beside_new_ones(tmp_path, monkeypatch):
    for name in ("CW1", "CW2", "CW3"):
        AlertDirectory(tmp_path).write(replace(make_alert("UPDATE"), event_id=name))
    (tmp_path / "CW2/posterior.h5").touch()
    directory, write = AlertDirectory(tmp_path, overwrite=True), AlertDirectory.write

    def write_until_disk_is_full(alert):
        if alert.event_id == "CW2":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(directory, alert)

    def write_new_alerts():
        with directory.defer_writes() as add_alert:
            for name in ("CW1", "CW2"):
                add_alert(replace(make_alert("PRELIMINARY"), event_id=name))

    monkeypatch.setattr(directory, "write", write_until_disk_is_full)
    with pytest.raises(OSError, match="No space left"):
        write_new_alerts()
    sky_maps = {path.parent.name: path.read_bytes() for path in tmp_path.glob("*/*.fits")}
    assert sky_maps == {"CW1": b"PRELIMINARY 2", "CW3": b"UPDATE 2"}
    assert not any((tmp_path / "CW2").iterdir())


def test_file_in_place_of_directory_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"--alert-dir .* cannot be created"):
        AlertDirectory(tmp_path / "file")
