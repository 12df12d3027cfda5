"""The host's time per training step, which bounds a GPU's rate at the published batch sizes."""

from argparse import Namespace
from unittest.mock import patch

from sas.backbones.backbone import Backbone
from sas.backbones.hardware import select_hardware
from sas.backbones.loading import load_backbone
from sas.data.classes import LabelSpace
from sas.methods.building import build_method
from sas.training.trainer import Trainer
from scripts.benchmark.inputs import BenchmarkInputs, build_imagenet_classes, stub_text_embeddings
from scripts.benchmark.reference import load_reference_backbone
from scripts.benchmark.timing import measure_seconds, print_row, time_interleaved
from scripts.benchmark.trainers import METHODS, UNLIMITED_EPOCHS, build_reference_step, get_published_config

CLASS_COUNT = 5
SHOT_COUNT = 16 * CLASS_COUNT
STEPS_PER_ROUND = 30
WARMUP_STEP_COUNT = 5


def build_preloaded_trainer(
    name: str, backbone: Backbone, classes: LabelSpace, inputs: BenchmarkInputs, step_count: int, compiled: bool
) -> Trainer:
    """Return a trainer with the local loss on all classes. Images are decoded first, as a GPU's workers do."""
    config = get_published_config(name, compile=compiled, **UNLIMITED_EPOCHS)
    method = build_method(name, config.options, backbone, classes)
    shots = inputs.build_shots(SHOT_COUNT, len(classes))
    trainer = Trainer(method, classes, shots, config.train, 1, inputs.build_local_loss_inputs(range(len(classes))))
    host_batches = [trainer.batch_loader.dataset[step] for step in range(STEPS_PER_ROUND)]
    trainer.batch_loader.dataset = [host_batches[step % STEPS_PER_ROUND] for step in range(step_count)]
    trainer.batch_loader.worker_count = 0
    return trainer


@patch("sas.backbones.backbone.CPU_MICRO_BATCH_SIZE", 10**6)  # a GPU's batches are not split either
def benchmark_host_time(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Time steps on a CLIP of full depth and negligible arithmetic, against the reference without the local loss."""
    classes = build_imagenet_classes(CLASS_COUNT)
    hardware = select_hardware("fp32")
    backbone = stub_text_embeddings(load_backbone(inputs.narrow_clip, hardware))
    reference_backbone = stub_text_embeddings(load_reference_backbone(inputs.narrow_clip, hardware))
    step_count = WARMUP_STEP_COUNT + arguments.rounds * (WARMUP_STEP_COUNT + STEPS_PER_ROUND)
    for name in arguments.methods or METHODS:
        trainers = {
            mode: build_preloaded_trainer(name, backbone, classes, inputs, step_count, compiled=mode == "compiled")
            for mode in ("eager", "compiled")
        }
        steps = {mode: trainer.iterate_steps(range(step_count)).__next__ for mode, trainer in trainers.items()}
        steps["reference"] = build_reference_step(get_published_config(name), reference_backbone, classes, inputs)
        compilation_seconds = WARMUP_STEP_COUNT * measure_seconds(steps["compiled"], WARMUP_STEP_COUNT)
        candidates = {mode: (step, STEPS_PER_ROUND) for mode, step in steps.items()}
        times = time_interleaved(candidates, arguments.rounds, WARMUP_STEP_COUNT)
        reference_times = times.pop("reference")
        for mode, timings in times.items():
            print_row(f"{name}, {mode}", "reference", reference_times, timings, reference_times.format_ratio(timings))
        loss_error = max(
            abs(sum(compiled_terms.values()) / sum(eager_terms.values()) - 1)
            for eager_terms, compiled_terms in zip(
                *(trainer.flush_losses() for trainer in trainers.values()), strict=False
            )
        )
        print(f"Compiling took {compilation_seconds:.0f} s. Losses differ by a fraction of {loss_error:.0e} at most.")
