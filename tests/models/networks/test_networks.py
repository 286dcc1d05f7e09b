import json

import numpy as np
import pytest
import torch

from chirpwatch.kernels.constants import SAMPLE_RATE
from chirpwatch.models.features.inputs import INPUT_SHAPES, ModelConfig
from chirpwatch.models.inference.model import Model, get_model_path, list_shipped_models
from chirpwatch.models.model_card import WEIGHTS_DIRECTORY, ModelCard
from chirpwatch.models.networks.eanet import Eanet
from chirpwatch.models.networks.edat_paper import EdatPaper
from chirpwatch.models.networks.layers import MaskedAttention
from chirpwatch.models.networks.registry import TrainedModel, convert_to_half_precision


@pytest.fixture(autouse=True)
def _seed_and_disable_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_masked_attention_matches_paper_equation_19():
    layer, tokens, energy = MaskedAttention(16, 2, 8), torch.randn(224, 16), 3 * torch.rand(224)
    mask = torch.outer(energy, energy)
    queries = layer.queries(tokens).chunk(2, dim=1)
    keys, values = (part.chunk(2, dim=1) for part in layer.keys_and_values(tokens).chunk(2, dim=1))
    maps = [
        torch.softmax(q @ k.T / 8**0.5 * mask, dim=1) for q, k in zip(queries, keys, strict=True)
    ]
    expected = layer.merge(torch.cat([a @ v for a, v in zip(maps, values, strict=True)], dim=1))
    torch.testing.assert_close(layer(tokens[None], energy[None])[0], expected)
    torch.testing.assert_close(
        layer.compute_weights(tokens[None], energy[None])[0], torch.stack(maps)
    )


def test_single_query_embedding_matches_full_attention():
    network, windows, energies = EdatPaper().eval(), torch.randn(2, SAMPLE_RATE), torch.rand(2, 224)
    tokens = network._tokenize(windows)
    for block in network.blocks:
        tokens = block(tokens, energies, None)
    torch.testing.assert_close(network.compute_embedding(windows, energies), tokens[:, 0])


@pytest.mark.parametrize(("name", "count"), [("edat-paper", 216_321), ("eanet-paper", 1_840_450)])
def test_paper_models_have_published_parameter_counts(name, count):
    assert TrainedModel.load(WEIGHTS_DIRECTORY / f"{name}.safetensors").parameter_count == count


@pytest.mark.parametrize("name", ["edat", "eanet", "edat-paper", "eanet-paper"])
def test_onnx_runtime_matches_torch(name):
    inputs = {key: torch.rand(3, *shape) for key, shape in INPUT_SHAPES[name].items()}
    expected = TrainedModel.load(WEIGHTS_DIRECTORY / f"{name}.safetensors").network(**inputs)
    result = Model(get_model_path(name))(**{key: value.numpy() for key, value in inputs.items()})
    np.testing.assert_allclose(result, expected, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("name", ["edat", "eanet", "edat-paper", "eanet-paper"])
def test_half_precision_error_is_below_one_percent(name):
    inputs = [torch.rand(2, *shape) for shape in INPUT_SHAPES[name].values()]
    network = TrainedModel.load(WEIGHTS_DIRECTORY / f"{name}.safetensors").network
    expected = network(*inputs)
    result = convert_to_half_precision(network)(*(tensor.half() for tensor in inputs))
    assert torch.dist(result, expected) < 0.01 * expected.norm()


def test_full_prior_network_starts_with_logits_of_base_network():
    base, network = Eanet().eval(), Eanet(has_full_prior=True).eval()
    network.load_base_network(base)
    inputs = [torch.rand(2, *shape) for shape in INPUT_SHAPES["eanet"].values()]
    expected, result = base(*inputs), network(*inputs)
    assert (expected.shape, result.shape) == ((2, 172), (2, 312))
    torch.testing.assert_close(result[:, :40], expected[:, :40])
    torch.testing.assert_close(result[:, 61:190], expected[:, 43:])


def test_shipped_weights_total_under_20_mb():
    assert sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.iterdir()) < 20e6


@pytest.mark.parametrize("name", list_shipped_models())
def test_card_describes_its_weights_file(name):
    card = json.loads((WEIGHTS_DIRECTORY / f"{name}.json").read_text())
    model = TrainedModel.load(WEIGHTS_DIRECTORY / f"{name}.safetensors")
    assert card.keys() == ModelCard.__required_keys__
    assert ModelConfig(**card["design"]) == model.config
    assert card["parameters"] == model.parameter_count
    assert card["recipe"]["fit"]["epochs"] == len(model.training_log["epochs"])
