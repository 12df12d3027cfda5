"""Evaluation runs each tower only on the inputs whose features it reads."""

from collections import Counter

import pytest

from sas.backbones.image_tower import ImageTower
from sas.backbones.text_tower import TextTower
from sas.pipeline import run as pipeline


@pytest.fixture
def evaluation_counts(monkeypatch):
    """The inputs of each tower during the evaluation stage, and the numbers of evaluated images and classes."""
    counts = Counter()
    run_evaluate_stage = pipeline.run_evaluate_stage
    encode_images = ImageTower.forward
    encode_texts = TextTower.forward

    def count_images(tower, pixels, edits=(), *arguments):
        counts["prompted images" if edits else "frozen images"] += len(pixels)
        return encode_images(tower, pixels, edits, *arguments)

    def count_texts(tower, sequences, context=None, *arguments):
        counts["frozen texts" if context is None else "prompted texts"] += len(sequences)
        return encode_texts(tower, sequences, context, *arguments)

    def count_stage(context, *arguments):
        counts["images"] = len(context.task.test_paths)
        counts["classes"] = sum(len(split.classes) for split in context.task.splits.values())
        with monkeypatch.context() as patch:
            patch.setattr(ImageTower, "forward", count_images)
            patch.setattr(TextTower, "forward", count_texts)
            return run_evaluate_stage(context, *arguments)

    monkeypatch.setattr(pipeline, "run_evaluate_stage", count_stage)
    return counts


@pytest.mark.parametrize(
    ("method", "overrides", "trained_model_count"),
    [
        ("coop", {}, 2),
        ("maple", {}, 2),
        ("maple", {"shield.weight": 0}, 1),
        ("maple", {"attributes": None, "probe.skip": True}, 1),
        ("maple", {"protocol": "base_to_new"}, 2),
        ("maple", {"protocol": "transfer", "targets": ["eurosat"]}, 2),
    ],
    ids=["cached_features", "few_shot", "refit_only", "no_probe", "base_to_new", "transfer"],
)
def test_evaluation_encodes_each_input_once_per_distinct_model(
    method, overrides, trained_model_count, run, coop_root, evaluation_counts, tmp_path
):
    (tmp_path / "mine.yaml").write_text("apple: {spurious: [snow]}")
    if "targets" in overrides:
        overrides = overrides | {"targets": [str(coop_root / name) for name in overrides["targets"]]}
    run(overrides | {"method": method, "train.max_steps": 2, "evaluation.saliency_classes": 0}, data=coop_root / "dtd")
    counts = evaluation_counts
    assert 0 < counts["frozen images"] <= counts["images"]
    assert counts["frozen texts"] <= counts["classes"]
    assert counts["prompted images"] == (trained_model_count * counts["images"] if method == "maple" else 0)
    assert counts["prompted texts"] <= trained_model_count * counts["classes"]
