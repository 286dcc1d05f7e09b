import csv
import gzip
import hashlib
import subprocess
import sys
import tracemalloc

import gwframe
import h5py
import numpy as np
import pytest
from gwpy.timeseries import TimeSeries
from hypothesis import given
from hypothesis import strategies as st

from chirpwatch.stream.core.errors import InputError
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND
from chirpwatch.stream.core.strain import NOT_OBSERVING
from chirpwatch.stream.sources.archive.archive import Archive
from support.strain_files import (
    GPS,
    assert_same_data,
    compute_max_skew,
    concatenate_strain,
    generate_noise,
    summarize_segments,
    write_gwosc,
)


def read_blocks(*paths, **options):
    return list(Archive(paths, **options).iterate_blocks())


def write_series(path, keys, rate=1024, dtype=float):
    with h5py.File(path, "w") as file:
        for seed, key in enumerate(keys):
            dataset = file.create_dataset(key, data=generate_noise(2, rate, seed).astype(dtype))
            dataset.attrs.update(x0=GPS, dx=1 / rate)
    return path


def format_gwosc_text(strain, seconds):
    return (
        "# Gravitational wave strain for TEST for L1\n"
        "# This file has 1024 samples per second\n"
        f"# starting GPS {GPS} duration {seconds}\n"
    ) + "".join(f"{value!r}\n" for value in strain.tolist())


def test_real_files_match_manifest(data_dir):
    with (data_dir / "manifest.csv").open() as manifest:
        rows = [
            row
            for row in csv.DictReader(manifest)
            if row["file"].startswith(("events", "noise")) and row["detector"] != "V1"
        ]
    assert len(rows) > 80
    for row in rows:
        archive = Archive([data_dir / row["file"]])
        assert archive.sample_rates == {row["detector"]: int(row["sample_rate"])}, row["file"]
        assert archive.start / TICKS_PER_SECOND == pytest.approx(float(row["gps_start"]), abs=1e-3)
        sample_count = len(concatenate_strain(archive.iterate_blocks(), row["detector"]))
        assert sample_count == float(row["duration"]) * int(row["sample_rate"]), row["file"]


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("events/GW150914/H-*", {"format": "hdf5.gwosc"}),
        ("events/GW170814/H-*", {"format": "hdf5.gwosc"}),
        ("events/GW151012/H-*", {}),
        ("events/GW190521/H-*", {}),
        ("events/GW250114_082203/H-*", {"channel": "Strain", "backend": "lalframe"}),
        ("formats/H-H1_LOSC*.gwf", {"channel": "H1:LOSC-STRAIN", "backend": "lalframe"}),
        ("formats/HLV-*.gwf", {"channel": "H1:LDAS-STRAIN", "backend": "lalframe"}),
    ],
)
def test_real_strain_matches_gwpy(data_dir, pattern, options):
    (path,) = data_dir.glob(pattern)
    options = dict(options)
    channel = [options.pop("channel")] if "channel" in options else []
    expected = TimeSeries.read(str(path), *channel, **options)
    blocks = [block for block in read_blocks(path) if block.detector == "H1"]
    np.testing.assert_array_equal(concatenate_strain(blocks, "H1"), expected.value)
    assert blocks[0].rate == expected.sample_rate.value
    assert blocks[0].start == round(expected.t0.value * TICKS_PER_SECOND)


def test_gwosc_frames_match_hdf5(data_dir):
    assert_same_data(
        read_blocks(*data_dir.glob("formats/*LOSC*.gwf")), read_blocks(data_dir / "events/GW150914")
    )


def test_real_text_cropped_and_multi_detector_files_are_read(data_dir):
    (text,) = data_dir.glob("formats/*.txt.gz")
    assert summarize_segments(read_blocks(text), "H1", 1126259447) == [(0, 32, set())]
    assert concatenate_strain(read_blocks(text), "H1")[0] == 9.0673089115923377e-21
    assert summarize_segments(read_blocks(*data_dir.glob("formats/*CROP*")), "L1", 1239082258) == [
        (0, 8, set())
    ]
    assert Archive(data_dir.glob("formats/HLV-*")).detectors == ("H1", "L1")
    assert Archive([data_dir / "formats"]).detectors == ("H1", "L1")


def test_gwosc_bitmasks_veto_and_flag(tmp_path):
    strain = generate_noise(6)
    path = write_gwosc(
        tmp_path, "H1", GPS, strain, quality=[127, 126, 125, 115, 127, 127],
        injections=[31, 31, 31, 31, 23, 30],
    )  # fmt: skip
    assert summarize_segments(read_blocks(path), "H1") == [
        (0, 1, set()),
        (1, 3, NOT_OBSERVING),
        (3, 4, {"cbc_cat2", "cbc_cat3"}),
        (4, 5, set()),
        (5, 6, {"cbc_injection"}),
    ]
    np.testing.assert_array_equal(
        concatenate_strain(read_blocks(path), "H1"), np.delete(strain, range(1024, 3072))
    )


