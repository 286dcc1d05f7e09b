"""The report, as Chromium shows it."""

import json
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from chirpwatch.stream.cli.demo import START_GPS
from chirpwatch.stream.core.gps_time import TICKS_PER_SECOND
from chirpwatch.stream.core.segment_tracker import ANALYZED, StateSegment
from chirpwatch.stream.outputs.event_data_store import EventDataStore
from chirpwatch.stream.report.html_report import MAX_LISTED_EVENTS, MAX_PLOTTED_EVENTS
from support.requirements import skip_or_fail

MARKUP = """"'><img src=x onerror=alert(1)><script>{{ 1 / 0 }}$\\nope$"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or skip_or_fail("the report's tests need chromium on PATH")
    arguments = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=arguments)
        yield launched
        launched.close()


@pytest.fixture
def open_page(browser):
    """Open a page. It must request no other resource, log no error, and render all images."""
    page, errors = browser.new_page(offline=True), []
    page.set_default_timeout(120_000)
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda item: item.is_navigation_request() or errors.append(item.url))

    def open_file(path):
        page.goto(path.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 300)")
        assert not errors
        return page

    yield open_file
    page.close()


@pytest.fixture
def report(chirpwatch, open_page):
    def run_report(records_path, *options):
        result = chirpwatch("report", records_path, *options)
        assert result.status == 0, result.err
        return open_page(records_path.with_suffix(".html"))

    return run_report


def get_rows(page, selector):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return page.locator(f"{selector} tr:has(td)").evaluate_all(cells)


def write_lines(path, records):
    path.write_text("".join(f"{record.to_json()}\n" for record in records))
    return path


def test_demo_report_shows_segments_triggers_and_figures(open_page, demo_directory, events):
    page, eccentric = open_page(demo_directory / "report.html"), events[1]
    assert [row[0] for row in get_rows(page, "#totals")] == ["analysed", "warming up"]
    listed = get_rows(page, "#triggers")
    assert [row[0] for row in listed] == [event.record.id for event in events]
    assert listed[0][1] == "2024-05-17 16:53:42"
    assert listed[1][7].startswith(f"{eccentric.estimate.eccentricity.median:.2f} (")
    assert listed[0][7] == f"< {events[0].estimate.eccentricity.upper:.2f}"
    assert (listed[0][5], listed[0][10]) == ("> 0.99", f"{events[0].estimate.sky_area_90:.0f}")
    expected_odds = [event.estimate.log_odds_eccentric for event in events[:3]]
    assert [float(row[8]) for row in listed[:3]] == pytest.approx(expected_odds, abs=0.051)
    # The densities need an eccentricity, which an estimate outside the domain may lack.
    expected_counts = [4 if event.estimate.eccentricity else 3 for event in events]
    expected_counts[1] += 1  # The corner plot.
    assert [item.locator("img").count() for item in page.locator(".event").all()] == expected_counts
    page.get_by_role("link", name=eccentric.record.id).click()
    assert eccentric.record.id in page.locator(":target h2").inner_text()
    expected_text = f"eccentricity {eccentric.trigger.template.eccentricity:.2f} at 15 Hz"
    assert expected_text in page.locator(":target").inner_text()
    page.get_by_text("What was not analysed").click()
    assert page.locator("#gaps").is_visible()
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_text_from_files_is_escaped(report, events, event_strains, tmp_path):
    trigger, path = events[0].trigger, tmp_path / "<b>&amp;.jsonl"
    peak = trigger.detectors["H1"].model_copy(update={"flags": [MARKUP]})
    texts = dict.fromkeys(("id", "settings_hash", "model_hash"), MARKUP)
    changes = texts | {"flags": [MARKUP], "ifos": [MARKUP], "detectors": {MARKUP: peak}}
    store = EventDataStore.from_records_path(
        write_lines(path, [trigger.model_copy(update=changes)])
    )
    store.save_event_strain(replace(event_strains[0], id=MARKUP, detectors=[MARKUP, "L1"]))
    store.add_segments(
        [StateSegment(MARKUP, START_GPS * TICKS_PER_SECOND, event_strains[0].time, MARKUP)]
    )
    page = report(path)
    assert page.title() == "Chirpwatch: <b>&amp;.jsonl"
    assert page.locator("script, b, [onerror]").count() == 0
    assert page.locator("img").count() == 2
    assert [get_rows(page, "#triggers")[0][column] for column in (0, 2, 11)] == [MARKUP] * 3
    assert get_rows(page, "#gaps")[0][::4] == [MARKUP] * 2


def test_topic_dump_with_duplicates_is_reported(report, events, tmp_path):
    first, second = events[:2]
    peaks = first.trigger.detectors | {"V1": first.trigger.detectors["L1"]}
    trigger = first.trigger.model_copy(update={"detectors": peaks})
    lines = [item.to_json() for item in (second.estimate, first.estimate, trigger, trigger)]
    path = tmp_path / "dump.jsonl"
    path.write_text("\r\n\r\n".join([*lines, lines[0][:50]]), encoding="utf-8-sig")
    page = report(path)
    assert [row[0] for row in get_rows(page, "#triggers")] == [first.record.id, second.record.id]
    assert [row[0] for row in get_rows(page, ".event")] == ["H1", "L1", "V1 (not ranked)"]
    assert "not known" in page.locator("#time").inner_text()
    assert page.locator(".event img").count() == 0


def test_zero_far_and_flags_of_both_records_are_shown(report, events, tmp_path):
    values = {"far": 0.0, "far_is_upper_limit": False, "flags": ["injection"]}
    trigger = events[0].trigger.model_copy(update=values)
    estimate = events[0].estimate.model_copy(update={"flags": ["injection", "cat2"]})
    page = report(write_lines(tmp_path / "in.jsonl", [trigger, estimate]))
    (row,) = get_rows(page, "#triggers")
    assert (row[4], row[11]) == ("0 Hz", "injection cat2")
    assert page.locator(".event h2 .flag").all_inner_texts() == ["injection", "cat2"]


def test_empty_records_file_shows_analyzed_time(report, tmp_path):
    path = write_lines(tmp_path / "quiet.jsonl", [])
    assert "No triggers" in report(path).locator("#triggers").inner_text()
    EventDataStore.from_records_path(path).add_segments(
        [StateSegment("H1", 0, 90 * TICKS_PER_SECOND, ANALYZED)]
    )
    assert get_rows(report(path, "--overwrite"), "#totals") == [["analysed", "90 s (100.0%)"]]


def test_months_of_triggers_and_gaps_give_small_page(report, events, tmp_path):
    def make_trigger(hour):
        values = {"id": f"CW{hour}", "gpstime": START_GPS + 3600.0 * hour, "far": 1 / (1 + hour)}
        return events[0].trigger.model_copy(update=values | {"far_is_upper_limit": False})

    path, step = (
        write_lines(tmp_path / "long.jsonl", map(make_trigger, range(5000))),
        900 * TICKS_PER_SECOND,
    )
    starts = range(START_GPS * TICKS_PER_SECOND, START_GPS * TICKS_PER_SECOND + 20_000 * step, step)
    EventDataStore.from_records_path(path).add_segments(
        StateSegment("H1", start, start + step // 2, ANALYZED) for start in starts
    )
    page = report(path)
    listed = [row[0] for row in get_rows(page, "#triggers")]
    assert listed == [f"CW{hour}" for hour in range(5000 - MAX_LISTED_EVENTS, 5000)]
    assert page.locator(".event").count() == MAX_PLOTTED_EVENTS
    assert "Of 5,000 events" in page.locator("#triggers .note").inner_text()
    assert path.with_suffix(".html").stat().st_size < 1e6


@pytest.mark.parametrize(
    ("option", "model", "figures"),
    [("--screen", "edat-paper", 5), ("--estimator", "eanet-paper", 4)],
)
def test_different_model_gives_note(report, records_path, events, option, model, figures):
    page = report(records_path, option, model, "--id", events[1].record.id)
    assert f"Pass it as {option}" in page.locator(".event .note").inner_text()
    assert page.locator(".event img").count() == figures


def test_only_most_significant_event_is_sampled_if_no_file_matches(
    report, records_path, events, monkeypatch
):
    monkeypatch.setattr("chirpwatch.stream.report.html_report.MAX_SAMPLED_EVENTS", 1)
    alerts, selected = records_path.with_name("alerts"), [events[0], events[2]]
    write_lines(
        records_path, [item for event in selected for item in (event.trigger, event.estimate)]
    )
    other, quiet = (alerts / event.record.id / "posterior.h5" for event in events[1:3])
    other.replace(quiet)
    page = report(records_path)
    first, second = page.locator(".event").all()
    assert [item.locator(".corner-plot").count() for item in (first, second)] == [1, 0]
    assert f"report FILE --id {selected[1].record.id}" in second.inner_text()


def test_stored_samples_are_not_computed_again(report, records_path, events, monkeypatch):
    monkeypatch.delattr("chirpwatch.stream.report.event_plotter.sample_event")
    alerts = records_path.with_name("alerts").rename(records_path.with_name("moved"))
    page = report(records_path, "--id", events[1].record.id, "--alert-dir", alerts)
    assert page.locator(".corner-plot").count() == 1


def test_corrupt_samples_give_note(report, records_path, events):
    alerts, name = records_path.with_name("alerts"), events[0].record.id
    (alerts / name / "posterior.h5").write_bytes(b"HDF")
    page = report(records_path, "--id", name)
    assert "not a valid samples file" in page.locator(".event .note").inner_text()


def test_event_without_sky_map_gives_note(report, records_path, events, monkeypatch):
    def fail(*_):
        raise ValueError("the likelihood is not finite")

    monkeypatch.setattr("chirpwatch.stream.report.event_plotter.compute_sky_map", fail)
    page = report(records_path, "--id", events[1].record.id)
    assert page.locator(".event .note").inner_text() == "No sky map: the likelihood is not finite."
    assert page.locator(".event .figures img").count() == 3


def test_event_strain_without_detectors_gives_note(report, records_path, events, event_strains):
    store = EventDataStore.from_records_path(records_path)
    store.save_event_strain(event_strains[0].select_detectors([]))
    page = report(records_path, "--id", events[0].record.id)
    assert "no detector has stored strain" in page.locator(".event .note").inner_text()


def test_different_bank_or_corrupt_event_data_gives_note(report, records_path, events, other_bank):
    directory = EventDataStore.from_records_path(records_path).directory
    (directory / f"{events[0].record.id}.npz").write_bytes(b"PK")
    page = report(records_path, "--bank", other_bank)
    first, second, *_ = page.locator(".event .note").all_inner_texts()
    assert "corrupt" in first
    assert "--bank" in second
    assert page.locator(".event img").count() == 0


@pytest.mark.parametrize(
    ("content", "options", "expected_error"),
    [
        (b"\x89HDF\r\n", [], "line 1 is not a record"),
        (b"\n" + json.dumps({"schema": 2, "kind": "trigger"}).encode(), [], "line 2"),
        ('{"schema":1}\n'.encode("utf-16"), [], "UTF-8"),
        (b"x" * 2**21, [], "line 1"),
        (b"", ["--id", "CW1"], "no record with the id CW1"),
        (b"", ["--page", "in.jsonl", "--overwrite"], "one of the inputs"),
        (b"", ["--page", "old.html"], "--overwrite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_gives_one_error_line(
    chirpwatch, tmp_path, monkeypatch, content, options, expected_error
):
    monkeypatch.chdir(tmp_path)
    files = {tmp_path / "in.jsonl": content, tmp_path / "old.html": b"existing"}
    for path, expected in files.items():
        path.write_bytes(expected)
    result = chirpwatch("report", "in.jsonl", *options)
    (line,) = result.err.splitlines()
    assert expected_error in line
    assert result.status == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_output_setting_does_not_overwrite_records_with_page(chirpwatch, tmp_path):
    path, config = write_lines(tmp_path / "out.jsonl", []), tmp_path / "run.toml"
    config.write_text(f"output = '{path}'\noverwrite = true")
    assert chirpwatch("report", path, "--config", config).status == 0
    assert (path.read_text(), path.with_suffix(".html").exists()) == ("", True)
