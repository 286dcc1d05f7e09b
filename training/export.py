"""Export of a trained model as the files that a search loads: ONNX graph, weights and card."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from chirpwatch.kernels.storage import open_atomic
from chirpwatch.models.features.inputs import ModelConfig, compute_psd_shapes
from chirpwatch.models.inference.model import CARD_FORMAT, WINOGRAD_SUFFIX
from chirpwatch.models.inference.self_test import make_self_test_inputs
from chirpwatch.models.model_card import ModelCard
from chirpwatch.models.networks.edat import Edat
from chirpwatch.models.networks.registry import TrainedModel
from chirpwatch.models.networks.winograd import convert_to_winograd
from chirpwatch.models.prior import REFERENCE_FREQUENCY
from chirpwatch.stream.core.errors import InputError
from chirpwatch.training.recipe import FitRecipe
from chirpwatch.training.workspace import Workspace, require_file, write_json

_PSD_SHAPE_TOLERANCE = 0.15
_PLAIN_OPSET, _FUSED_ATTENTION_OPSET = 20, 23
"""The report reads the attention weights from the plain graph's softmax nodes."""


def _compact_graph(graph: onnx.GraphProto) -> None:
    """Store weights in half precision where that is exact, and drop the exporter's source paths."""
    for tensor in graph.initializer:
        values = numpy_helper.to_array(tensor)
        is_matrix = values.dtype == np.float32 and values.ndim > 1
        if is_matrix and (values.astype(np.float16) == values).all():
            name, half_name = tensor.name, f"{tensor.name}.half"
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), half_name))
            cast = helper.make_node("Cast", [half_name], [name], to=onnx.TensorProto.FLOAT)
            graph.node.insert(0, cast)
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    del graph.value_info[:]


def _write_graph(path: Path, network: torch.nn.Module, config: ModelConfig, opset: int) -> None:
    shapes = config.input_shapes
    # The exporter warns of each optional library that it does not find.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network,
            tuple(torch.zeros(2, *shape) for shape in shapes.values()),
            input_names=list(shapes),
            output_names=["output"],
            dynamic_shapes=tuple({0: torch.export.Dim.DYNAMIC} for _ in shapes),
            opset_version=opset,
            verbose=False,
        )
    assert program is not None
    onnx_model = program.model_proto
    _compact_graph(onnx_model.graph)
    with open_atomic(path) as file:
        file.write(onnx_model.SerializeToString())


def write_winograd_graph(model: TrainedModel, graph_path: Path) -> None:
    """Write the faster form of the graph at `graph_path`, if the network has one."""
    if isinstance(model.network, Edat):
        path = graph_path.with_suffix(WINOGRAD_SUFFIX)
        _write_graph(path, convert_to_winograd(model.network), model.config, _FUSED_ATTENTION_OPSET)


@torch.no_grad()
def _compute_reference_outputs(model: TrainedModel) -> list:
    inputs = map(torch.from_numpy, make_self_test_inputs(model.config).values())
    return model.network(*inputs).double().round(decimals=5).tolist()


def _compute_domain(workspace: Workspace, recipe: FitRecipe) -> dict[str, Any]:
    """Return the card's domain. Spectrograms carry no PSD, so its shape is restricted too."""
    domain: dict[str, Any] = {str(key): value for key, value in recipe.domain.items()}
    if recipe.config.uses_spectrograms:
        shapes = compute_psd_shapes(workspace.load_split("validation").simulated_noise.responses)
        lower = shapes.min(axis=0) - _PSD_SHAPE_TOLERANCE
        upper = shapes.max(axis=0) + _PSD_SHAPE_TOLERANCE
        domain["spectrum"] = np.array([lower, upper], float).round(2).tolist()
    return domain


def export_model(workspace: Workspace, name: str, output_directory: Path) -> Path:
    """Write `name`.onnx, .safetensors and .json to `output_directory`. Return the .onnx path."""
    recipe, source_path = workspace.recipe.models[name], workspace.get_weights_path(name)
    if recipe.config.is_baseline:
        raise InputError(f"{name} is a baseline, which a search cannot run")
    model = TrainedModel.load(require_file(source_path, f"fit {name}"))
    metrics_path = require_file(workspace.get_metrics_path(name), f"evaluate {name}")
    if metrics_path.stat().st_mtime < source_path.stat().st_mtime:
        raise InputError(f"{name} was trained after it was evaluated: evaluate it again")
    paths = [output_directory / f"{name}.{suffix}" for suffix in ("onnx", "safetensors", "json")]
    for path in paths:
        if path.exists():
            raise InputError(f"{path} exists: remove it or choose another directory")
    card: ModelCard = {
        "format": CARD_FORMAT,
        "design": asdict(model.config),
        "parameters": model.parameter_count,
        "domain": _compute_domain(workspace, recipe),
        "reference_frequency": REFERENCE_FREQUENCY,
        "metrics": json.loads(metrics_path.read_text()),
        "recipe": workspace.recipe.data_settings | {"fit": recipe.model_dump(exclude={"domain"})},
        "probe_outputs": _compute_reference_outputs(model),
    }
    graph_path, weights_path, card_path = paths
    output_directory.mkdir(parents=True, exist_ok=True)
    write_winograd_graph(model, graph_path)
    _write_graph(graph_path, model.network, model.config, _PLAIN_OPSET)
    with open_atomic(weights_path) as weights_file:
        weights_file.write(source_path.read_bytes())
    write_json(card_path, card)
    return graph_path
