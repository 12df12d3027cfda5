"""The peak memory of training at 1,000 classes."""

import resource
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from sas.backbones.loading import load_backbone
from sas.methods.building import build_method
from sas.methods.registry import METHODS, get_method_class
from sas.training.trainer import train_method
from scripts.benchmark.inputs import BenchmarkInputs, build_imagenet_classes, stub_text_embeddings
from scripts.benchmark.timing import print_row
from scripts.benchmark.trainers import get_published_config

CLASS_COUNT = 1000
CPL_BATCH_SIZE = 1  # CPL encodes one prompt per image and class


def get_peak_memory_gigabytes() -> float:
    """Return the peak memory of the GPU if there is one, otherwise of the process."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved() / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def benchmark_memory(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Train every method at its published batch size and 16 shots per class, with the local loss on all classes."""
    _ = inputs.clip, inputs.write_images()
    for name in arguments.methods or METHODS:
        if torch.cuda.is_available():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            print_row(name, *_measure_training_memory(inputs, name))
        else:  # a process's peak cannot be reset
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                print_row(name, *executor.submit(_measure_training_memory, inputs, name).result())


def _measure_training_memory(inputs: BenchmarkInputs, name: str) -> tuple[str, str]:
    backbone = stub_text_embeddings(load_backbone(inputs.clip))
    classes = build_imagenet_classes(CLASS_COUNT, attribute_count=3)
    overrides = {"max_steps": 1 if backbone.device.type == "cpu" else 8}
    if name == "cpl":
        overrides["batch_size"] = CPL_BATCH_SIZE
    if not get_method_class(name).needs_pixels:  # a frozen image tower runs in micro-batches at any batch size
        overrides["views"] = 1
    config = get_published_config(name, **overrides)
    method = build_method(name, config.options, backbone, classes)
    shots = inputs.build_shots(16 * CLASS_COUNT, CLASS_COUNT, image_count=4)
    train_method(
        method,
        classes,
        shots,
        config.train,
        1,
        inputs.build_local_loss_inputs(range(CLASS_COUNT)),
        validation=shots[:4],
    )
    return f"batch of {config.train.batch_size}", f"{get_peak_memory_gigabytes():.1f} GB"
