"""The deterministic CLIP model, method weights and images that `official_outputs.json` was computed from.

Each tensor is seeded by its name, with NumPy's legacy generator, whose output is stable across versions.
"""

import json
import math
import zlib
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from sas.backbones.backbone import ImageBatch
from sas.data.classes import ClassInfo, LabelSpace
from sas.data.dataset import Sample, get_views
from sas.methods.registry import get_method_class

TEMPLATE = "a photo of a {}, a type of pet."
TRAINED = LabelSpace(
    (
        ClassInfo("0", "pug", TEMPLATE, ("a flat face", "a curled tail"), 0),
        ClassInfo("1", "great pyrenees", TEMPLATE, ("thick white fur", "dark eyes"), 1),
        ClassInfo("2", "american pit bull terrier", TEMPLATE, ("a broad head", "short hair"), 2),
    )
)
UNSEEN = LabelSpace(
    (
        ClassInfo("3", "sphynx", TEMPLATE, ("no fur", "large ears")),
        ClassInfo("4", "shiba inu", TEMPLATE, ("a red coat", "pointed ears")),
    )
)
# Options keep their default values where possible, so that the defaults are compared too.
OPTIONS = {
    "zero_shot": {},
    "coop": {},
    "cocoop": {},
    "kgcoop": {},
    "maple": {},
    "promptsrc": {},
    "lasp": {"unseen_names": True},
    "tcp": {"template": "{}, a type of pet."},
    "argue": {"unseen_names": True},
    "clip_adapter": {},
    "tip_adapter": {"crops": 2, "most_strength": 50, "most_sharpness": 50},
    "tip_adapter_f": {"crops": 2},
    "clip_lora": {"dropout": 0, "template": "a photo of a {}."},
    "mmrlpp": {},
}
NOISE_SEED = 0  # the first random number with this seed enables LASP's noise
# Tip-Adapter derives each shot's crop seed from the file's bytes, which differ between Pillow versions.
CROP_SEEDS = (
    319058566179444576,
    430959697719145355,
    48322931628654938,
    841792257460335322,
    514126050109641356,
    76282867599678856,
)


def generate_noise(name, shape):
    return torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def is_norm_scale(name):
    return "ln_" in name and name.endswith("weight")


def save_clip(output_directory, text_width=128, image_width=192, dimension=128):
    """Save a CLIP with OpenAI's architecture and weight names, 12 blocks per tower and 4 patches per image."""
    import open_clip

    config = {
        "embed_dim": dimension,
        "quick_gelu": True,
        "vision_cfg": {"image_size": 32, "patch_size": 16, "layers": 12, "width": image_width},
        "text_cfg": {"layers": 12, "width": text_width, "heads": text_width // 64},
    }
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in open_clip.CLIP(**config).state_dict().items()}
    state = {"logit_scale": torch.tensor(math.log(100))}
    for name, shape in shapes.items():
        if shape:
            scale = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.1
            state[name] = scale * generate_noise(name, shape) + is_norm_scale(name)
    save_file(state, output_directory / "open_clip_model.safetensors")
    (output_directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return output_directory


def save_samples(output_directory, prefix, count):
    """Save images of 4 x 4 color blocks: a class-specific pattern plus noise."""
    samples = []
    for index in range(count):
        label = index % len(TRAINED)
        path = output_directory / f"{prefix}{index}.png"
        block_colors = (
            128 + 40 * generate_noise(f"class {label}", (4, 4, 3)) + 40 * generate_noise(path.name, (4, 4, 3))
        )
        Image.fromarray(block_colors.clamp(0, 255).byte().numpy().repeat(8, 0).repeat(8, 1)).save(path)
        samples.append(Sample(path, label))
    return samples


def build_seeded_method(name, backbone, shots, validation):
    """Build a method with seeded random parameters, so that no gradient is zero and no two layers are equal."""
    method_class = get_method_class(name)
    method = method_class(backbone, TRAINED, method_class.Options(**OPTIONS[name]))
    method.unseen_classes = UNSEEN
    with patch("sas.methods.tip_adapter.derive_seed", side_effect=CROP_SEEDS):
        method.prepare(shots, TRAINED)
    if name == "tip_adapter":
        method.finish(validation, TRAINED)
    if name != "tip_adapter_f":
        for parameter_name, parameter in method.named_parameters():
            parameter.data = 0.05 * generate_noise(parameter_name, parameter.shape) + is_norm_scale(parameter_name)
    return method


def compute_outputs(method, samples):
    """Return the logits in evaluation mode, and the loss and gradients of one training step."""
    images = ImageBatch(method.backbone.load_pixel_values(get_views(samples)))
    with torch.no_grad():
        outputs = {"logits": method.eval()(images, TRAINED).logits, "unseen_logits": method(images, UNSEEN).logits}
    if parameters := dict(method.named_parameters()):
        torch.manual_seed(NOISE_SEED)
        scores = method.train()(images, TRAINED)
        labels = torch.tensor([sample.label for sample in samples])
        loss = method.classification_loss(scores, labels) + sum(scores.losses.values())
        gradients = dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))
        outputs |= {"loss": loss.detach(), "gradients": gradients}
    return outputs


def summarize_gradient(name, gradient):
    """Return the L2 norm and a random projection, which detects an error in any element without storing the tensor."""
    return [gradient.norm().item(), (gradient * generate_noise(f"sketch {name}", gradient.shape)).sum().item()]
