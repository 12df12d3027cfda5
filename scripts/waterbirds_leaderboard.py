"""Compare every mitigation and both shields on the same Waterbirds embeddings, grouped by the labels that they use.

    python scripts/waterbirds_leaderboard.py DATA/waterbirds --out runs/leaderboard

Each seed samples the same shots as `sas run`. Finished runs are cached in --out, so an interrupted call resumes.
"""

import argparse
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from sas.audit.config import AuditConfig
from sas.audit.dataset import NotApplicableError
from sas.audit.image_inputs import embed_inputs
from sas.audit.mitigations.registry import LEVELS, MITIGATIONS
from sas.audit.runner import AuditRunner
from sas.backbones.loading import load_backbone
from sas.data.loading import load_dataset
from sas.pipeline.context import RunContext, prepare_run
from sas.pipeline.recipes import load_config_overrides
from sas.pipeline.run import run_pipeline
from sas.utils.files import write_atomically, write_json

OVERRIDES_BY_SHOTS = {"16": ["shots=16"], "all": ["shots=all", "train.views=1"]}
# For the text-guided mitigations. The shields probe their attributes.
ATTRIBUTE_FILE_TEXT = """\
landbird: {spurious: [a land background, a forest, bamboo], core: [a short beak, small perching feet]}
waterbird: {spurious: [a water background, an ocean, a lake], core: [a long bill, webbed feet]}
"""
# The shields are applied to CLIP-Adapter, which trains on frozen embeddings, as the mitigations do.
COMMON_OVERRIDES = ["method=clip_adapter", "train.max_steps=300", "evaluation.saliency_classes=0"]
OVERRIDES_BY_SHIELD = {
    "CLIP-Adapter + neutral refit (the default shield)": [],
    "CLIP-Adapter + the paper's local loss": ["shield.weight=1", "shield.refit=false", "shield.stand_down=false"],
}
METRICS = ("worst_group", "train_weighted")

Scores = dict[str, Any]  # the keys of `METRICS`, and `level`: the group labels that the method uses

load_cached_backbone = cache(load_backbone)


def evaluate_mitigations(context: RunContext, attribute_path: Path) -> dict[str, Scores]:
    """Return each mitigation's scores by title. They use the run's shots and, as in their papers, all of `val`."""
    task = context.task
    dataset = replace(task.dataset, train=task.training.shots)
    runner = AuditRunner(embed_inputs(dataset, context.backbone, attribute_path), AuditConfig(seed=context.config.seed))
    # Groups are weighted by their size in the full training set, not in the shots.
    group_sizes = Counter((dataset.classes[sample.label].name, sample.group) for sample in task.full_train_samples)
    scores_by_title = {}
    for name, mitigation in MITIGATIONS.items():
        try:
            scores = runner.run_mitigation(name).model_dump(mode="json")
        except NotApplicableError as error:
            print(f"{mitigation.title}, {context.config.shots} shots, seed {context.config.seed}: {error}")
            continue
        train_weighted = np.average(
            [group["accuracy"] for group in scores["groups"]],
            weights=[group_sizes[group["class"], group["group"]] for group in scores["groups"]],
        )
        scores_by_title[mitigation.title] = scores | {"train_weighted": train_weighted}
    return scores_by_title


def evaluate_shield(context: RunContext, title: str) -> dict[str, Scores]:
    """Return the scores of the baseline and of the shielded model, by title."""
    models = run_pipeline(context).to_json()["models"]
    return {"CLIP-Adapter": models["baseline"] | {"level": "none"}, title: models["shielded"] | {"level": "none"}}


def format_leaderboard(scores_by_cell: Mapping[tuple[str, str], Sequence[Scores]]) -> str:
    """Format a Markdown table from the scores of each seed, by method title and key of `OVERRIDES_BY_SHOTS`."""

    def format_cell(title: str, shots: str, metric: str) -> str:
        values = [scores[metric] for scores in scores_by_cell.get((title, shots), [])]
        if len(values) < 2:
            return f"{values[0]:.1f} (1)" if values else "not run"
        return f"{np.mean(values):.1f} ± {np.std(values):.1f} ({len(values)})"

    columns = list(product(OVERRIDES_BY_SHOTS, METRICS))
    levels_by_title = {title: seed_scores[0]["level"] for (title, _), seed_scores in scores_by_cell.items()}
    rows = []
    for level, heading in LEVELS.items():
        rows.append([f"**{heading}**", *[""] * len(columns)])
        titles = [title for title, title_level in levels_by_title.items() if title_level == level]
        rows += [[title, *(format_cell(title, *column) for column in columns)] for title in titles]
    column_titles = [f"{shots} shots: {metric.replace('_', '-')}" for shots, metric in columns]
    header = ["Mean ± population standard deviation (seeds)", *column_titles]
    return tabulate(rows, header, tablefmt="github", disable_numparse=True) + "\n"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*", help="run settings, such as backbone=NAME")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="*", default=[1, 2, 3], help="the seeds at 16 shots")
    parser.add_argument("--full-seeds", type=int, nargs="*", default=[1], help="the seeds on the full training set")
    arguments = parser.parse_intermixed_args(argv)
    dataset = load_dataset(arguments.data)
    attribute_path = arguments.out / "attributes.yaml"
    write_atomically(attribute_path, ATTRIBUTE_FILE_TEXT)

    scores_by_cell: dict[tuple[str, str], list[Scores]] = {}
    for shots, seed in dict.fromkeys([*product(["16"], arguments.seeds), *product(["all"], arguments.full_seeds)]):
        overrides = [*COMMON_OVERRIDES, *OVERRIDES_BY_SHOTS[shots], *arguments.overrides, f"seed={seed}"]
        shield_scores = {}
        for shield_index, (title, shield_overrides) in enumerate(OVERRIDES_BY_SHIELD.items()):
            run_path = arguments.out / f"shield{shield_index}-{shots}-{seed}"
            run_overrides = load_config_overrides(None, overrides + shield_overrides)
            context = prepare_run(dataset, run_path, run_overrides, load_cached_backbone)
            shield_scores |= evaluate_shield(context, title)
        # Both shields have the same shots and backbone, so either context serves.
        cache_path = arguments.out / f"mitigations-{shots}-{seed}-{context.backbone.fingerprint[:8]}.json"
        if not cache_path.is_file():
            write_json(cache_path, evaluate_mitigations(context, attribute_path))
        for title, scores in (json.loads(cache_path.read_bytes()) | shield_scores).items():
            scores_by_cell.setdefault((title, shots), []).append(scores)

    leaderboard = format_leaderboard(scores_by_cell)
    write_atomically(arguments.out / "leaderboard.md", leaderboard)
    print(leaderboard)


if __name__ == "__main__":
    main()
