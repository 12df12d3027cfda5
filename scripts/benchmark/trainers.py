"""Training steps at each method's published batch size."""

from argparse import Namespace
from collections.abc import Callable
from functools import cache
from itertools import product

import torch

from sas.backbones.backbone import Backbone
from sas.backbones.hardware import select_hardware
from sas.backbones.loading import load_backbone
from sas.config import RunConfig, TrainConfig
from sas.data.classes import LabelSpace
from sas.data.dataset import get_views
from sas.data.loading import load_dataset
from sas.methods.building import build_method
from sas.pipeline.context import prepare_run
from sas.pipeline.recipes import load_config_overrides, resolve_config
from sas.pipeline.run import run_pipeline
from sas.training.dataloader import sample_fixed_views
from sas.training.trainer import Trainer
from scripts.benchmark.inputs import BenchmarkInputs, build_imagenet_classes, stub_text_embeddings
from scripts.benchmark.reference import compute_base_loss, load_reference_backbone
from scripts.benchmark.timing import Timings, measure_seconds, print_row, time_interleaved

METHODS = ("cocoop", "maple", "promptsrc", "coop")
SHOT_COUNT = 16
UNLIMITED_EPOCHS = {"epochs": 10**6}


def get_published_config(name: str, **train: object) -> RunConfig:
    return resolve_config({"method": name, "schedule": "published", "train": train})


def build_reference_step(
    config: RunConfig, backbone: Backbone, classes: LabelSpace, inputs: BenchmarkInputs
) -> Callable[[], None]:
    """Return the reference's step function. Its batch is preloaded on the device."""
    method = build_method(config.method, config.options, backbone, classes).train()
    optimizer = torch.optim.SGD(method.parameters(), config.train.warmup_rate, config.train.momentum)
    shots = inputs.build_shots(config.train.batch_size, len(classes))
    pixels = backbone.load_pixel_values(get_views(shots))
    labels = torch.tensor([shot.label for shot in shots], device=backbone.device)

    def run_step() -> None:
        loss = compute_base_loss(method, pixels, labels, classes)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return run_step


def build_trainer_step(
    config: RunConfig, backbone: Backbone, classes: LabelSpace, shots, pseudo=None
) -> Callable[[], None]:
    """Return the trainer's step function, which includes decoding and augmentation."""
    method = build_method(config.method, config.options, backbone, classes)
    return Trainer(method, classes, shots, config.train, 1, pseudo).iterate_steps(range(10**6)).__next__


