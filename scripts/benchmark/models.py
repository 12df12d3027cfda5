"""Embedding and MLLM throughput, against transformers as its documentation uses it."""

import os
import tempfile
from argparse import Namespace
from functools import partial

import torch
from PIL import Image
from torch.nn.functional import normalize

from sas.backbones.backbone import Backbone
from sas.backbones.hardware import select_hardware
from sas.backbones.loading import load_backbone
from sas.config import RunConfig
from sas.data.dataset import Sample, get_views, subsample_evenly
from sas.data.images import View
from sas.data.loading import load_dataset
from sas.mllm.client import MllmClient
from sas.mllm.types import MAX_PREFILLED_TOKENS
from sas.probing.extraction import AttributeExtractor
from scripts.benchmark.inputs import BenchmarkInputs, build_imagenet_classes
from scripts.benchmark.timing import measure_seconds, print_row, time_interleaved

TRANSFORMERS_BATCH_SIZE = 32
INT8_IMAGE_COUNT = 100


def benchmark_embedding(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Time the embedding of JPEG files with SigLIP."""
    from transformers import AutoImageProcessor, AutoModel

    name = inputs.siglip if arguments.random_weights else RunConfig().backbone
    backbone = load_backbone(name)
    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModel.from_pretrained(name).to(backbone.device)
    paths = inputs.write_images(TRANSFORMERS_BATCH_SIZE if backbone.device.type == "cpu" else 2048)
    features = {}

    @torch.no_grad()
    def embed_with_transformers() -> None:
        batches = (
            paths[start : start + TRANSFORMERS_BATCH_SIZE] for start in range(0, len(paths), TRANSFORMERS_BATCH_SIZE)
        )
        pixels = (processor([Image.open(path) for path in batch], return_tensors="pt") for batch in batches)
        features["transformers"] = torch.cat(
            [model.get_image_features(**batch.to(model.device)).pooler_output for batch in pixels]
        )

    def embed_with_sas(backbone: Backbone) -> None:
        os.environ["SAS_CACHE_DIR"] = tempfile.mkdtemp(dir=inputs.directory)
        features[backbone.hardware.precision] = backbone.embed_images([View(path) for path in paths])

    precision = backbone.hardware.precision
    candidates = {"transformers": (embed_with_transformers, 1), precision: (partial(embed_with_sas, backbone), 1)}
    if backbone.device.type == "cpu":
        quantized_backbone = load_backbone(name, select_hardware("int8"))
        print(f"Quantizing took {measure_seconds(lambda: quantized_backbone.embed_images([View(paths[0])])):.0f} s.")
        candidates["int8"] = (partial(embed_with_sas, quantized_backbone), 1)
    times = time_interleaved(candidates, arguments.rounds)
    baseline_times = times.pop("transformers")
    for candidate, timings in times.items():
        cosine = torch.cosine_similarity(features[candidate], features["transformers"]).min()
        title = f"Embedding {len(paths)} JPEG files, {candidate}, minimum cosine {cosine:.5f}"
        print_row(title, "transformers", baseline_times, timings, baseline_times.format_ratio(timings))

    matrix_size = 2048 if backbone.device.type == "cpu" else 8192
    matrix = torch.randn(matrix_size, matrix_size, device=backbone.device, dtype=backbone.hardware.dtype)
    peak = 2 * matrix_size**3 / min(measure_seconds(lambda: matrix @ matrix, 3) for _ in range(3))
    tokens = backbone.image.embed(backbone.load_pixel_values([View(paths[0])])).shape[1]
    parameter_count = sum(weight.numel() for weight in backbone.image.blocks.parameters())
    flop_count = 2 * tokens * (parameter_count + 2 * tokens * backbone.image.width * len(backbone.image.blocks))
    peak_fraction = flop_count * len(paths) / times[precision].median / peak
    print(f"{precision} is at {peak_fraction:.0%} of the matrix-product peak of {peak / 1e9:.0f} GFLOP/s.")


def compare_int8_accuracy(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Compare SigLIP's features and zero-shot predictions in fp32 and int8, on a sample of validation images."""
    dataset = load_dataset(arguments.data)
    samples = subsample_evenly(dataset.validation, INT8_IMAGE_COUNT)
    backbones = [load_backbone(RunConfig().backbone, select_hardware(precision)) for precision in ("fp32", "int8")]
    features = torch.stack([backbone.embed_images(get_views(samples)) for backbone in backbones])
    predictions = (features @ normalize(backbones[0].embed_texts(dataset.classes.prompts)).T).argmax(dim=2)
    accuracies = 100 * (predictions == torch.tensor([sample.label for sample in samples])).float().mean(dim=1)
    cosines = torch.cosine_similarity(*features)
    print_row("Dataset", "Images", "Mean cosine", "Minimum cosine", "Changed predictions", "fp32", "int8")
    changed_count = int((predictions[0] != predictions[1]).sum())
    cells = f"{cosines.mean():.4f}", f"{cosines.min():.4f}", changed_count, *(f"{value:.1f}" for value in accuracies)
    print_row(dataset.name, len(samples), *cells)


def benchmark_probing(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Time the MLLM's generated responses for one class."""
    config = RunConfig()
    hardware = select_hardware()
    mllm_client = MllmClient(config.mllm, hardware)
    shots = [Sample(path, 0) for path in inputs.write_images(config.probe.images)]
    questions = AttributeExtractor(mllm_client, build_imagenet_classes(1), shots, config.probe).requests
    model = mllm_client.backend
    answers = {}

    @torch.inference_mode()
    def generate_sequentially() -> None:
        for question in questions:
            batch = model.tokenize_requests([question], [question.prefill]).to(hardware.device, hardware.dtype)
            output = model.model.generate(**batch, max_new_tokens=MAX_PREFILLED_TOKENS, do_sample=False)
            tokens = output[0, batch["input_ids"].shape[1] :]
            answers["transformers", question] = model.processor.decode(tokens, skip_special_tokens=True).strip()

    def generate_batched() -> None:
        model.send_requests(questions, lambda question, answer: answers.update({("sas", question): answer.text}))

    times = time_interleaved(
        {"transformers": (generate_sequentially, 1), "sas": (generate_batched, 1)}, arguments.rounds
    )
    title = f"{len(questions)} answers of the MLLM"
    print_row(
        title,
        "one `generate` each",
        times["transformers"],
        times["sas"],
        times["transformers"].format_ratio(times["sas"]),
    )
    equal_count = sum(answers["sas", question] == answers["transformers", question] for question in questions)
    print(f"{equal_count} answers are the same.")
