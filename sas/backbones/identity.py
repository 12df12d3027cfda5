"""A cache of `Backbone.identity`, so that a finished run can be verified without loading its models.

An identity is a function of the model's files, of the code that loads them, and of the libraries' versions. The cache
key covers all three. A model for which no key can be computed is not cached.
"""

import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import torch

from sas.backbones.backbone import Backbone
from sas.backbones.hardware import Hardware
from sas.backbones.hub import resolve_model_source, use_cache_if_hub_is_unresponsive, wrap_loading_errors
from sas.backbones.image_classifier import ImageClassifier, load_classifier
from sas.backbones.loading import (
    OPEN_CLIP_CONFIG_NAME,
    OPEN_CLIP_PREFIX_PATTERN,
    load_backbone,
    parse_architecture_and_tag,
    resolve_transformers_source,
)
from sas.cache import get_cache_directory
from sas.code_version import collect_modules
from sas.errors import SasError
from sas.utils.files import hash_file, hash_json
from sas.utils.tensors import read_tensors, write_tensors

ModelRole = Literal["backbone", "classifier"]

LOADING_PACKAGES = ("open_clip_torch", "timm", "tokenizers", "torch", "torchvision", "transformers")


def load_and_record_backbone(name: str, hardware: Hardware) -> Backbone:
    """Call `load_backbone`, and cache the identity of its result."""
    backbone = load_backbone(name, hardware)
    _write_identity(name, "backbone", backbone.identity)
    return backbone


def load_and_record_classifier(name: str, device: torch.device) -> ImageClassifier:
    """Call `load_classifier`, and cache the identity of its result."""
    classifier = load_classifier(name, device)
    _write_identity(name, "classifier", classifier.identity)
    return classifier


def read_identity(name: str, role: ModelRole) -> list[object] | None:
    """Return the identity that loading the model `name` would give now, or None if it is not cached."""
    with suppress(SasError, OSError):
        if content := read_tensors(_get_cache_path(name, role)):
            return content[1]["identity"]
    return None


def _write_identity(name: str, role: ModelRole, identity: list[object]) -> None:
    with suppress(SasError, OSError):  # the cache may be read-only
        write_tensors(_get_cache_path(name, role), {}, {"identity": identity})


def _get_cache_path(name: str, role: ModelRole) -> Path:
    revisions = _resolve_backbone_revisions(name) if role == "backbone" else [resolve_model_source(name, role).revision]
    # Unlike `hash_code`, these hashes differ between releases with the same `ALGORITHM_VERSION`.
    code_hashes = {module: code.code_hash for module, code in collect_modules([__name__]).items()}
    key = hash_json(role, revisions, code_hashes, [version(package) for package in LOADING_PACKAGES])
    return get_cache_directory() / "identities" / f"{key[:32]}.safetensors"


def _resolve_backbone_revisions(name: str) -> list[str]:
    """Return the revisions of everything that `load_backbone(name)` reads, without loading it."""
    location = OPEN_CLIP_PREFIX_PATTERN.sub("", name)
    is_directory = Path(location).expanduser().is_dir()
    if not is_directory and (architecture_and_tag := parse_architecture_and_tag(location)):
        return _resolve_tag_revisions(*architecture_and_tag)
    if location == name and (source := resolve_transformers_source(name)):
        return ["transformers", source.revision]
    source = resolve_model_source(location, "backbone", OPEN_CLIP_CONFIG_NAME)
    if is_directory:  # it contains its tokenizer
        return ["open_clip", source.revision]
    model_config = json.loads(source.marker_path.read_bytes()).get("model_cfg", {})
    return ["open_clip", source.revision, *_resolve_tokenizer_revisions(model_config)]


def _resolve_tag_revisions(architecture: str, tag: str) -> list[str]:
    from open_clip import get_model_config, get_pretrained_cfg
    from open_clip.pretrained import download_pretrained

    pretrained_config = get_pretrained_cfg(architecture, tag)
    repository = pretrained_config.get("hf_hub", "").rpartition("/")[0]
    with wrap_loading_errors(architecture, "backbone"), use_cache_if_hub_is_unresponsive(repository):
        checkpoint_hash = hash_file(Path(download_pretrained(pretrained_config)))
    return [architecture, tag, checkpoint_hash, *_resolve_tokenizer_revisions(get_model_config(architecture))]


def _resolve_tokenizer_revisions(model_config: dict) -> list[str]:
    """Return the revision of an open_clip model's tokenizer, if that has its own hub repository."""
    name = model_config.get("text_cfg", {}).get("hf_tokenizer_name")
    return [resolve_model_source(name, "backbone", "tokenizer_config.json").revision] if name else []
