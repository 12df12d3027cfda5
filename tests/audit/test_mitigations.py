from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.preprocessing import normalize
from torch.nn.functional import cross_entropy

from sas.audit.config import PseudoLabelConfig
from sas.audit.dataset import EmbeddingDataset, NotApplicableError, compute_group_means
from sas.audit.inputs import ImageAccessor
from sas.audit.linear_probe import HeadTrainConfig, apply_scaler, fit_head
from sas.audit.mitigations.base import MitigationContext
from sas.audit.mitigations.estimator import MitigatedClassifier
from sas.audit.mitigations.registry import MITIGATIONS
from sas.audit.mitigations.representation import fit_eraser
from sas.audit.mitigations.resampling import compute_scale_gradients, embed_background_swaps
from sas.audit.prompts import PromptEmbeddings
from sas.audit.recommendation import serialize_head
from sas.testing.synthetic import GaussianCase

AXES = np.eye(8, dtype=np.float32)
CORE_AXES = AXES[:2]
SPURIOUS_AXES = AXES[2:4]
PROMPTS = PromptEmbeddings(
    classes=normalize(CORE_AXES + 0.4 * SPURIOUS_AXES),  # each class text is biased toward its aligned value
    neutral=AXES[7],
    concept_names=("a", "b", "c", "d"),
    concepts=np.r_[CORE_AXES, SPURIOUS_AXES],
    spurious_mask=np.eye(2, 4, 2, dtype=bool),
    core_mask=np.eye(2, 4, dtype=bool),
    pairs=(CORE_AXES[:, None] + SPURIOUS_AXES[None]) / np.float32(2**0.5),
)


@pytest.fixture(scope="module")
def splits():
    """Training, validation, test and background-swap samples."""
    case = GaussianCase(agreement=0.95, dimension=8)
    rng = np.random.default_rng(0)
    return [case.sample_dataset(count, rng, is_training=count == 2000) for count in (2000, 600, 4000, 3000)]


@pytest.fixture(scope="module")
def context(splits):
    train, validation, _, swapped = splits
    ssa_config = PseudoLabelConfig(T=100, lr=0.01)
    context = MitigationContext.from_splits(train, validation, [0, 1], ssa_config=ssa_config, prompts=PROMPTS)
    train_config = HeadTrainConfig(class_count=2, steps=100, validation_interval=25)
    return replace(context, train_config=train_config, swapped=apply_scaler(context.scaler, swapped))


@pytest.fixture(scope="module")
def held_out(splits, context):
    return apply_scaler(context.scaler, splits[2])


@pytest.mark.parametrize("name", MITIGATIONS)
def test_mitigation_improves_worst_group_unless_baseline(context, held_out, name):
    if name in ("lff", "eiil_irm"):  # their second stage needs more steps
        context = replace(context, train_config=HeadTrainConfig(class_count=2))
    predict = MITIGATIONS[name].fit(context).predict
    accuracy = compute_group_means(held_out.group_ids, held_out.get_correct_mask(predict)).min()
    assert accuracy < 0.6 if MITIGATIONS[name].branch == "baseline" else accuracy > 0.64


@pytest.mark.parametrize("name", [name for name, mitigation in MITIGATIONS.items() if mitigation.level != "full"])
def test_mitigation_reads_no_label_beyond_its_level(context, held_out, name):
    context = replace(
        context,
        train=context.train[np.arange(200)],
        train_config=HeadTrainConfig(class_count=2, steps=4),
        ssa_config=PseudoLabelConfig(T=4),
    )
    restricted = replace(context, train=context.train.drop_attributes())
    if MITIGATIONS[name].level == "none":
        restricted = replace(restricted, validation=context.validation[np.arange(0)])
    expected = MITIGATIONS[name].fit(context).predict(held_out.features)
    assert np.array_equal(MITIGATIONS[name].fit(restricted).predict(held_out.features), expected)


def test_supervision_level_follows_available_labels(context):
    validation_only = replace(context, train=context.train.drop_attributes())
    unlabeled = replace(validation_only, validation=context.validation.drop_attributes())
    assert MITIGATIONS["leace"].describe_supervision(context)[0] == "full"
    assert MITIGATIONS["leace"].describe_supervision(validation_only)[0] == "val-fit"
    describe_jtt = MITIGATIONS["jtt"].describe_supervision
    assert describe_jtt(validation_only) == ("val-select", "chosen by worst-group validation accuracy")
    assert describe_jtt(unlabeled) == ("none", "chosen by worst-class validation accuracy")


@pytest.mark.parametrize("name", ["dfr", "ssa", "leace"])
def test_supervised_mitigation_requires_groups(context, name):
    unlabeled = replace(context, train=context.train.drop_attributes(), validation=context.validation.drop_attributes())
    with pytest.raises(NotApplicableError, match="groups"):
        MITIGATIONS[name].fit(unlabeled)


@pytest.mark.parametrize("name", ["leace", "explanation_penalty"])
def test_attribute_removal_rejects_attribute_equal_to_class(context, name):
    aligned = context.train[context.train.labels == context.train.attributes]
    with pytest.raises(NotApplicableError, match="two attribute values"):
        MITIGATIONS[name].fit(replace(context, train=aligned))


