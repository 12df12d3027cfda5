from functools import partial

import pytest
import torch
from torch.testing import assert_close

from sas.config import TrainConfig
from sas.methods.building import build_method
from sas.testing.fixture import TRAINING_CLASSES, generate_fixture_images
from sas.training.objective import LocalLossInputs
from sas.training.trainer import train_method

# These read a tensor's values on the host, or have an output whose shape depends on them.
SYNCHRONIZING_OPERATORS = {"item", "tolist", "nonzero", "masked_select", "unique", "cpu", "numpy"}


@pytest.mark.parametrize(
    ("name", "views", "expected_graph_count"),
    [("coop", None, 4), ("cocoop", 1, 2), ("maple", None, 2), ("promptsrc", 2, 2)],
)
def test_compiled_steps_have_one_graph_per_batch_kind_and_match_eager_steps(
    name, views, expected_graph_count, tiny_backbone, tmp_path, monkeypatch
):
    """Batches have 0, 1 or 2 images of a selected class. CoOp on new crops also compiles the frozen image tower."""
    images = generate_fixture_images(tmp_path)
    pseudo = LocalLossInputs(2.0, {0: ["snow", "coal"], 2: ["coal"]}, images.pseudo.images)
    graphs = []

    def record_graph(graph_module, example_inputs, options):
        graphs.append(graph_module.graph)
        return graph_module.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph, fullgraph=True))

    def train(compiled):
        method = build_method(name, {}, tiny_backbone(), TRAINING_CLASSES)
        config = TrainConfig(optimiser="sgd", batch_size=2, max_steps=36, views=views, compile=compiled)
        return train_method(method, TRAINING_CLASSES, images.shots, config, 1, pseudo), method.state_dict()

    eager_results = train(compiled=False)
    assert not graphs
    assert_close(train(compiled=True), eager_results, atol=1e-4, rtol=1e-4)
    assert len(graphs) == expected_graph_count
    operators = {getattr(node.target, "__name__", node.target) for graph in graphs for node in graph.nodes}
    assert "linear" in operators
    assert not operators & SYNCHRONIZING_OPERATORS
