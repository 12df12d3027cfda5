"""Every released Python name, command option and configuration key still exists. Additions do not fail these tests.

These tests use only the public interface, so that a refactoring leaves this file unchanged.
"""

import dataclasses
import inspect
import json
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from typer.main import get_command
from typer.testing import CliRunner

import sas
from sas.audit.mitigations.estimator import MitigatedClassifier
from sas.audit.ssa import SSAConfig, SSADetector
from sas.cli.main import app
from sas.settings import Settings

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format1"
BACKBONE = str(FIXTURE_DIRECTORY / "backbone")

# The number of positional arguments, and the options.
COMMANDS = {
    "run": (2, "--out --config"),
    "probe": (2, "--out --config"),
    "pseudo": (2, "--out --config"),
    "train": (2, "--out --config"),
    "eval": (2, "--out --config"),
    "demo": (1, "--out"),
    "predict": (2, "--classes --model --backbone --json"),
    "embed": (2, "--out"),
    "sweep": (2, "--data --out --config --dry-run --gpus --cluster --cluster-option"),
    "table": (1, "--format --verify --no-verify"),
    "audit": (2, "--out"),
    "study hospital-tag": (0, "--rates --seed --out"),
    "study digit-markers": (0, "--rates --splits --out"),
    "data check": (1, "--quick"),
    "data plant": (1, "--out --kind --rate --images --per-class --seed"),
    "cache info": (0, ""),
    "cache prune": (0, "--max-gb"),
}
# Configuration keys by their section's prefix.
RUN_KEYS = {
    "": "seed shots backbone precision template protocol targets method options schedule attributes tracker",
    "mllm.": "model base_url key_variable max_calls max_tokens temperature image_detail timeout retries concurrency",
    "probe.": "skip questions images wordings attributes threshold minimum_weight steady regularisation",
    "pseudo.": "source images minimum_images gate object_model crop_shots corpus retrieve_by",
    "pseudo.diffusion.": "model prompts candidates steps guidance",
    "shield.": "refit stand_down weight share clean_pool",
    "train.": """
        optimiser learning_rate weight_decay momentum epsilon clip_norm batch_size drop_last epochs max_steps
        decay_every final_rate warmup_epochs warmup_rate views crop_area flip
    """,
    "evaluation.": "split images counter_threshold saliency_classes",
}
PSEUDO_LABEL_KEYS = """
    K T batch_size seed lr momentum weight_decay hidden_dim dropout tau_gmin threshold_update_every
    threshold_update_max_items dl_val_fraction
"""
AUDIT_KEYS = {
    "": "seed threshold mitigations steps model backbone attributes masks",
    "ssa.": PSEUDO_LABEL_KEYS,
    "pixels.": "classes photos heatmaps grid box",
}
SSA_KEYS = {
    "": f"{PSEUDO_LABEL_KEYS} ssa_gap_threshold",
    "groupdro.": "n_epochs batch_size lr momentum weight_decay robust_step_size generalization_adjustment",
}
SWEEP_KEYS = {"": "title config datasets targets methods seeds settings variants times published"}
OPTION_KEYS = {
    "zero_shot": "templates",
    "coop": "context_length context_text",
    "cocoop": "context_length context_text reduction",
    "kgcoop": "anchor_template anchor_weight context_length context_text",
    "maple": "context_length context_text depth frozen_text",
    "promptsrc": """
        average_centre average_spread context_length context_text depth image_tokens image_weight text_weight
    """,
    "lasp": "context_length context_text noise text_weight tune_norms unseen_names",
    "tcp": "anchor_template anchor_weight block context_length context_text template",
    "cpl": "concept_count",
    "argue": """
        attribute_count attribute_template context_length context_text negative_template negative_weight noise
        text_weight tune_norms unseen_names
    """,
    "map": """
        attribute_count attribute_template attribute_weight block context_length context_text image_tokens
        likely_classes
    """,
    "clip_adapter": "ratio reduction",
    "tip_adapter": "crops most_sharpness most_strength sharpness strength templates",
    "tip_adapter_f": "crops most_sharpness most_strength sharpness strength templates",
    "clip_lora": "alpha dropout rank template towers",
    "mmrlpp": "aligner_rank anchor_weight first_block fresh_share main_share projection_rank token_width tokens",
}
MEMBERS = {
    "sas": "load_shield load_model load_backbone local_contrastive_loss SasError Method Scores",
    "sas.methods.method:Method": """
        Options forward score frozen_texts wants_losses needs_pixels needs_attributes texts_by_image prepare end_epoch
        finish classification_loss learning_rate_multipliers
    """,
    "sas.shielding.refit:Refit": "state from_state",
    "sas.backbones.edits:Edit": "apply",
    "sas.backbones.adapting:AdaptedTowers": "image tune_image_norms add_lora train encode_images encode_texts",
    "sas.audit.ssa:SSADetector": "fit predict get_report",
    "sas.audit.mitigations.estimator:MitigatedClassifier": "fit predict",
}
# The leading parameters in order. "_" is a parameter that callers pass by position, whose name may change.
SIGNATURES = {
    "sas:load_shield": "_ _ preprocess weight share seed",
    "sas:load_model": "_ model backbone",
    "sas:load_backbone": "name",
    "sas:local_contrastive_loss": "logits targets valid",
    "sas:Method": "backbone classes options",
    "sas:Method.forward": "self images classes candidates",
    "sas:Scores": "logits image_features losses",
    "sas.shielding.refit:Refit.__call__": "self logits features",
    "sas.backbones.edits:Edit": "block tokens insert keep",
    "sas.backbones.adapting:AdaptedTowers": "backbone",
    "sas.backbones.adapting:AdaptedTowers.add_lora": "self towers rank alpha dropout",
    "sas.audit.ssa:SSADetector.fit": "self du_embeddings du_labels dl_embeddings dl_labels dl_spurious dl_predictions",
    "sas.audit.mitigations.estimator:MitigatedClassifier.fit": "self embeddings labels attributes validation",
}


