"""The checks and cost estimate of `sas sweep --dry-run`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sas.config import MllmConfig, RunConfig
from sas.errors import SasError
from sas.mllm.openai_backend import OpenAIBackend
from sas.pipeline.checks import check_models
from sas.pipeline.context import RunContext
from sas.pipeline.probe import estimate_max_calls
from sas.pipeline.run import is_run_finished
from sas.probing.extraction import AttributeExtractor
from sas.sweeps.config import Job
from sas.sweeps.directory import SweepDirectory
from sas.utils.files import hash_json

# Typical file sizes.
DIFFUSION_IMAGE_BYTES = 450_000
PSEUDO_IMAGE_BYTES = 30_000
REPORT_BYTES = 3_000_000
FLOAT32_BYTES = 4

JobStatus = Literal["finished", "to run", "cannot run"]


@dataclass
class CostEstimate:
    job_statuses: dict[str, JobStatus] = field(default_factory=dict)  # by job name
    errors: list[str] = field(default_factory=list)  # without duplicates
    request_count: int = 0
    disk_bytes: int = 0


class CachedWorkCost(NamedTuple):
    """The cost of the work that jobs share through the cache."""

    request_count: int
    disk_bytes: int


def estimate_sweep_cost(directory: SweepDirectory, jobs: Sequence[Job]) -> CostEstimate:
    """Check `jobs`, and estimate upper bounds on their MLLM requests and disk usage. Shared work is counted once."""
    directory.check_is_usable()
    estimate = CostEstimate()
    endpoint_errors: dict[MllmConfig, str | None] = {}
    costs_by_key: dict[str, CachedWorkCost] = {}
    for job in jobs:
        try:
            context = directory.open_run(job)
            if is_run_finished(context):
                estimate.job_statuses[job.name] = "finished"
                continue
            check_models(context)
            _check_endpoint(context, endpoint_errors)
            if (key := _hash_cached_work(context)) not in costs_by_key:
                costs_by_key[key] = _estimate_cached_work_cost(context)
            pseudo_image_count = _count_max_shielded_attributes(context) * context.config.pseudo.images
            estimate.disk_bytes += REPORT_BYTES + pseudo_image_count * PSEUDO_IMAGE_BYTES
            estimate.job_statuses[job.name] = "to run"
        except SasError as error:
            estimate.job_statuses[job.name] = "cannot run"
            if str(error) not in estimate.errors:
                estimate.errors.append(str(error))
    estimate.request_count = sum(cost.request_count for cost in costs_by_key.values())
    estimate.disk_bytes += sum(cost.disk_bytes for cost in costs_by_key.values())
    return estimate


def _check_endpoint(context: RunContext, endpoint_errors: dict[MllmConfig, str | None]) -> None:
    """Raise if the run needs an endpoint that does not work. `endpoint_errors` caches one check per endpoint."""
    config = context.config
    if not _runs_probe(config) and config.pseudo.source != "diffusion":
        return
    if config.mllm not in endpoint_errors and isinstance(backend := context.mllm_client.backend, OpenAIBackend):
        try:
            backend.check_endpoint(requires_images=_runs_probe(config))
            endpoint_errors[config.mllm] = None
        except SasError as error:
            endpoint_errors[config.mllm] = str(error)
    if message := endpoint_errors.get(config.mllm):
        raise SasError(message)


def _runs_probe(config: RunConfig) -> bool:
    return config.attributes is None and not config.probe.skip


def _hash_cached_work(context: RunContext) -> str:
    """Return a key that is equal for runs that share their MLLM responses, generated images and embeddings."""
    return hash_json(
        context.config.model_dump(mode="json", include={"backbone", "attributes", "mllm", "pseudo"}),
        context.config.probe.model_dump(exclude={"threshold", "minimum_weight", "steady"}),
        context.task.sample_records,
    )


def _count_max_shielded_attributes(context: RunContext) -> int:
    class_count = max(1, round(context.config.shield.share * len(context.task.training.classes)))
    return class_count * context.config.probe.attributes


def _estimate_cached_work_cost(context: RunContext) -> CachedWorkCost:
    config = context.config
    training = context.task.training
    diffusion_attribute_count = _count_max_shielded_attributes(context) if config.pseudo.source == "diffusion" else 0
    request_count = diffusion_attribute_count  # one request per attribute writes its diffusion prompts
    if _runs_probe(config):
        extractor = AttributeExtractor(context.mllm_client, training.classes, training.shots, config.probe)
        request_count = estimate_max_calls(extractor, config)
    diffusion_image_count = diffusion_attribute_count * config.pseudo.diffusion.candidates
    composite_count = 2 * len(training.shots)  # one background and one swap per shot
    view_count = len(training.shots) * (config.train.views or 1)
    embedding_count = len(context.task.test_paths) + view_count + composite_count + diffusion_image_count
    disk_bytes = (
        embedding_count * context.backbone.dimension * FLOAT32_BYTES
        + diffusion_image_count * DIFFUSION_IMAGE_BYTES
        + composite_count * PSEUDO_IMAGE_BYTES
    )
    return CachedWorkCost(request_count, disk_bytes)
