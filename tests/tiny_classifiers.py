"""Tiny random image classifiers. Their labels are those of the `image_directory` fixture, in another order."""

import timm
import torch
from timm.data import create_transform, resolve_model_data_config
from timm.models import save_for_hf
from torch import nn
from torchvision.transforms import v2

LABEL_NAMES = ["plum", "Apple", "leaf"]
TRANSFORM = v2.Compose(
    [
        v2.Resize(20),
        v2.CenterCrop(16),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4]),
    ]
)


def build_module():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()]
    return nn.Sequential(*layers, nn.Linear(8, len(LABEL_NAMES)))


def save_timm_classifier(directory, label_names=LABEL_NAMES):
    torch.manual_seed(0)
    model = timm.create_model("test_resnet", num_classes=3)
    model_config = {"label_names": label_names}
    save_for_hf(model, directory, model_config, safe_serialization=True, data_config={"input_size": (3, 32, 32)})
    return directory


def save_transformers_classifier(directory):
    from transformers import DeiTImageProcessor, ViTConfig, ViTForImageClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = ViTConfig(
        **sizes, image_size=32, patch_size=16, id2label=dict(enumerate(LABEL_NAMES)), initializer_range=0.2
    )
    ViTForImageClassification(config).save_pretrained(directory)
    DeiTImageProcessor(size={"height": 40, "width": 40}, crop_size={"height": 32, "width": 32}).save_pretrained(
        directory
    )
    return directory


SAVERS = {"timm": save_timm_classifier, "transformers": save_transformers_classifier}


@torch.no_grad()
def compute_library_probabilities(library, directory, image):
    """Classify `image` with the library's own loading and preprocessing code. Keys are lowercase label names."""
    if library == "timm":
        model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
        logits = model(create_transform(**resolve_model_data_config(model))(image)[None])
        label_names = model.pretrained_cfg["label_names"]
    else:
        from transformers import AutoImageProcessor, AutoModelForImageClassification

        model = AutoModelForImageClassification.from_pretrained(directory)
        logits = model(**AutoImageProcessor.from_pretrained(directory)(images=image, return_tensors="pt")).logits
        label_names = model.config.id2label.values()
    return dict(zip(map(str.lower, label_names), logits.softmax(1)[0].tolist(), strict=True))