class CustomMethod(sas.Method):
    """Reads each documented member of the arguments of `forward`."""

    needs_pixels = True
    needs_attributes = True

    class Options(Settings):
        initial_scale: float = 1.0

    def __init__(self, backbone, classes, options):
        super().__init__(backbone, classes, options)
        self.scale = torch.nn.Parameter(torch.tensor(self.options.initial_scale))

    def forward(self, images, classes, candidates=None):
        assert images.pixels.shape[1:] == (3, 32, 32)
        assert all(class_info.attributes for class_info in classes)
        scores = self.score(images.encode(self.backbone.encode_images), self.frozen_texts(classes.prompts), candidates)
        return dataclasses.replace(scores, logits=self.scale * scores.logits, losses={"scale": self.scale.square()})


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SAS_CACHE_DIR", str(tmp_path / "cache"))


def run_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def list_missing_members(instance, names):
    return [name for name in names.split() if not hasattr(instance, name)]


def list_subclasses(base):
    return [subclass for child in base.__subclasses__() for subclass in (child, *list_subclasses(child))]


def get_schema_keys(schema, prefix=""):
    keys = set()
    for name, field in schema.model_fields.items():
        is_section = isinstance(field.annotation, type) and issubclass(field.annotation, Settings)
        keys |= get_schema_keys(field.annotation, f"{prefix}{name}.") if is_section else {prefix + name}
    return keys


def flatten_keys(sections):
    return {prefix + key for prefix, keys in sections.items() for key in keys.split()}


def generate_embeddings(row_count=120):
    labels, attributes = np.arange(row_count) % 2, np.arange(row_count) // 2 % 2
    noise = np.random.default_rng(0).normal(0, 0.1, (row_count, 2))
    return np.column_stack([labels, attributes]) + noise, labels, attributes


@pytest.mark.parametrize("command_name", COMMANDS)
def test_command_arguments_and_options(command_name):
    command = get_command(app)
    for name in command_name.split():
        command = command.commands[name]
    argument_count, options = COMMANDS[command_name]
    assert sum(parameter.param_type_name == "argument" for parameter in command.params) == argument_count
    assert set(options.split()) <= {name for option in command.params for name in option.opts + option.secondary_opts}


