from chirpwatch.stream.online.event_page import render_event_page, summarize_events
from chirpwatch.stream.records import Interval
from support.synthetic_samples import make_event


def test_page_shows_spin_and_upper_limit_at_10_hz_and_omits_absent_values():
    values = {
        "eccentricity": Interval(median=0.04, lower=0, upper=0.1),
        "eccentricity_10hz": Interval(median=0.06, lower=0, upper=0.15),
        "log_odds_eccentric": -1,
        "chi_eff": Interval(median=-0.001, lower=-0.2, upper=0.1),
    }
    (cells,) = summarize_events([make_event()[1].model_copy(update=values)]).values()
    page = render_event_page(cells, has_sky_map=False).decode()
    assert "<th>eccentricity at 10 Hz (90%)<td>&lt; 0.15" in page
    assert "<th>effective spin (90%)<td>0.00 (-0.20 to 0.10)" in page
    assert "mass ratio" not in page
