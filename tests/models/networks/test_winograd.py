import shutil

import numpy as np
import torch

from chirpwatch.models.inference.model import WINOGRAD_SUFFIX, Model, get_model_path
from chirpwatch.models.networks.edat import Edat
from chirpwatch.models.networks.winograd import convert_to_winograd


def test_conversion_keeps_scores_of_random_network():
    torch.manual_seed(0)
    network, inputs = Edat(), (torch.randn(3, 2048), torch.rand(3, 224))
    network(*inputs)  # In training mode, this moves the batch norms from the identity.
    with torch.no_grad():
        expected = network.eval()(*inputs)
        torch.testing.assert_close(convert_to_winograd(network)(*inputs), expected)


def test_shipped_graph_scores_noise_and_glitches_as_plain_graph(tmp_path):
    path = get_model_path("edat")
    assert path.with_suffix(WINOGRAD_SUFFIX).exists()
    for suffix in (".onnx", ".json"):
        shutil.copy(path.with_suffix(suffix), tmp_path)
    plain, winograd = Model(tmp_path / path.name), Model(path)
    windows = np.random.default_rng(0).normal(0, 0.67, (8, 2048)).astype(np.float32)
    windows[range(4), [0, 700, 1900, 2047]] = 30, 1e2, 1e4, 1e6
    inputs = plain.config.compute_screen_inputs(windows)
    scores, expected = winograd(**inputs), plain(**inputs)
    np.testing.assert_allclose(scores, expected, atol=3e-4)
    # Equal bits would mean that both models had loaded the same graph.
    assert (scores != expected).any()
    assert winograd.digest == plain.digest