@pytest.mark.parametrize(
    ("arguments", "marker_key", "sections"),
    [
        (["run", "data"], "train.epochs", RUN_KEYS),
        (["audit", "data.npz"], "mitigations", AUDIT_KEYS),
        (["sweep", "table2", "--data", "data"], "seeds", SWEEP_KEYS),
    ],
    ids=["run", "audit", "sweep"],
)
def test_configuration_keys(arguments, marker_key, sections, tmp_path):
    # The schemas have no public import path. Rejecting a key imports the schema, which `marker_key` then identifies.
    with pytest.raises(sas.SasError, match="unknown_key"):
        run_cli(*arguments, "--out", tmp_path / "output", "unknown_key=1")
    candidates = [keys for keys in map(get_schema_keys, list_subclasses(Settings)) if marker_key in keys]
    assert min((flatten_keys(sections) - keys for keys in candidates), key=len) == set()


def test_ssa_config_keys():
    assert flatten_keys(SSA_KEYS) <= get_schema_keys(SSAConfig)


@pytest.mark.parametrize("method_name", OPTION_KEYS)
def test_method_option_keys(method_name):
    module_name = import_module(f"sas.methods.{method_name}").__name__
    (method_class,) = {subclass for subclass in list_subclasses(sas.Method) if subclass.__module__ == module_name}
    assert set(OPTION_KEYS[method_name].split()) <= get_schema_keys(method_class.Options)


@pytest.mark.parametrize("import_path", MEMBERS)
def test_members(import_path):
    assert list_missing_members(resolve_name(import_path), MEMBERS[import_path]) == []


@pytest.mark.parametrize("import_path", SIGNATURES)
def test_signatures(import_path):
    expected = SIGNATURES[import_path].split()
    actual = inspect.signature(resolve_name(import_path)).parameters
    assert ["_" if name == "_" else parameter for name, parameter in zip(expected, actual, strict=False)] == expected


def test_method_has_one_definition():
    assert sas.Method is resolve_name("sas.methods.method:Method")


def test_backbone_members():
    names = """
        dimension logit_scale preprocessing frozen_features encode_texts encode_images embed_texts embed_images
        embed_attributes trace_images pool_tokens
    """
    assert list_missing_members(sas.load_backbone(BACKBONE), names) == []


def test_shield_members():
    shield = sas.load_shield(FIXTURE_DIRECTORY / "supplied_run", ["apple", "leaf", "plum"], torch.as_tensor)
    assert list_missing_members(shield, "extend split refit prompts names") == []


def test_prediction_keys():
    run_directory, image = FIXTURE_DIRECTORY / "supplied_run", FIXTURE_DIRECTORY / "data/images/test_apple_0.png"
    (python_row,) = sas.load_model(run_directory, model="baseline", backbone=BACKBONE).predict([image])
    (cli_row,) = json.loads(run_cli("predict", run_directory, image, "--backbone", BACKBONE, "--json").stdout)
    assert python_row.keys() == cli_row.keys() >= {"image", "id", "name", "probability", "probabilities"}


def test_custom_method_trains(tmp_path):
    overrides = [
        f"method={__name__}:CustomMethod",
        "options.initial_scale=2",
        f"backbone={BACKBONE}",
        f"attributes={FIXTURE_DIRECTORY / 'attributes.yaml'}",
        *("precision=fp32", "shots=2", "train.max_steps=2", "shield.refit=false"),
    ]
    run_cli("train", FIXTURE_DIRECTORY / "data/fruit.csv", "--out", tmp_path / "run", *overrides)
    assert 1.5 < load_file(tmp_path / "run/model.safetensors")["baseline/scale"] < 2


def test_ssa_report_keys():
    embeddings, labels, attributes = generate_embeddings()
    detector = SSADetector(SSAConfig(T=5, groupdro={"n_epochs": 1}))
    detector.fit(embeddings, labels, embeddings, labels, attributes, dl_predictions=labels)
    report = detector.get_report()
    assert report.keys() >= {"shortcut_detected", "risk_level", "verdict", "reason", "reliance", "interval"}
    assert report["metrics"].keys() >= {
        *("n_labeled", "n_unlabeled", "avg_acc_before", "worst_group_acc_before"),
        *("avg_acc", "worst_group_acc", "residual_gap", "gap"),
    }
    assert detector.predict(embeddings).shape == labels.shape


def test_mitigated_classifier_predicts():
    embeddings, labels, attributes = generate_embeddings()
    classifier = MitigatedClassifier("group_dro", steps=50)
    classifier.fit(embeddings, labels, attributes, validation=(embeddings, labels, attributes))
    assert (classifier.predict(embeddings) == labels).all()
