from importlib import import_module
from pathlib import Path

import numpy as np


def test_rows_are_computed_once_and_missing_values_are_nan(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    collect_columns = import_module("cached_results").collect_columns
    computed = []

    def compute_row(index):
        computed.append(index)
        return {"index": index} | ({"level": np.float32(0.5)} if index else {})

    collect_columns(tmp_path, compute_row, range(2))
    columns = collect_columns(tmp_path, compute_row, range(3))
    assert computed == columns["index"].tolist() == [0, 1, 2]
    np.testing.assert_equal(columns["level"], [np.nan, 0.5, 0.5])