def test_detector_has_gaps_only_where_other_has_data(tmp_path):
    write_gwosc(tmp_path, "H1", GPS, generate_noise(4))
    write_gwosc(tmp_path, "L1", GPS + 2, generate_noise(4))
    write_gwosc(tmp_path, "L1", GPS + 10**8, generate_noise(1))
    archive = Archive([tmp_path])
    assert archive.duration == 7
    blocks = list(archive.iterate_blocks(1 / 16))
    assert summarize_segments(blocks, "H1") == [
        (0, 4, set()),
        (4, 6, "no data"),
        (1e8, 1e8 + 1, "no data"),
    ]
    assert summarize_segments(blocks, "L1") == [
        (0, 2, "no data"),
        (2, 6, set()),
        (1e8, 1e8 + 1, set()),
    ]
    assert compute_max_skew(blocks[: 2 * 6 * 16]) == 1 / 16


@given(
    st.lists(st.tuples(st.integers(0, 6000), st.integers(1, 3000)), min_size=1, max_size=4),
    st.sampled_from([1 / 16, 1, 16]),
    st.integers(0, 9 * TICKS_PER_SECOND),
)
def test_overlapping_files_yield_each_sample_once(tmp_path_factory, ranges, seconds, split):
    strain, covered, paths = generate_noise(9), np.zeros(9 * 1024, bool), []
    for first, count in ranges:
        covered[first : first + count] = True
        directory, part = tmp_path_factory.mktemp("range"), strain[first : first + count]
        paths.append(write_gwosc(directory, "H1", GPS + first / 1024, part))
    archive, middle = Archive(paths), GPS * TICKS_PER_SECOND + split
    blocks = [
        *archive.iterate_blocks(seconds, end=middle),
        *archive.iterate_blocks(seconds, start=middle),
    ]
    np.testing.assert_array_equal(concatenate_strain(blocks, "H1"), strain[covered])
    for block in blocks:
        assert block.strain[0] == strain[(block.start - GPS * TICKS_PER_SECOND) // 16]
        assert len(block.strain) <= seconds * 1024


def test_ten_hour_file_is_read_in_bounded_memory(tmp_path):
    with h5py.File(tmp_path / "long.hdf", "w") as file:
        dataset = file.create_dataset(f"H1/{GPS}", (36_000 * 1024,), float, chunks=True)
        dataset.attrs.update(start_time=GPS, delta_t=1 / 1024)
    tracemalloc.start()
    sample_count = sum(len(block.strain) for block in Archive([tmp_path]).iterate_blocks())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sample_count == 36_000 * 1024
    assert peak_bytes < 5e6


def test_challenge_file_yields_segments_of_both_detectors(tmp_path):
    with h5py.File(tmp_path / "foreground.hdf", "w") as file:
        for detector in ("H1", "L1"):
            for gps in (GPS, GPS + 100):
                dataset = file.create_dataset(
                    f"{detector}/{gps}", data=generate_noise(2).astype(">f4")
                )
                dataset.attrs.update(start_time=gps, delta_t=1 / 1024)
    blocks = read_blocks(tmp_path)
    assert (
        summarize_segments(blocks, "H1")
        == summarize_segments(blocks, "L1")
        == [(0, 2, set()), (100, 102, set())]
    )
    assert blocks[0].strain.dtype == np.float32


def test_multi_frame_file_with_gap_yields_two_segments(tmp_path):
    strain = generate_noise(3)
    with gwframe.FrameWriter(tmp_path / "frames.gwf") as writer:
        for second, samples in zip((0, 1, 5), strain.reshape(3, -1), strict=True):
            writer.write({"H1:FAKE-STRAIN": samples}, GPS + second, 1024)
    assert summarize_segments(read_blocks(tmp_path), "H1") == [(0, 2, set()), (5, 6, set())]
    np.testing.assert_array_equal(concatenate_strain(read_blocks(tmp_path), "H1"), strain)


@pytest.mark.parametrize(
    "convert", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\n"]
)
def test_gwosc_text_is_read_with_either_line_ending(tmp_path, convert):
    (tmp_path / "a.txt.gz").write_bytes(
        gzip.compress(convert(format_gwosc_text(generate_noise(2), 2)).encode())
    )
    np.testing.assert_array_equal(
        concatenate_strain(read_blocks(tmp_path), "L1"), generate_noise(2)
    )


def test_other_detector_is_skipped_unless_alone(tmp_path, caplog):
    virgo = write_gwosc(tmp_path, "V1", GPS, generate_noise(1))
    with pytest.raises(InputError, match=r"V1_TEST.*only V1"):
        Archive([virgo])
    assert Archive([virgo, write_gwosc(tmp_path, "L1", GPS, generate_noise(1))]).detectors == (
        "L1",
    )
    assert len(caplog.messages) == 1
    assert virgo.name in caplog.text


@pytest.mark.parametrize(
    ("keys", "expected_error"),
    [
        (["H1:A-STRAIN", "H1:B-STRAIN"], "several channels"),
        (["H1:PEM-MIC", "H1:PEM-SEIS"], "no channel of H1 strain"),
        (["other", "data"], "which detector"),
    ],
)
def test_channel_option_resolves_ambiguity(tmp_path, keys, expected_error):
    path = write_series(tmp_path / "ambiguous.h5", keys)
    with pytest.raises(InputError, match=f"ambiguous.h5: .*{expected_error}.*--channel H1=NAME"):
        Archive([path])
    blocks = read_blocks(path, channels={"H1": keys[1]})
    np.testing.assert_array_equal(concatenate_strain(blocks, "H1"), generate_noise(2, seed=1))


def test_invalid_file_error_is_one_line_with_path(tmp_path):
    frame = gwframe.write_bytes({"H1:STRAIN": generate_noise(1)}, GPS, 1024)
    hdf5_bytes = write_series(tmp_path / "complete.h5", ["H1:STRAIN"]).read_bytes()
    write_series(tmp_path / "slow.h5", ["H1:STRAIN"], rate=1000)
    write_series(tmp_path / "counts.h5", ["H1:STRAIN"], dtype=int)
    (tmp_path / "empty").mkdir()
    for name, content in {
        "truncated.h5": hdf5_bytes[:-100],
        "truncated.gwf": frame[:-100],
        "flipped.gwf": frame[:5000] + bytes([frame[5000] ^ 1]) + frame[5001:],
        "short.txt": format_gwosc_text(generate_noise(1), 2).encode(),
        "truncated.txt.gz": gzip.compress(format_gwosc_text(generate_noise(2), 2).encode())[:-100],
        "bare.txt": b"1e-21\n",
        "notes.pdf": b"",
    }.items():
        (tmp_path / name).write_bytes(content)
    for name, expected_error in {
        "absent.gwf": "no such file",
        "empty": "no file in it",
        "slow.h5": "1000 Hz",
        "counts.h5": "int64",
        "truncated.h5": "truncated file",
        "truncated.gwf": "checksum",
        "flipped.gwf": "checksum",
        "short.txt": "2048 samples",
        "truncated.txt.gz": "cannot be read",
        "bare.txt": "header",
        "notes.pdf": "ends in none of",
    }.items():
        with pytest.raises(InputError, match=rf"\A.*{name}: .*{expected_error}.*\Z"):
            read_blocks(tmp_path / name)
    with pytest.raises(InputError, match=r"complete\.h5: no channel H1:OTHER among H1:STRAIN"):
        read_blocks(tmp_path / "complete.h5", channels={"H1": "H1:OTHER"})


def test_reading_hdf5_imports_no_slow_library(tmp_path):
    script = (
        "import sys, chirpwatch.stream.cli.commands\n"
        "from chirpwatch.stream.sources.archive.archive import Archive\n"
        "list(Archive(sys.argv[1:]).iterate_blocks())\n"
        "slow = {'astropy', 'gwpy', 'pycbc', 'kafka', 'gwframe', 'lal', 'matplotlib'}\n"
        "assert not slow & set(sys.modules)"
    )
    path = write_gwosc(tmp_path, "H1", GPS, generate_noise(1))
    (tmp_path / "paths.cache").write_text(str(path))
    subprocess.run([sys.executable, "-c", script, tmp_path / "paths.cache"], check=True)


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [(1, 5, [(1, 2), (4, 5)]), (2, 6, [(4, 6)]), (-9, 4, [(0, 2)]), (2, 4, []), (5, 1, [])],
)
def test_crop_intersects_segments(tmp_path, start, end, expected):
    for second in (0, 1, 4, 5):
        write_gwosc(tmp_path, "H1", GPS + second, generate_noise(1))
    archive, ticks = Archive([tmp_path]), (GPS + np.array([start, end])) * TICKS_PER_SECOND
    if not expected:
        with pytest.raises(InputError, match=f"span {GPS}.0 to {GPS + 6}.0 with gaps"):
            archive.crop(*ticks.tolist())
        return
    cropped = archive.crop(*ticks.tolist())
    np.testing.assert_array_equal(np.array(cropped.segments) / TICKS_PER_SECOND - GPS, expected)
    assert summarize_segments(cropped.iterate_blocks(), "H1") == [
        (*item, set()) for item in expected
    ]


def test_fingerprint_matches_format_of_stored_checkpoints(tmp_path):
    path = write_gwosc(tmp_path, "H1", GPS, generate_noise(1))
    status = path.stat()
    text = f"([({path!r}, {status.st_size}, {status.st_mtime_ns})], "
    text += "[(19660800000000, 19660800016384)])"
    assert Archive([path]).compute_fingerprint() == hashlib.sha256(text.encode()).hexdigest()[:16]