def benchmark_steps(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Time steps against the reference, with and without the local loss."""
    classes = build_imagenet_classes(arguments.classes)
    default_hardware = select_hardware()
    backbones = {}
    reference_backbones = {}
    for precision in dict.fromkeys(["fp32", default_hardware.precision]):
        hardware = select_hardware(precision)
        backbones[precision] = stub_text_embeddings(load_backbone(inputs.clip, hardware))
        reference_backbones[precision] = stub_text_embeddings(load_reference_backbone(inputs.clip, hardware))
    on_cpu = default_hardware.device.type == "cpu"
    default_precision = default_hardware.precision
    for name in arguments.methods or METHODS:
        config = get_published_config(name, compile=arguments.compile, **UNLIMITED_EPOCHS)
        # In a whole epoch, exactly a tenth of the images belong to the selected classes.
        steps_per_epoch = (5 if config.train.batch_size % 2 == 0 else 10) * (1 if on_cpu else 10)
        shots = inputs.build_shots(steps_per_epoch * config.train.batch_size, len(classes))
        reference_step_count = 1 if on_cpu else 5
        all_labels = range(len(classes))
        selected_labels = range(0, len(classes), 10)
        candidates = {
            f"reference {precision}": (build_reference_step(config, backbone, classes, inputs), reference_step_count)
            for precision, backbone in reference_backbones.items()
        }
        candidates |= {
            precision: (build_trainer_step(config, backbone, classes, shots), steps_per_epoch)
            for precision, backbone in backbones.items()
        }
        candidates["all"] = (
            build_trainer_step(
                config, backbones[default_precision], classes, shots, inputs.build_local_loss_inputs(all_labels)
            ),
            1 if on_cpu else steps_per_epoch,
        )
        candidates["tenth"] = (
            build_trainer_step(
                config, backbones[default_precision], classes, shots, inputs.build_local_loss_inputs(selected_labels)
            ),
            steps_per_epoch,
        )
        times = time_interleaved(candidates, arguments.rounds, warmup_count=_get_warmup_count(default_hardware.device))
        for precision in backbones:
            _print_comparison(f"{name}, {precision}", "reference fp32", times["reference fp32"], times[precision])
        if default_precision != "fp32":
            _print_comparison(
                f"{name}, {default_precision}",
                f"reference {default_precision}",
                times[f"reference {default_precision}"],
                times[default_precision],
            )
        for precision in reference_backbones:
            _print_comparison(
                f"{name}, {default_precision}, SAS on all classes",
                f"reference {precision}",
                times[f"reference {precision}"],
                times["all"],
            )
        _print_comparison(
            f"{name}, {default_precision}, SAS on 10%", "ours without SAS", times[default_precision], times["tenth"]
        )
        del candidates


def benchmark_cached_views(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Extrapolate CoOp's 200 epochs on 16 shots from 20 steps and from embedding the views of a few shots."""
    classes = build_imagenet_classes(arguments.classes)
    view_count = TrainConfig().views
    config = get_published_config("coop", views=view_count, **UNLIMITED_EPOCHS)
    backbone = load_backbone(inputs.clip)
    shots = inputs.build_shots(config.train.batch_size * (1 if backbone.device.type == "cpu" else 8), len(classes))
    backbone.encode_images(backbone.load_pixel_values(get_views(shots[:4])))
    views = [view for shot in shots for view in sample_fixed_views(shot.view, config.train)]
    embedding_seconds = measure_seconds(lambda: backbone.embed_images(views)) / len(shots) * SHOT_COUNT * len(classes)
    reference = build_reference_step(
        config, load_reference_backbone(inputs.clip, select_hardware("fp32")), classes, inputs
    )
    candidates = {"reference": (reference, 1), "ours": (build_trainer_step(config, backbone, classes, shots), 20)}
    times = time_interleaved(candidates, arguments.rounds, warmup_count=_get_warmup_count(backbone.device))
    step_count = 200 * (SHOT_COUNT * len(classes) // config.train.batch_size)
    total_timings = Timings([embedding_seconds + step_count * step for step in times["ours"].seconds])
    _print_comparison(
        f"coop, 200 epochs, {view_count} views",
        "reference fp32",
        Timings([step_count * step for step in times["reference"].seconds]),
        total_timings,
    )


def compare_view_accuracy(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Evaluate CoOp on pretrained SigLIP, with cached views and with a new crop every time. Each round is a seed."""
    values = {"shots": 4, "probe.skip": True, "train": {"batch_size": 10, "max_steps": 60}}
    dataset = load_dataset(arguments.data)
    backbone_loader = cache(load_backbone)
    for seed, views in product(range(1, arguments.rounds + 1), (TrainConfig().views, None)):
        overrides = load_config_overrides(None, values | {"seed": seed, "train.views": views})
        results = run_pipeline(
            prepare_run(dataset, inputs.directory / f"views-{views}-{seed}", overrides, backbone_loader)
        )
        accuracies = (f"{variant} {results.models[variant].accuracy:.1f}" for variant in ("zero_shot", "baseline"))
        print_row(f"seed {seed}", f"views={views}", *accuracies)


def _get_warmup_count(device: torch.device) -> int:
    return 1 if device.type == "cpu" else 40


def _print_comparison(title: str, baseline: str, baseline_timings: Timings, timings: Timings) -> None:
    print_row(title, baseline, baseline_timings, timings, baseline_timings.format_ratio(timings))
