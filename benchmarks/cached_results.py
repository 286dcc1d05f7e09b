"""Measuring each injection once, and collecting the results as columns."""

import hashlib
import json
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np

from chirpwatch.kernels.storage import open_atomic


def hash_files(paths):
    """Return a digest of the contents of `paths`, which names the results that depend on them."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def stack_rows(rows):
    """Return a list of dictionaries as a dictionary of columns, with NaN for a missing value."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, np.nan) for row in rows]) for name in names}


def map_indices(function, indices, jobs):
    """Return `function` of each of `indices`, computed in `jobs` processes."""
    if jobs == 1:
        return list(map(function, indices))
    with ProcessPoolExecutor(jobs, get_context("spawn")) as executor:
        return list(executor.map(function, indices))


def _load_row(directory, function, index):
    path = directory / f"{index}.json"
    if not path.exists():
        text = json.dumps(function(index), default=float)
        with open_atomic(path) as file:
            file.write(text.encode())
    return json.loads(path.read_text())


def collect_columns(directory, function, indices, jobs=1):
    """Return the dictionaries `function(index)` as columns. Each is stored in `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    return stack_rows(map_indices(partial(_load_row, directory, function), indices, jobs))
