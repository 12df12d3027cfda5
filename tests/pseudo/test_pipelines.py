"""Conformance of `DiffusionSource` with each pipeline: it must equal a plain call with the model's own settings."""

from functools import cache

import numpy as np
import pytest
import torch

from sas.config import DiffusionConfig, MllmConfig, RunConfig
from sas.errors import SasError
from sas.mllm.client import MllmClient
from sas.pipeline.recipes import load_config_overrides, resolve_config
from sas.pseudo.diffusion import DiffusionSource
from sas.settings import validate_settings
from tests.chat_server import serve_chat_completions
from tests.conftest import CPU
from tests.pseudo.tiny_pipelines import PIPELINE_BUILDERS, save_tiny_pipeline

# (steps, guidance), from each pipeline's signature or, for distilled models, from the diffusers documentation.
EXPECTED_SETTINGS = {
    "stable_diffusion": (50, 7.5),
    "sd_turbo": (4, 0.0),
    "sdxl": (50, 5.0),
    "sdxl_turbo": (4, 0.0),
    "flux_dev": (28, 3.5),
    "flux_schnell": (4, 0.0),
}


@pytest.fixture(scope="module")
def pipeline_directory(tmp_path_factory):
    return cache(lambda name: save_tiny_pipeline(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def create_source(pipeline_directory, httpserver):
    mllm_client = MllmClient(MllmConfig(**serve_chat_completions(httpserver)), CPU)

    def create_source(name, **settings):
        source = DiffusionSource(DiffusionConfig(model=str(pipeline_directory(name)), **settings), mllm_client, CPU, 1)
        if name.startswith("flux"):
            source.pipeline.default_sample_size = 8  # FLUX does not store its resolution, which would be 256 here
        return source

    return create_source


def assert_equals_plain_call(source, image, steps, guidance):
    rng = torch.Generator().manual_seed(image.origin["seed"])
    output = source.pipeline(image.origin["prompt"], generator=rng, num_inference_steps=steps, guidance_scale=guidance)
    np.testing.assert_allclose(np.asarray(image.view.load(), int), np.asarray(output.images[0], int), atol=1)


@pytest.mark.parametrize("name", PIPELINE_BUILDERS)
def test_batched_images_equal_plain_call_with_model_defaults(name, create_source):
    source = create_source(name, candidates=2, batch_size=2)
    images = source.collect_candidates(["snow"])["snow"]
    assert source.pipeline.guidance_scale == EXPECTED_SETTINGS[name][1]
    assert_equals_plain_call(source, images[1], *EXPECTED_SETTINGS[name])


def test_explicit_settings_override_model_defaults(create_source):
    source = create_source("sdxl_turbo", candidates=1, steps=2, guidance=2.0)
    assert_equals_plain_call(source, source.collect_candidates(["snow"])["snow"][0], 2, 2.0)


def test_batch_size_bounds_pipeline_calls_and_changes_no_dependency(create_source):
    source = create_source("sd_turbo", candidates=5, steps=1, batch_size=3)
    batch_sizes = []
    source.pipeline.unet.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
    source.collect_candidates(["snow"])
    assert batch_sizes == [3, 2]
    config = resolve_config({"pseudo": {"diffusion": {"batch_size": 3}}})
    assert config.dump_result_affecting_fields() == resolve_config({}).dump_result_affecting_fields()


def test_out_of_memory_error_names_batch_size(create_source):
    def raise_out_of_memory(module, inputs):
        raise torch.OutOfMemoryError

    source = create_source("sd_turbo", candidates=2, batch_size=2)
    source.pipeline.unet.register_forward_pre_hook(raise_out_of_memory)
    with pytest.raises(SasError, match=r"batch of 2 images\. Reduce pseudo\.diffusion\.batch_size"):
        source.collect_candidates(["snow"])


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        (None, {}, (30, 7.5)),
        (None, {"pseudo.diffusion.model": f"{DiffusionConfig().model}@main"}, (30, 7.5)),
        (None, {"pseudo.diffusion.model": "stabilityai/sdxl-turbo"}, (None, None)),
        (None, {"pseudo.diffusion.model": "stabilityai/sdxl-turbo", "pseudo.diffusion.steps": 30}, (30, None)),
        ("paper", {"pseudo.diffusion.model": "models/stable-diffusion"}, (30, 7.5)),
    ],
)
def test_resolved_config_records_sampling_settings(recipe, overrides, expected):
    config = resolve_config(load_config_overrides(recipe, overrides))
    assert (config.pseudo.diffusion.steps, config.pseudo.diffusion.guidance) == expected
    assert config.mllm.temperature == 0.7
    assert validate_settings(RunConfig, config.model_dump(mode="json"), "config.yaml") == config
