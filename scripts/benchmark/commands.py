"""Wall-clock time of whole commands and public calls."""

import csv
import os
import random
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import sas
from sas.data.demo import create_demo_dataset
from sas.data.images import View
from sas.testing.tiny_models import save_clip, save_segmenter
from scripts.benchmark.inputs import BenchmarkInputs
from scripts.benchmark.timing import Timings, measure_seconds, print_row

SIZES = ((5, 20), (50, 100))  # (class count, images per class)
PIL_IMAGE_COUNT = 100


def time_command(
    *arguments: object, expects_failure: bool = False, environment: Mapping[str, str] | None = None
) -> float:
    def run() -> None:
        process = subprocess.run(
            [sys.executable, "-m", "sas", *map(str, arguments)],
            capture_output=True,
            text=True,
            env={**os.environ, **(environment or {})},
        )
        if bool(process.returncode) != expects_failure:
            raise RuntimeError(f"sas {arguments[0]} gave {process.returncode}: {process.stderr[-2000:]}")

    return measure_seconds(run)


def benchmark_rerun(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Time `sas run` with the local loss from an empty cache, and again with another lambda."""
    data = arguments.data or create_demo_dataset(inputs.directory / "demo")
    for method in arguments.methods or ["coop"]:
        os.environ["SAS_CACHE_DIR"] = tempfile.mkdtemp(dir=inputs.directory)
        first, second = (
            Timings(
                [
                    time_command(
                        "run",
                        data,
                        "--out",
                        inputs.directory / f"{method}{weight}",
                        f"method={method}",
                        f"shield.weight={weight}",
                    )
                ]
            )
            for weight in (1, 2)
        )
        print_row(f"A second run, {method}", "the first", first, second, first.format_ratio(second))


def benchmark_commands(inputs: BenchmarkInputs, arguments: Namespace) -> None:
    """Time each command with tiny random models, which isolates the cost of `sas` itself."""
    columns = [
        _time_commands(inputs.directory, class_count, images_per_class) for class_count, images_per_class in SIZES
    ]
    print_row(
        "Command",
        *(
            f"{class_count} classes, {class_count * images_per_class:,} images"
            for class_count, images_per_class in SIZES
        ),
    )
    for name in columns[0]:
        print_row(name, *(f"{column[name]:.2g} s" for column in columns))


def write_tiny_run_inputs(directory: Path, class_count: int, images_per_class: int) -> tuple[Path, list[str]]:
    """Write a dataset, attributes and tiny models. Return the dataset's path and the overrides of `sas run`."""
    data = _write_dataset(directory, class_count, images_per_class)
    torch.manual_seed(0)
    save_clip(directory / "clip")
    save_segmenter(directory / "segmenter")
    overrides = [f"backbone={directory / 'clip'}", f"pseudo.object_model={directory / 'segmenter'}"]
    overrides += [f"attributes={directory / 'attributes.yaml'}", "pseudo.gate=false", "shield.stand_down=false"]
    return data, overrides


def _time_commands(parent_directory: Path, class_count: int, images_per_class: int) -> dict[str, float]:
    """Time the commands in order. Later ones use the cache of earlier ones, as they do for a user."""
    directory = parent_directory / str(class_count)
    data, overrides = write_tiny_run_inputs(directory, class_count, images_per_class)
    run = directory / "run"
    backbone = overrides[0]
    classifier = f"classifier={_save_classifier(directory / 'classifier', class_count)}"
    image_paths = sorted(directory.glob("*.jpg"))
    sweep = ["sweep", directory / "sweep.yaml", "--data", directory, *overrides]
    sweep_paths = directory / "coop", directory / "clip_adapter"
    # Where this names no GPU, the workers run on the CPU.
    worker_environment = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES") or "0"}
    worker_options = ["--gpus", 0, "--jobs-per-gpu", 2, "method=clip_adapter"]
    return {
        "`--help`": time_command("--help"),
        "A mistyped key": time_command("run", data, "--out", run, "shot=4", expects_failure=True),
        **{
            f"`data check`, {path.suffix}": time_command(
                "data", "check", path, environment={"SAS_CACHE_DIR": tempfile.mkdtemp(dir=parent_directory)}
            )
            for path in (data, *_convert_table(data))
        },
        "`data plant`": time_command(
            "data", "plant", data, "--out", directory / "planted", "--kind", "tag", "--per-class", 4
        ),
        "`embed`": time_command("embed", data, "--out", directory / "all.npz", backbone),
        "`run`": time_command("run", data, "--out", run, *overrides),
        "`run` again": time_command("run", data, "--out", run, *overrides),
        "`run classifier=`": time_command("run", data, "--out", directory / "classifier_run", *overrides, classifier),
        "`predict`, all images": time_command("predict", run, *image_paths),
        "`export`": time_command("export", run, "--out", directory / "export"),
        "`sweep`, 2 seeds": time_command(*sweep, "--out", sweep_paths[0]),
        "`sweep` of another method, 2 workers": time_command(
            *sweep, "--out", sweep_paths[1], *worker_options, environment=worker_environment
        ),
        "`table`": time_command("table", sweep_paths[0]),
        "`table`, 2 sweeps, paper layout": time_command(
            "table", *sweep_paths, "--layout", "paper", "--format", "latex"
        ),
        "`audit`": time_command("audit", directory / "all.npz", "--out", directory / "audit"),
        "`cache info`": time_command("cache", "info"),
        **_time_run_calls(run, directory),
        **_time_model_calls(run, image_paths),
    }


def _time_run_calls(run: Path, directory: Path) -> dict[str, float]:
    """Time the public calls that take a run or a dataset, in this process."""
    audit = partial(sas.run_audit, directory / "all.npz", directory / "audit_call", mitigations=["dfr"])
    return {
        "`sas.run`, new directory": measure_seconds(lambda: sas.run(run, directory / "run_call")),
        "`sas.run` again": measure_seconds(lambda: sas.run(run)),
        "`load_run`": measure_seconds(lambda: sas.load_run(run)),
        "`load_splits`, decoding every shot": measure_seconds(lambda: list(sas.load_splits(run).train)),
        "`run_audit`, one mitigation": measure_seconds(audit),
    }


def _time_model_calls(run: Path, paths: list[Path]) -> dict[str, float]:
    """Time the public calls that load or apply a run's model, in this process."""
    model = sas.load_model(run)
    backbone = model.backbone
    names = model.classes.names

    def preprocess(image: Image.Image) -> torch.Tensor:
        return backbone.preprocessing.normalize_images([backbone.preprocessing.resize(image)], backbone.device)[0]

    shield = sas.load_shield(run, names, preprocess)
    labels = torch.arange(16 * len(names)) % len(names)
    pixels = backbone.load_pixel_values([View(path) for path in paths[: len(labels)]])
    pil_images = [View(path).load() for path in paths[:PIL_IMAGE_COUNT]]
    texts = backbone.embed_texts(names)

    def step() -> None:
        extended = shield.extend(pixels[:32], labels[:32])
        shield.split(torch.zeros(len(extended), len(names) + len(shield.prompts)))

    def score(batch: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = backbone.encode_images(batch)
        return features @ texts.T, features

    return {
        "`load_model`": measure_seconds(lambda: sas.load_model(run)),
        "`model.predict`, all images": measure_seconds(lambda: model.predict(paths)),
        f"`model.predict`, {PIL_IMAGE_COUNT} PIL images": measure_seconds(lambda: model.predict(pil_images)),
        "`load_shield`": measure_seconds(lambda: sas.load_shield(run, names, preprocess)),
        "`shield.extend` and `split`, 32 images": measure_seconds(step, 10),
        "`shield.refit`": measure_seconds(lambda: shield.refit(score, [(pixels, labels)])),
    }


def _save_classifier(directory: Path, class_count: int) -> Path:
    """Save a tiny random timm classifier with the labels of `_write_dataset`."""
    import timm

    model = timm.create_model("test_resnet", num_classes=class_count)
    model_config = {"label_names": [f"kind {label}" for label in range(class_count)]}
    data_config = {"input_size": (3, 32, 32)}
    timm.models.save_for_hf(model, directory, model_config, safe_serialization=True, data_config=data_config)
    return directory


def _convert_table(csv_path: Path) -> tuple[Path, Path]:
    """Write a CSV table as Parquet and as xlsx, and return both paths."""
    from openpyxl import Workbook
    from pyarrow import Table, parquet

    parquet_path, xlsx_path = csv_path.with_suffix(".parquet"), csv_path.with_suffix(".xlsx")
    header, *rows = csv.reader(csv_path.read_text().splitlines())
    parquet.write_table(Table.from_arrays(list(zip(*rows, strict=True)), header), parquet_path)
    workbook = Workbook()
    for row in (header, *rows):
        workbook.active.append(row)
    workbook.save(xlsx_path)
    return parquet_path, xlsx_path


def _write_dataset(directory: Path, class_count: int, images_per_class: int) -> Path:
    directory.mkdir()
    pixel_rng = np.random.default_rng(0)
    group_rng = random.Random(0)
    lines = ["path,label,split,group"]
    for index in range(class_count * images_per_class):
        label = index % class_count
        split = "train" if index < class_count * images_per_class * 0.8 else "test"
        pixels = pixel_rng.normal(60 + 130 * label / class_count, 50, (8, 8, 3)).clip(0, 255).astype(np.uint8)
        Image.fromarray(pixels).resize((256, 256)).save(directory / f"{index}.jpg")
        lines.append(f"{index}.jpg,kind {label},{split},{group_rng.choice('ab')}")
    entries = (f"kind {label}: {{spurious: [place {label}, thing {label}]}}" for label in range(class_count))
    (directory / "attributes.yaml").write_text("\n".join(entries))
    (directory / "sweep.yaml").write_text("{datasets: [images.csv], seeds: [1, 2]}")
    (directory / "images.csv").write_text("\n".join(lines))
    return directory / "images.csv"
