"""Load a backbone by name, freeze it and move it to its device."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from sas.backbones.backbone import Backbone
from sas.backbones.hardware import Hardware, select_hardware
from sas.backbones.hub import (
    OPEN_CLIP_PREFIX,
    ModelSource,
    resolve_model_source,
    use_cache_if_hub_is_unresponsive,
    wrap_loading_errors,
)
from sas.cache import enforce_cache_limit
from sas.errors import SasError, check_onnx_is_installed

OPEN_CLIP_PREFIX_PATTERN = re.compile(f"^({OPEN_CLIP_PREFIX})?(hf-hub:|local-dir:)?")
OPEN_CLIP_CONFIG_NAME = "open_clip_config.json"
QUICK_GELU_SCALE = 1.702


def load_backbone(name: str, hardware: Hardware | None = None) -> Backbone:
    """Load a frozen backbone.

    Args:
        name: A hub name or a directory of a transformers or open_clip model, or an open_clip `ARCHITECTURE/TAG`. A
            transformers hub name may end in `@REVISION`. The prefix `open_clip:`, `hf-hub:` or `local-dir:` selects
            open_clip.
        hardware: The device and precision. The default is the fastest available.
    """
    hardware = hardware or select_hardware()
    if hardware.precision == "int8":
        check_onnx_is_installed("precision=int8")
    enforce_cache_limit()  # every command that writes to the cache loads a backbone first
    with wrap_loading_errors(name, "backbone"):
        backbone = _load_with_library(name, hardware)
    for tower in (backbone.text, backbone.image):
        tower.to(hardware.device).eval().requires_grad_(False)
        fold_quick_gelu(tower.blocks)
        # Autocast would convert these frozen matrices at every call. Norms and the residual stream stay in fp32.
        for module in tower.modules():
            if isinstance(module, nn.Linear):
                module.to(hardware.dtype)
    if hardware.precision == "int8":
        from sas.backbones.quantization import QuantizedImageEncoder

        backbone.quantized_encoder = QuantizedImageEncoder(
            backbone.image, backbone.preprocessing.size, backbone.fingerprint
        )
    return backbone


def _load_with_library(name: str, hardware: Hardware) -> Backbone:
    """Load `name` with its library, and import only that one: each takes seconds to import."""
    location = OPEN_CLIP_PREFIX_PATTERN.sub("", name)
    directory = Path(location).expanduser()
    architecture_and_tag = None if directory.is_dir() else parse_architecture_and_tag(location)
    if location == name and not architecture_and_tag and (source := resolve_transformers_source(name)):
        from sas.backbones.transformers_models import load_transformers

        return load_transformers(source, hardware)

    from sas.backbones.open_clip_models import load_open_clip, load_open_clip_by_tag

    if directory.is_dir() or directory.is_absolute() or "local-dir:" in name:
        return load_open_clip(f"{OPEN_CLIP_PREFIX}{directory.resolve()}", f"local-dir:{directory}", hardware)
    if architecture_and_tag or "/" not in location:
        return load_open_clip_by_tag(*architecture_and_tag or (location, ""), hardware)
    with use_cache_if_hub_is_unresponsive(location):
        return load_open_clip(f"{OPEN_CLIP_PREFIX}{location}", f"hf-hub:{location}", hardware)


def parse_architecture_and_tag(name: str) -> tuple[str, str] | None:
    """Split `ViT-B-16/openai`, `ViT-B-16:openai` or OpenAI's `ViT-B/16`. Return None for an unknown architecture."""
    # `open_clip.list_models` lists the same directory, but importing it would delay every transformers model.
    spec = find_spec("open_clip")
    assert spec and spec.origin
    architectures = {path.stem for path in Path(spec.origin).with_name("model_configs").glob("*.json")}
    architecture, _, tag = name.replace(":", "/").rpartition("/")
    for candidate in [(architecture.replace("/", "-"), tag), (name.replace("/", "-"), "")]:
        if candidate[0] in architectures:
            return candidate
    return None


def resolve_transformers_source(name: str) -> ModelSource | None:
    """Resolve a hub name or directory, or return None if it holds a model for open_clip only."""
    try:
        source = resolve_model_source(name, "backbone")
    except SasError:
        if _has_open_clip_config(name):
            return None
        raise
    # open_clip's timm repositories also have a config.json, which describes their image tower to timm.
    is_transformers_config = "model_type" in json.loads(source.marker_path.read_bytes())
    return source if is_transformers_config or not _has_open_clip_config(name) else None


def _has_open_clip_config(name: str) -> bool:
    if (directory := Path(name).expanduser()).is_dir():  # resolving a directory would hash its weights
        return (directory / OPEN_CLIP_CONFIG_NAME).is_file()
    try:
        resolve_model_source(name, "backbone", OPEN_CLIP_CONFIG_NAME)
    except SasError:
        return False
    return True


@torch.no_grad()
def fold_quick_gelu(blocks: nn.ModuleList) -> None:
    """Replace QuickGELU, `x sigmoid(a x) = silu(a x) / a`, by one SiLU kernel and fold `a` into adjacent weights."""
    for block in blocks:
        layers = dict(block.get_submodule("mlp").named_children())
        linear_layers = [layer for layer in layers.values() if isinstance(layer, nn.Linear)]
        quick_gelu_names = [name for name, layer in layers.items() if type(layer).__name__.startswith("QuickGELU")]
        if len(layers) == 3 and len(linear_layers) == 2 and quick_gelu_names:
            for tensor in linear_layers[0].parameters():
                tensor.mul_(QUICK_GELU_SCALE)
            linear_layers[1].weight.div_(QUICK_GELU_SCALE)
            block.set_submodule(f"mlp.{quick_gelu_names[0]}", nn.SiLU())
