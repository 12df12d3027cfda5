"""Full-size models with random weights, and images, so that the benchmark needs no download."""

import random
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import skimage.data
import torch
from PIL import Image

from sas.backbones.backbone import Backbone
from sas.data.classes import LabelSpace, build_label_space
from sas.data.dataset import Sample
from sas.data.images import View
from sas.testing.tiny_models import build_siglip_tokenizer
from sas.training.objective import LocalLossInputs

IMAGE_SIZE = (500, 375)  # ImageNet's most common
IMAGE_COUNT = 256


@dataclass
class BenchmarkInputs:
    directory: Path

    @cached_property
    def clip(self) -> str:
        """ViT-B/16 with CLIP's real vocabulary, since the length of a prompt decides its cost."""
        return _save_clip(self.directory / "clip", 224, vision_config={"patch_size": 16})

    @cached_property
    def narrow_clip(self) -> str:
        """ViT-B/16's 12 blocks per tower, at width 16, with 5 image tokens and 16 text positions."""
        widths = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
        return _save_clip(
            self.directory / "narrow_clip",
            32,
            vision_config={"patch_size": 16, **widths},
            text_config={"max_position_embeddings": 16, **widths},
            projection_dim=16,
        )

    @cached_property
    def siglip(self) -> str:
        from transformers import SiglipConfig, SiglipImageProcessor, SiglipModel

        directory = self.directory / "siglip"
        SiglipModel(SiglipConfig(text_config={"bos_token_id": None, "eos_token_id": 1})).save_pretrained(directory)
        build_siglip_tokenizer(directory).save_pretrained(directory)
        SiglipImageProcessor().save_pretrained(directory)
        return str(directory)

    def write_images(self, count: int = IMAGE_COUNT) -> list[Path]:
        """Write `count` distinct JPEG files, unless they exist, and return their paths."""
        names = ("astronaut", "chelsea", "coffee", "rocket")
        images = [Image.fromarray(getattr(skimage.data, name)()) for name in names]
        paths = [self.directory / f"{index}.jpg" for index in range(count)]
        for index, path in enumerate(paths):
            if not path.exists():
                image = images[index % len(images)]
                rng = random.Random(index)
                box = (rng.uniform(0, 80), rng.uniform(0, 80), *image.size)
                image.resize(IMAGE_SIZE, box=box).save(path, quality=90)
        return paths

    def build_shots(self, count: int, class_count: int, image_count: int = IMAGE_COUNT) -> list[Sample]:
        paths = self.write_images(image_count)
        return [Sample(paths[index % len(paths)], index % class_count) for index in range(count)]

    def build_local_loss_inputs(self, labels: range) -> LocalLossInputs:
        """Build three attributes per class, none of them shared, with 16 images each."""
        attributes = {label: build_attribute_texts(label, 3) for label in labels}
        views = [View(path) for path in self.write_images()[:16]]
        return LocalLossInputs(1.0, attributes, {text: views for texts in attributes.values() for text in texts})


def _save_clip(directory: Path, image_size: int, vision_config: dict, **config: object) -> str:
    from open_clip.tokenizer import SimpleTokenizer
    from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPTokenizer

    if not directory.exists():
        source = SimpleTokenizer()
        special = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
        vocabulary = {special.get(token, token): index for token, index in source.encoder.items()}
        torch.manual_seed(0)
        model = CLIPModel(CLIPConfig(vision_config={"image_size": image_size, **vision_config}, **config))
        model.save_pretrained(directory)
        CLIPTokenizer(vocabulary, list(source.bpe_ranks), model_max_length=77).save_pretrained(directory)
        CLIPImageProcessor(size={"shortest_edge": image_size}, crop_size=image_size).save_pretrained(directory)
    return str(directory)


def stub_text_embeddings(backbone: Backbone) -> Backbone:
    """Replace `embed_texts` by random features. The official code also embeds frozen prompts outside its steps."""
    backbone.embed_texts = lambda texts, truncate=False: torch.randn(
        len(texts), backbone.dimension, device=backbone.device
    )
    return backbone


def build_attribute_texts(label: int, count: int) -> list[str]:
    from open_clip import IMAGENET_CLASSNAMES

    colors = ("green", "white", "brown", "grey", "blue", "red", "black", "yellow", "pink", "orange")
    return [
        f"{color} {IMAGENET_CLASSNAMES[(label + 500) % len(IMAGENET_CLASSNAMES)].split()[-1]}"
        for color in colors[:count]
    ]


def build_imagenet_classes(count: int, attribute_count: int = 0) -> LabelSpace:
    """Build `count` evenly spaced ImageNet classes, since the first hundred are all animals."""
    from open_clip import IMAGENET_CLASSNAMES

    classes = build_label_space(
        (str(index), IMAGENET_CLASSNAMES[index * len(IMAGENET_CLASSNAMES) // count]) for index in range(count)
    )
    return LabelSpace(
        tuple(
            replace(class_info, attributes=tuple(build_attribute_texts(class_info.trained_index, attribute_count)))
            for class_info in classes
        )
    )
