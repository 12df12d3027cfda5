"""Time and memory at ten times the size, from cached embeddings."""

from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import torch

from sas.backbones.embedding_cache import EmbeddingCache
from sas.config import ProbeConfig
from sas.data.classes import build_label_space
from sas.data.dataset import Sample
from sas.evaluation.metrics import compute_metrics
from sas.probing.concept_bottleneck import compute_attribute_weights
from sas.pseudo.retrieval import CORPUS_CHUNK_SIZE, search_top_k
from sas.shielding.refit import ModelOutputs, RefitData, fit_refit
from scripts.benchmark.inputs import BenchmarkInputs
from scripts.benchmark.memory import get_peak_memory_gigabytes
from scripts.benchmark.timing import measure_seconds, print_row

DIMENSION = 768
SHOT_COUNT = 16


def _generate_shots(class_count: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Generate features that overlap as real ones do, their labels, and the class centers."""
    centers = torch.randn(class_count, DIMENSION)
    labels = torch.arange(class_count).repeat_interleave(SHOT_COUNT)
    return 3 * torch.randn(DIMENSION) + centers[labels] + 2 * torch.randn(len(labels), DIMENSION), labels, centers


def time_probe(class_count: int, attribute_count: int) -> float:
    features, labels, centers = _generate_shots(class_count)
    config = ProbeConfig()
    texts = centers.repeat(attribute_count, 1) + 3 * torch.randn(class_count * attribute_count, DIMENSION)
    indices = [list(range(label, len(texts), class_count)) for label in range(class_count)]
    return measure_seconds(
        lambda: compute_attribute_weights(features.numpy(), labels.numpy(), texts.numpy(), indices, config)
    )


def time_refit(class_count: int) -> float:
    features, labels, centers = _generate_shots(class_count)
    shots, backgrounds, swapped = (
        ModelOutputs(image_features, *[image_features @ centers.T / 50] * 2)
        for image_features in (features, torch.randn_like(features), features.flip(1))
    )
    indices = torch.arange(len(labels))
    return measure_seconds(
        lambda: fit_refit(RefitData(shots, labels, backgrounds, indices, swapped, indices, indices.flip(0)))
    )


def time_search(vector_count: int, attribute_count: int) -> float:
    """Time a top-k search, including the reads from the embedding cache."""
    cache = EmbeddingCache(f"{vector_count:032}")
    chunks = [
        [f"{index:064}" for index in range(start, min(start + CORPUS_CHUNK_SIZE, vector_count))]
        for start in range(0, vector_count, CORPUS_CHUNK_SIZE)
    ]
    for keys in chunks:
        cache.write(dict(zip(keys, torch.randn(len(keys), DIMENSION).numpy(), strict=True)))
    stored = (cache.embed(keys, keys, lambda _: [], "") for keys in chunks)
    return measure_seconds(lambda: search_top_k(torch.randn(attribute_count, DIMENSION), stored, 64))


def time_metrics(image_count: int, class_count: int) -> float:
    labels = np.arange(image_count) % class_count
    samples = [Sample(f"{index}.jpg", int(label), str(index % 3)) for index, label in enumerate(labels)]
    classes = build_label_space((str(label), str(label)) for label in range(class_count))
    return measure_seconds(
        lambda: compute_metrics(np.random.permutation(labels), samples, classes, labels % 2 == 0, samples)
    )


CASES = [
    ("Probe: classes, attributes per class", time_probe, [(100, 2), (100, 20), (1000, 20)]),
    ("Refit: classes", time_refit, [(100,), (1000,)]),
    ("Search: vectors, attributes", time_search, [(100_000, 300), (1_000_000, 300)]),
    ("Metrics: test images, classes", time_metrics, [(5000, 1000), (50_000, 1000)]),
]


def _measure_case(function, sizes: tuple[int, ...]) -> tuple[str, str]:
    torch.manual_seed(0)
    return f"{function(*sizes):.2g} s", f"{get_peak_memory_gigabytes():.1f} GB"


def benchmark_growth(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    for title, function, cases in CASES:
        for sizes in cases:
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                print_row(
                    title,
                    ", ".join(f"{size:,}" for size in sizes),
                    *executor.submit(_measure_case, function, sizes).result(),
                )
