"""Method-specific behavior that the comparison with official outputs does not cover."""

from dataclasses import replace

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import normalize
from torch.testing import assert_close

from sas.backbones.backbone import ImageBatch
from sas.data.classes import ClassInfo, LabelSpace, build_label_space, build_pseudo_category
from sas.data.dataset import get_views
from sas.errors import SasError
from sas.methods.attribute_selection import AttributeSelector
from sas.methods.map import compute_transport_plans
from sas.methods.registry import get_method_class
from sas.settings import validate_settings
from sas.testing.fixture import TRAINING_CLASSES, UNSEEN_CLASSES

SNOW = build_pseudo_category("snow")


@pytest.fixture
def build_method(tiny_backbone, fixture_images):
    def build_method(name, classes=TRAINING_CLASSES, shots=fixture_images.shots, **options):
        torch.manual_seed(0)
        method_class = get_method_class(name)
        method = method_class(tiny_backbone(), classes, validate_settings(method_class.Options, options, "the options"))
        method.prepare(shots, classes)
        return method

    return build_method


@pytest.fixture
def images(tiny_backbone, fixture_images):
    return ImageBatch(tiny_backbone().load_pixel_values(get_views(fixture_images.shots)))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("maple", {"depth": 4}, "depth is 4, but the backbone has 3 blocks"),
        ("tcp", {"block": 9}, "block is 9, but the backbone has 3 blocks"),
        ("mmrlpp", {"first_block": 1}, "first_block"),
        ("coop", {"context_text": " "}, "has no tokens"),
        ("kgcoop", {"anchor_template": "a photo"}, "'a photo' must contain {} as the placeholder"),
        ("argue", {"attribute_template": "{name} with {color}"}, "must contain {name} and {attribute}"),
        ("map", {"attribute_template": "{name} {attribute"}, "attribute_template"),
    ],
)
def test_method_rejects_invalid_options(name, options, message, build_method):
    with pytest.raises(SasError, match=message):
        build_method(name, **options)


@pytest.mark.parametrize("name", ["kgcoop", "tcp", "promptsrc", "lasp", "argue", "mmrlpp"])
def test_auxiliary_losses_are_computed_only_in_training_without_candidates(name, build_method, images):
    method = build_method(name)
    assert method.train()(images, TRAINING_CLASSES).losses
    assert not method(images, TRAINING_CLASSES, torch.tensor([[0, 1]] * 6)).losses
    assert not method.eval()(images, TRAINING_CLASSES).losses


@pytest.mark.parametrize("name", ["lasp", "argue"])
def test_text_loss_uses_unseen_names_only_when_enabled(name, build_method, images):
    def compute_text_loss(unseen_classes, **options):
        method = build_method(name, **options)
        method.unseen_classes = unseen_classes
        return method(images, TRAINING_CLASSES).losses["text"]

    reference_loss = compute_text_loss(LabelSpace(()))
    assert compute_text_loss(UNSEEN_CLASSES) == reference_loss
    assert compute_text_loss(UNSEEN_CLASSES, unseen_names=True) != reference_loss


@pytest.mark.parametrize("name", ["cpl", "argue", "map"])
class TestAttributePool:
    @pytest.fixture
    def compute_logits(self, name, build_method, images):
        def compute_logits(*attributes):
            classes = LabelSpace(tuple(replace(class_info, attributes=attributes) for class_info in TRAINING_CLASSES))
            return build_method(name, classes).eval()(images, classes).logits

        return compute_logits

    def test_logits_depend_on_attributes(self, compute_logits):
        single_attribute_logits = compute_logits("skin")
        assert not torch.allclose(single_attribute_logits, compute_logits("skin", "snow"))
        assert not torch.allclose(single_attribute_logits, compute_logits())

    def test_logits_are_finite_for_empty_and_overlong_attributes(self, compute_logits):
        assert compute_logits().isfinite().all()
        assert compute_logits("a {very} long one " * 20).isfinite().all()


class FakeBackbone:
    """Returns fixed features by a text's last character. Attributes a, b and attributes c, d form two clusters."""

    def embed_texts(self, texts, truncate=False):
        features = {"a": [1, 0.1, 0], "b": [1, -0.1, 0], "c": [0, 0.1, 1], "d": [0, -0.1, 1], ".": [0, -1, 0]}
        return torch.tensor([features[text[-1]] for text in texts]).float()

    def embed_images(self, views):
        return torch.tensor([[1.0, 1.0, 0.0]] * len(views))


def test_attribute_selector_uses_shots_for_training_classes_and_prompt_for_unseen_classes(fixture_images):
    training_class = ClassInfo("0", "x", attributes=tuple("badc"), trained_index=0)
    unseen_class = ClassInfo("1", "y", attributes=tuple("abcd"))
    selector = AttributeSelector(FakeBackbone(), LabelSpace((training_class,)), 2, "{name} {attribute}")
    selector.prepare(fixture_images.shots[:1])
    prompts = selector.get_selected_prompts(LabelSpace((unseen_class, SNOW, training_class)))
    assert prompts == [["y b", "y d"], ["snow."], ["x a", "x c"]]


def encode_one_hot_prompts(class_count):
    """Encode classes with 0, 1, 2, 0, ... attributes, with one-hot text features."""
    classes = build_label_space((str(label), str(label)) for label in range(class_count))
    classes = LabelSpace(tuple(replace(info, attributes=("a", "b")[: info.trained_index % 3]) for info in classes))
    selector = AttributeSelector(FakeBackbone(), classes, 2, "{name} {attribute}")
    return selector.encode_prompts(classes, lambda texts: torch.eye(len(texts), requires_grad=True))


