"""The order of a run's stages. Stages compute and return; this module times them and writes their outputs."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

from sas.data.attributes import Attributes
from sas.errors import SasError
from sas.pipeline.checks import check_data, check_models
from sas.pipeline.context import RunContext
from sas.pipeline.dependencies import collect_dependencies, collect_probe_dependencies
from sas.pipeline.evaluate import build_run_results, run_evaluate_stage
from sas.pipeline.format1 import is_format1_result_current
from sas.pipeline.probe import run_probe_stage
from sas.pipeline.pseudo import run_pseudo_stage
from sas.pipeline.train import TrainedModels, run_train_stage
from sas.probing.attribute_file import dump_attributes
from sas.report.run_report import render_run_report
from sas.runs.model_file import save_models
from sas.runs.results import RunResults
from sas.utils.files import lock_directory

Stage = Literal["probe", "pseudo", "train", "eval"]


def run_pipeline(context: RunContext, last_stage: Stage = "eval") -> RunResults | None:
    """Run the stages up to `last_stage`, unless the directory holds the finished run.

    Every process of `context.distributed` must call this. The main process writes the files.

    Returns:
        The content of results.json if `last_stage` is "eval", and None otherwise.
    """
    timings: dict[str, float] = {}
    with _record_time(timings, "load"):
        is_finished = all(context.distributed.all_gather(is_run_finished(context)))
        if not is_finished:
            check_models(context)
            check_data(context)
    with _lock_run_directory(context):
        if not is_finished:
            return _run_stages(context, last_stage, timings)
        _write_inputs(context)  # the dataset may have moved
        return context.directory.read_results() if last_stage == "eval" else None


def _run_stages(context: RunContext, last_stage: Stage, timings: dict[str, float]) -> RunResults | None:
    is_main_process = context.distributed.is_main_process

    with _record_time(timings, "probe"):
        attributes = run_probe_stage(context)
        _write_attributes(context, attributes)
        dependencies = collect_dependencies(context)
    if last_stage == "probe":
        return None

    with _record_time(timings, "pseudo"):
        pseudo_categories = run_pseudo_stage(context, attributes)
        if is_main_process:
            context.directory.pseudo_images.write(
                pseudo_categories,
                context.task.training.classes,
                attributes,
                context.backbone.preprocessing,
                dependencies.fingerprint,
            )
    if last_stage == "pseudo":
        return None

    with _record_time(timings, "train"):
        models = run_train_stage(context, attributes, pseudo_categories)
    if last_stage == "train":
        _write_models(context, models, dependencies.fingerprint)
        return None

    with _record_time(timings, "eval"):
        evaluations = run_evaluate_stage(context, attributes, models)
    results = build_run_results(context, attributes, pseudo_categories, models, evaluations, dependencies)
    if is_main_process:
        with _record_time(timings, "report"):
            in_domain_evaluation = next(iter(evaluations.values()))
            report_html = render_run_report(results, context.task, attributes, pseudo_categories, in_domain_evaluation)
        results = results.model_copy(update={"timings": timings})
        # An earlier result and its model stay in place until everything that replaces them has been computed.
        _write_models(context, models, dependencies.fingerprint)
        context.directory.write_results(results, report_html)
    return results


def is_result_current(context: RunContext, results: RunResults) -> bool:
    """Return whether `results`, read from the context's directory, were computed from the current inputs."""
    if not context.directory.attributes_path.is_file():
        return False
    if results.dependencies is None:
        return is_format1_result_current(context, results)
    return collect_dependencies(context).is_compatible_with(results.dependencies)


def is_run_finished(context: RunContext) -> bool:
    """Return whether the directory holds current and intact outputs of every stage."""
    results = context.directory.read_results()
    if results is None:
        return False
    return is_result_current(context, results) and context.directory.has_intact_outputs(results.fingerprint)


@contextmanager
def _lock_run_directory(context: RunContext) -> Iterator[None]:
    """Lock the directory and check that it belongs to this run. Every process raises if the main process does."""
    with ExitStack() as stack:
        error_message = None
        if context.distributed.is_main_process:
            try:
                stack.enter_context(lock_directory(context.directory.path))
                context.directory.check_matches_inputs(context.config, context.task.sample_records)
            except SasError as error:
                error_message = str(error)
        if error_message := context.distributed.broadcast(error_message):
            raise SasError(error_message)
        yield


def _write_inputs(context: RunContext) -> None:
    if context.distributed.is_main_process:
        context.directory.write_inputs(context.config, context.task.dataset.source, context.task.sample_records)


def _write_attributes(context: RunContext, attributes: Attributes) -> None:
    """Write inputs.json, and attributes.yaml unless the user has edited it."""
    context.distributed.barrier()  # no process is still reading the old files
    _write_inputs(context)
    if context.distributed.is_main_process and not context.directory.has_edited_attributes():
        context.directory.write_attributes(dump_attributes(attributes).encode(), collect_probe_dependencies(context))
    context.distributed.barrier()


def _write_models(context: RunContext, models: TrainedModels, fingerprint: str) -> None:
    if context.distributed.is_main_process:
        context.directory.archive_results(fingerprint)
        save_models(context.directory.model_path, context.config, context.backbone, models.by_variant, models.refit)


@contextmanager
def _record_time(timings: dict[str, float], stage: str) -> Iterator[None]:
    start_time = time.monotonic()
    yield
    timings[stage] = round(time.monotonic() - start_time, 2)