@pytest.mark.parametrize("name", ["dfr", "ssa"])
def test_validation_fitted_mitigation_requires_conflicting_validation_samples(context, name):
    aligned = context.validation[context.validation.labels == context.validation.attributes]
    with pytest.raises(NotApplicableError, match="conflicting validation samples"):
        MITIGATIONS[name].fit(replace(context, validation=aligned))


def test_supervision_names_incomplete_validation_groups(context):
    validation = context.validation
    aligned = replace(context, validation=validation[validation.labels == validation.attributes])
    incomplete = replace(context, validation=validation[validation.group_ids != 1])
    assert MITIGATIONS["jtt"].describe_supervision(aligned)[1] == "chosen by worst-class validation accuracy"
    assert MITIGATIONS["jtt"].describe_supervision(incomplete)[1].endswith("on 3 of 4 groups")


@pytest.mark.parametrize("name", [name for name, mitigation in MITIGATIONS.items() if mitigation.head_input])
def test_saved_head_reproduces_mitigation_logits(context, splits, held_out, name):
    context = replace(context, train_config=HeadTrainConfig(class_count=2, steps=2), ssa_config=PseudoLabelConfig(T=2))
    predict = MITIGATIONS[name].fit(context).predict
    head = np.load(BytesIO(serialize_head(predict, MITIGATIONS[name].head_input, context.scaler, ["a", "b"])))
    embeddings = normalize(splits[2].features) if head["normalize"] else splits[2].features
    assert np.allclose(embeddings @ head["weight"].T + head["bias"], predict(held_out.features), atol=1e-4)


def test_dfr_validation_score_is_out_of_fold():
    rng = np.random.default_rng(0)
    indices = np.arange(120)
    noise = EmbeddingDataset(rng.standard_normal((120, 200), dtype=np.float32), indices % 2, indices // 2 % 2)
    candidate = MITIGATIONS["dfr"].fit(MitigationContext.from_splits(noise, noise, [0, 1]))
    assert candidate.out_of_fold_correct_mask.mean() < 0.65


def test_leace_equalizes_attribute_means_and_preserves_class_means(context):
    train = context.train
    means = compute_group_means(train.group_ids, fit_eraser(train)(train.features)).reshape(2, 2, -1)
    assert means.mean(0)[0] == pytest.approx(means.mean(0)[1], abs=1e-4)
    assert np.linalg.norm(means.mean(1)[0] - means.mean(1)[1]) > 1.5


def test_scale_gradients_match_autograd():
    logits = torch.linspace(-3, 4, 6).view(2, 3)
    labels = torch.tensor([0, 2])
    scales = torch.ones(2, requires_grad=True)
    cross_entropy(logits * scales[:, None], labels, reduction="sum").backward()
    assert torch.allclose(compute_scale_gradients(logits, labels), scales.grad, atol=1e-6)


def test_fit_head_restores_earliest_best_step(context):
    train = context.train
    config = HeadTrainConfig(class_count=2, steps=30, learning_rate=0.01, validation_interval=10)
    scores = iter([0.1, 0.5, 0.5])
    head = fit_head(train, config, scorer=lambda predict: next(scores))
    assert np.array_equal(head(train.features), fit_head(train, replace(config, steps=20))(train.features))


def test_fit_head_preserves_global_rng_state(context):
    expected_state = torch.get_rng_state()
    fit_head(context.train, HeadTrainConfig(class_count=2, steps=2, seed=7))
    assert torch.equal(torch.get_rng_state(), expected_state)


def test_background_swap_keeps_foreground_and_removes_donor_foreground():
    labels = np.arange(40) % 2
    masks = np.zeros((40, 4, 4), dtype=bool)
    masks[labels == 0, 0, 0] = True
    masks[labels == 1, 3, 3] = True
    images = np.where(masks, 200 + labels[:, None, None], 10 + labels[:, None, None])[..., None].repeat(3, 3)
    accessor = ImageAccessor(
        load=images.__getitem__,
        embed=lambda batch: batch[..., 0].reshape(-1, 16),
        load_foreground_masks=masks.__getitem__,
    )
    swapped = embed_background_swaps(accessor, np.arange(20), labels, np.zeros(3), 0)
    assert len(swapped) == 40
    for pixels, label in zip(swapped.features, swapped.labels, strict=True):
        assert pixels[pixels >= 200].tolist() == [200 + label]
    assert len(set(zip(swapped.labels, swapped.features[:, 5], strict=True))) == 4


def test_estimator_supports_multiclass_string_labels():
    case = GaussianCase(class_probabilities=(1 / 3,) * 3, value_count=3, agreement=0.9, class_separation=3, dimension=8)
    rng = np.random.default_rng(0)
    train = case.sample_dataset(3000, rng, True)
    test = case.sample_dataset(900, rng, False)
    names = np.array(["x", "b", "m"])
    erm, dfr = (
        clone(MitigatedClassifier(method, steps=100)).fit(train.features, names[train.labels], train.attributes)
        for method in ("plain", "dfr")
    )
    assert dfr.level_ == "val-fit"
    assert dfr.score(test.features, names[test.labels]) > erm.score(test.features, names[test.labels]) + 0.05
