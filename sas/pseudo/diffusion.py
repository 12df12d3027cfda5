"""`pseudo.source=diffusion`: text-to-image generation from prompts that the MLLM writes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from sas.backbones.hardware import Hardware
from sas.backbones.hub import ModelSource, resolve_model_source, wrap_loading_errors
from sas.code_version import hash_code
from sas.config import DiffusionConfig
from sas.data.classes import build_pseudo_category
from sas.data.images import View, encode_image, load_image
from sas.distributed import SINGLE_PROCESS, DistributedContext
from sas.errors import SasError
from sas.mllm.client import MllmClient
from sas.mllm.types import MllmRequest, MllmResponse
from sas.probing.parsing import split_response_lines
from sas.pseudo.image_cache import generate_missing_images, get_cached_image_path
from sas.pseudo.types import PseudoImage
from sas.utils.files import derive_seed
from sas.utils.progress import logger

CONFIG_KEY = "pseudo.diffusion.model"
MAX_ATTEMPT_COUNT = 5  # per candidate, each with a new seed
ACCELERATOR_BATCH_SIZE = 8
# The documented settings of timestep-distilled models, which share their pipeline class with undistilled ones.
DISTILLED_SAMPLING_ARGUMENTS = {"num_inference_steps": 4, "guidance_scale": 0.0}
FLAGGED_IMAGE_SIZE = (1, 1)  # of the placeholder that is cached for an image that the safety checker flagged
PROMPT_REQUEST_TEMPLATE = (
    "Write {count} different prompts for a text-to-image model. Each describes, in one sentence, a realistic photo "
    "that shows only this: {attribute}. Include no other subject. Answer with one prompt on each line."
)


def resolve_diffusion_source(config: DiffusionConfig) -> ModelSource:
    """Resolve `config.model` to a pinned revision, without loading weights."""
    return resolve_model_source(config.model, CONFIG_KEY, "model_index.json")


@dataclass(frozen=True)
class _GenerationRequest:
    attribute: str
    candidate_index: int
    prompt: str
    attempt_index: int = 0


class DiffusionSource:
    """Generates each image from a separate seed into a separate cache file, so an interrupted run resumes."""

    def __init__(
        self,
        config: DiffusionConfig,
        mllm_client: MllmClient,
        hardware: Hardware,
        seed: int,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.config = config
        self.mllm_client = mllm_client
        self.hardware = hardware
        self.seed = seed
        self.distributed = distributed
        self.source = resolve_diffusion_source(config)
        self._code_hash = hash_code(__name__)

    @cached_property
    def pipeline(self) -> Any:
        from diffusers import DiffusionPipeline

        with wrap_loading_errors(self.config.model, CONFIG_KEY):
            pipeline = DiffusionPipeline.from_pretrained(
                self.source.location, dtype=self.hardware.dtype, **self.source.arguments
            )
        pipeline.set_progress_bar_config(disable=True)
        return pipeline.to(self.hardware.device)

    @cached_property
    def sampling_arguments(self) -> dict[str, float]:
        """The arguments of the pipeline call. A setting that is null takes the model's default."""
        configured = {"num_inference_steps": self.config.steps, "guidance_scale": self.config.guidance}
        defaults = DISTILLED_SAMPLING_ARGUMENTS if _is_timestep_distilled(self.pipeline) else {}
        arguments = defaults | {key: value for key, value in configured.items() if value is not None}
        logger.info(f"Sampling from {self.config.model} with {arguments or 'the defaults of its pipeline'}.")
        return arguments

    def collect_candidates(self, attributes: Sequence[str]) -> Mapping[str, Sequence[PseudoImage]]:
        requests = [
            _GenerationRequest(attribute, index, prompts[index % len(prompts)])
            for attribute, prompts in zip(attributes, self._request_prompts(attributes), strict=True)
            for index in range(self.config.candidates)
        ]
        images: dict[str, list[PseudoImage]] = {attribute: [] for attribute in attributes}
        for request in self._generate_with_retries(requests):
            origin = {"prompt": request.prompt, "seed": self._derive_seed(request), "redrawn": request.attempt_index}
            images[request.attribute].append(PseudoImage(View(self._get_cache_path(request)), origin))
        return images

    def _request_prompts(self, attributes: Sequence[str]) -> list[list[str]]:
        """Return the image prompts of each attribute. If the MLLM writes none, the pseudo category's prompt is used."""
        description = "Writing image prompts"
        requests = [
            MllmRequest(PROMPT_REQUEST_TEMPLATE.format(count=self.config.prompts, attribute=attribute))
            for attribute in attributes
        ]
        self.mllm_client.check_call_limit(len(self.mllm_client.filter_uncached_requests(requests)), description)
        return [
            _parse_prompts(response)[: self.config.prompts] or [build_pseudo_category(attribute).prompt]
            for attribute, response in zip(
                attributes, self.mllm_client.get_responses(requests, description), strict=True
            )
        ]

    def _generate_with_retries(self, requests: list[_GenerationRequest]) -> list[_GenerationRequest]:
        """Cache an image for each request, retrying those that the safety checker flags. Return the successful ones."""
        batch_size = self.config.batch_size or (1 if self.hardware.device.type == "cpu" else ACCELERATOR_BATCH_SIZE)
        successful_requests = []
        flagged_count = 0
        for _ in range(MAX_ATTEMPT_COUNT):
            requests_by_path = {self._get_cache_path(request): request for request in requests}
            generate_missing_images(
                requests_by_path, self._generate_batch, batch_size, "Generating pseudo images", self.distributed
            )
            retry_requests = []
            for request in requests:
                if load_image(self._get_cache_path(request)).size == FLAGGED_IMAGE_SIZE:
                    retry_requests.append(replace(request, attempt_index=request.attempt_index + 1))
                else:
                    successful_requests.append(request)
            flagged_count += len(retry_requests)
            requests = retry_requests
        if flagged_count:
            logger.info(
                f"The safety checker flagged {flagged_count} images. "
                f"{len(requests)} candidates were flagged in all {MAX_ATTEMPT_COUNT} attempts and are omitted."
            )
        return successful_requests

    def _generate_batch(self, requests: list[_GenerationRequest]) -> Iterator[bytes]:
        prompts = [request.prompt for request in requests]
        rngs = [torch.Generator().manual_seed(self._derive_seed(request)) for request in requests]
        try:
            output = self.pipeline(prompt=prompts, generator=rngs, **self.sampling_arguments)
        except torch.OutOfMemoryError as error:
            raise SasError(
                f"{self.config.model} ran out of device memory with a batch of {len(requests)} images. "
                "Reduce pseudo.diffusion.batch_size, or use a smaller pseudo.diffusion.model."
            ) from error
        flags = getattr(output, "nsfw_content_detected", None) or [False] * len(requests)
        for image, is_flagged in zip(output.images, flags, strict=True):
            yield encode_image(Image.new("RGB", FLAGGED_IMAGE_SIZE) if is_flagged else image, "PNG")

    def _derive_seed(self, request: _GenerationRequest) -> int:
        return derive_seed(self.seed, request.attribute, request.candidate_index, request.attempt_index) % 2**32

    def _get_cache_path(self, request: _GenerationRequest) -> Path:
        sampling = self.source.revision, self.config.steps, self.config.guidance, self.hardware.float_precision
        return get_cached_image_path(".png", self._code_hash, sampling, request.prompt, self._derive_seed(request))


def _is_timestep_distilled(pipeline: Any) -> bool:
    """Recognize SD-Turbo, SDXL-Turbo and FLUX.1 [schnell] by their configuration, which has no explicit flag."""
    if type(pipeline).__name__ == "FluxPipeline":
        return not pipeline.transformer.config.guidance_embeds
    scheduler_config = pipeline.scheduler.config
    # Undistilled models that use trailing timesteps, for a zero terminal SNR, predict the velocity instead.
    return (
        scheduler_config.get("timestep_spacing") == "trailing" and scheduler_config.get("prediction_type") == "epsilon"
    )


def _parse_prompts(response: MllmResponse) -> list[str]:
    """Return the distinct lines of `response`, without quotation marks and without a truncated last line."""
    lines = split_response_lines(response)
    if response.status == "cut_off":
        lines = lines[:-1]
    return list(dict.fromkeys(line.strip('"') for line in lines))
