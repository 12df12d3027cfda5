"""The revision of a local MLLM's outputs, which the response cache and the dependencies of a run record."""

import json

from sas.backbones.hub import ModelSource, resolve_model_source

CONFIG_KEY = "mllm.model"
RESCORED_SUFFIX = "+rescored"
# These models keep `rope_deltas` between calls. The first release did not reset it, so its scores for them are wrong.
RESCORED_MODEL_TYPES = frozenset(
    {"cohere_compass", "cosmos3_edge", "cosmos3_omni", "ernie4_5_vl_moe", "exaone4_5", "glm46v", "glm4v", "glm4v_moe"}
    | {"glm_image", "glm_ocr", "hunyuan_vl", "hy_v4_vl", "hyperclovax_vision_v2", "minicpmv4_7", "ovis2_5"}
    | {"paddleocr_vl", "qwen2_5_omni", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_5_moe", "qwen3_omni_moe"}
    | {"qwen3_vl", "qwen3_vl_moe", "qwen4", "qwen4_exp", "qwen4_moe"}
)


def resolve_mllm_source(model_name: str) -> ModelSource:
    """Resolve `mllm.model` to a pinned revision, without loading weights."""
    return resolve_model_source(model_name, CONFIG_KEY)


def get_output_revision(source: ModelSource) -> str:
    """Return the model's revision, with `RESCORED_SUFFIX` if the first release's outputs for it are invalid."""
    try:
        model_type = json.loads(source.marker_path.read_bytes()).get("model_type")
    except ValueError:  # loading the model reports the invalid file
        model_type = None
    return source.revision + RESCORED_SUFFIX if model_type in RESCORED_MODEL_TYPES else source.revision
