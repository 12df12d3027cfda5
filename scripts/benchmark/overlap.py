"""How well decoding overlaps a model whose latency, like a GPU's, uses no CPU."""

import os
import tempfile
import time
from argparse import Namespace
from itertools import batched

import torch
from torch import Tensor

from sas.backbones.loading import load_backbone
from sas.data.images import View
from sas.evaluation.classifier import score_views
from sas.methods.building import build_method
from sas.methods.method import Method, Scores
from scripts.benchmark.inputs import BenchmarkInputs, build_imagenet_classes, stub_text_embeddings
from scripts.benchmark.timing import Timings, measure_seconds, print_row, time_interleaved

IMAGE_COUNT = 1024
LATENCY_FACTORS = (0.5, 1.0, 2.0)  # the model's time as a multiple of the decoding time


class StubMethod(Method):
    """Stands in for a method that runs the image tower."""

    needs_pixels = True

    def forward(self, images, classes, candidates=None) -> Scores:
        features = self.backbone.encode_images(images.pixels)
        return Scores(features[:, : len(classes)], features)


def benchmark_overlap(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Time embedding and evaluation against the slower of decoding alone and computing alone."""
    backbone = stub_text_embeddings(load_backbone(inputs.clip))
    views = [View(path) for path in inputs.write_images(IMAGE_COUNT)]
    classes = build_imagenet_classes(10)
    methods = [build_method("zero_shot", {}, backbone, classes)]
    methods += [StubMethod(backbone, classes, StubMethod.Options()) for _ in range(2)]
    seconds_per_image = 0.0

    def encode_with_fixed_latency(pixels: Tensor) -> Tensor:
        time.sleep(seconds_per_image * len(pixels))
        return torch.ones(len(pixels), backbone.dimension, device=backbone.device)

    def decode() -> None:
        for _ in backbone.iterate_pixel_values(views):
            pass

    def compute() -> None:
        for batch in batched(views, backbone.batch_size, strict=False):
            for _ in range(pass_count):
                encode_with_fixed_latency(batch)

    def run_with_empty_cache() -> None:
        os.environ["SAS_CACHE_DIR"] = tempfile.mkdtemp(dir=inputs.directory)
        score_views([(method, classes) for method in methods[:pass_count]], views)

    backbone.encode_images = encode_with_fixed_latency
    decoding_seconds = measure_seconds(decode)
    candidates = {"decode": (decode, 1), "compute": (compute, 1), "both": (run_with_empty_cache, 1)}
    for title, pass_count in [("Embedding", 1), ("Evaluating three models", len(methods))]:
        for factor in LATENCY_FACTORS:
            seconds_per_image = factor * decoding_seconds / len(views) / pass_count
            times = time_interleaved(candidates, arguments.rounds)
            slower = Timings(list(map(max, times["decode"].seconds, times["compute"].seconds, strict=True)))
            ratio = times["both"].format_ratio(slower)
            print_row(f"{title}, model at {factor:g}x decoding", "the slower alone", slower, times["both"], ratio)