def count_graph_nodes(node):
    return 1 + sum(count_graph_nodes(parent) for parent, _ in node.next_functions if parent)


def test_attribute_selector_pads_features_and_weights_with_zeros():
    features, weights = encode_one_hot_prompts(4)
    assert weights.tolist() == [[1, 0], [1, 0], [0.5, 0.5], [1, 0]]
    assert features.sum(2).tolist() == [[1, 0], [1, 0], [1, 1], [1, 0]]
    assert features[weights > 0].tolist() == torch.eye(5).tolist()


def test_attribute_selector_graph_size_is_independent_of_class_count():
    small_features, _ = encode_one_hot_prompts(4)
    large_features, _ = encode_one_hot_prompts(40)
    assert count_graph_nodes(large_features.grad_fn) == count_graph_nodes(small_features.grad_fn)


def test_cpl_ranks_concepts_by_key_similarity(build_method, images):
    method = build_method("cpl", concept_count=2)
    image_features = normalize(method.backbone.encode_images(images.pixels))
    concept_features = method.backbone.embed_texts([f"The photo is {concept}" for concept in method.concepts])
    keys = dict(zip(method.concepts, image_features[(concept_features @ image_features.T).argmax(1)], strict=True))
    expected_concepts = [sorted(keys, key=lambda concept: -feature @ keys[concept])[:2] for feature in image_features]
    assert method.find_concepts(image_features) == expected_concepts


def test_cpl_appends_concepts_to_prompts_of_real_classes_only(build_method, images):
    method = build_method("cpl", concept_count=2)
    method.projector_share.data.zero_()
    image_features = normalize(method.backbone.encode_images(images.pixels))[:1]
    [[first_concept, second_concept]] = method.find_concepts(image_features)
    prompts = [f"a photo of a apple, which is {first_concept}, {second_concept}.", "a photo of snow."]
    expected_logits = method.score(image_features, method.backbone.embed_texts(prompts), None).logits
    assert_close(method(images, LabelSpace((TRAINING_CLASSES[0], SNOW))).logits[:1], expected_logits)


def test_transport_plans_match_marginals_and_optimal_assignment():
    permutation = torch.eye(4)[torch.tensor([2, 0, 3, 1])]
    similarities = 0.9 * permutation + 0.1 * torch.rand(2, 4, 4, generator=torch.Generator().manual_seed(0))
    attribute_weights = torch.tensor([[0.25] * 4, [0.5, 0.5, 0, 0]])
    plans = compute_transport_plans(similarities[None], attribute_weights)[0]
    assert_close(plans.sum(1), attribute_weights)
    assert_close(plans.sum(2), torch.full((2, 4), 0.25), atol=1e-3, rtol=0)
    assert plans[0].argmax(1).tolist() == linear_sum_assignment(similarities[0], maximize=True)[1].tolist()


def test_promptsrc_ends_with_gaussian_weighted_average(build_method):
    method = build_method("promptsrc")
    for epoch in range(20):
        for prompt in method.parameters():
            prompt.data.fill_((epoch + 1) ** 2)
        method.end_epoch(epoch, 20)
    for prompt in method.parameters():
        assert_close(prompt.data, torch.full_like(prompt, 15**2 + 1**2))  # the second moment of N(15, 1)


def test_mmrlpp_combines_branches_on_training_task(build_method, images):
    scores = build_method("mmrlpp").eval()(images, TRAINING_CLASSES)
    assert_close(scores.logits, 0.7 * scores.main_logits + 0.3 * scores.token_logits)


@pytest.mark.parametrize(
    "classes", [UNSEEN_CLASSES, replace(TRAINING_CLASSES, source_domain=False)], ids=["unseen", "other_domain"]
)
def test_mmrlpp_uses_main_branch_outside_training_task(classes, build_method, images):
    scores = build_method("mmrlpp").eval()(images, classes)
    assert torch.equal(scores.logits, scores.main_logits)


def test_tip_adapter_is_invariant_to_class_imbalance(build_method, images, fixture_images):
    def compute_cache_logits_per_shot(shots):
        logits = build_method("tip_adapter", shots=shots)(images, TRAINING_CLASSES).logits
        return (logits - build_method("zero_shot")(images, TRAINING_CLASSES).logits) / len(shots)

    balanced_shots = fixture_images.shots
    imbalanced_shots = balanced_shots + 5 * [shot for shot in balanced_shots if shot.label == 0]
    assert_close(compute_cache_logits_per_shot(imbalanced_shots), compute_cache_logits_per_shot(balanced_shots))


@pytest.mark.parametrize(("labels", "expected_fit"), [([0, 1, 2, 0, 1, 2], True), ([0, 1, 2, 1, 2, 0], False)])
def test_tip_adapter_searches_by_leave_one_out(labels, expected_fit, build_method, images, fixture_images):
    """If each shot could use its own key, the search would select a sharpness that also fits the shuffled labels."""
    shots = [replace(shot, label=label) for shot, label in zip(fixture_images.shots, labels, strict=True)]
    method = build_method("tip_adapter", shots=shots, most_strength=100, most_sharpness=2000)
    method.finish((), TRAINING_CLASSES)
    assert (method(images, TRAINING_CLASSES).logits.argmax(1).tolist() == labels) == expected_fit
