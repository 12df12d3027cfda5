import pytest
import torch
from PIL import Image
from timm.data import create_transform
from torch import nn
from torchvision import transforms
from torchvision.models import ResNet18_Weights

from sas.backbones.classifier_preprocessing import convert_image_processor, convert_torchvision_transform
from sas.backbones.image_classifier import ModuleClassifier, load_classifier
from sas.data.classes import build_label_space
from sas.errors import SasError
from tests.tiny_classifiers import LABEL_NAMES, TRANSFORM, build_module, save_timm_classifier

IMAGE = Image.effect_mandelbrot((301, 200), (-2, -1, 1, 1), 20).convert("RGB")


def compute_pixels(preprocessing):
    return preprocessing.normalize_images([preprocessing.resize(IMAGE)], torch.device("cpu"))[0]


@pytest.mark.parametrize(
    "transform",
    [
        TRANSFORM,
        transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()]),
        ResNet18_Weights.DEFAULT.transforms(),
        create_transform(64, crop_pct=0.875, interpolation="bicubic"),
        create_transform(64, crop_pct=0.9, crop_mode="squash"),
    ],
    ids=["v2", "square", "torchvision_weights", "timm_center", "timm_squash"],
)
def test_converted_transform_gives_same_pixels(transform):
    torch.testing.assert_close(compute_pixels(convert_torchvision_transform(transform)), transform(IMAGE))


@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("ViTImageProcessor", {}),
        ("DeiTImageProcessor", {}),
        ("BitImageProcessor", {}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 384}}),
    ],
)
def test_converted_image_processor_gives_same_pixels(class_name, options):
    import transformers

    processor = getattr(transformers, class_name)(**options)
    expected_pixels = processor(images=IMAGE, return_tensors="pt").pixel_values[0]
    assert (compute_pixels(convert_image_processor(processor)) - expected_pixels).abs().mean() < 0.002


@pytest.mark.parametrize(
    ("extra_step", "message"),
    [
        (transforms.RandomHorizontalFlip(), "contains RandomHorizontalFlip"),
        (transforms.Lambda(lambda pixels: pixels.flip(0)), "preprocessing is not supported"),
        (transforms.Grayscale(), "preprocessing is not supported"),
    ],
)
def test_transform_with_unsupported_step_raises(extra_step, message):
    with pytest.raises(SasError, match=message):
        convert_torchvision_transform(transforms.Compose([*TRANSFORM.transforms, extra_step]))


@pytest.mark.parametrize(
    ("model", "label_names", "message"),
    [
        (nn.Sequential(build_module(), nn.Softmax(1)), LABEL_NAMES, "Remove a final softmax"),
        (build_module(), LABEL_NAMES[:2], "3 outputs but 2 label names"),
    ],
)
def test_module_with_unsupported_output_raises(model, label_names, message):
    with pytest.raises(SasError, match=message):
        ModuleClassifier(model, TRANSFORM, label_names)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return load_classifier(str(save_timm_classifier(tmp_path_factory.mktemp("timm"))))


def test_match_labels_uses_ids_or_names_in_any_order(classifier):
    assert classifier.match_labels(build_label_space(enumerate_names("apple", "leaf", "plum"))) == [1, 2, 0]
    assert classifier.match_labels(build_label_space([("leaf", "a"), ("plum", "b"), ("Apple", "c")])) == [2, 0, 1]


def enumerate_names(*names):
    return [(str(index), name) for index, name in enumerate(names)]


@pytest.mark.parametrize("names", [("apple", "leaf"), ("apple", "fig", "plum"), ("apple", "fig", "leaf", "plum")])
def test_match_labels_error_lists_both_sides(names, classifier):
    with pytest.raises(SasError, match=rf"Classifier \(3\): Apple, leaf, plum\n  Dataset \(\d\): {', '.join(names)}"):
        classifier.match_labels(build_label_space(enumerate_names(*names)))


def test_timm_model_without_label_names_raises(tmp_path):
    with pytest.raises(SasError, match='Add "label_names"'):
        load_classifier(str(save_timm_classifier(tmp_path, label_names=None)))


def test_transformers_model_without_trained_head_raises(tmp_path):
    from transformers import ViTConfig, ViTModel

    config = ViTConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    ViTModel(config).save_pretrained(tmp_path)
    with pytest.raises(SasError, match=r"no weights for classifier\.bias"):
        load_classifier(str(tmp_path))
