"""Build the tables of docs/results/reproduction.md from the run records in results/, or print the runs' commands.

python -m scripts.reproduction tables
python -m scripts.reproduction commands --data ROOT --out DIRECTORY
"""

import argparse
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any, Literal

from pydantic import BaseModel
from scipy.stats import t as student_t

from sas.settings import read_yaml

REPOSITORY_ROOT = Path(__file__).parent.parent
RESULTS_DIRECTORY = REPOSITORY_ROOT / "results"
PAGE_PATH = REPOSITORY_ROOT / "docs" / "results" / "reproduction.md"
PUBLISHED_PATH = REPOSITORY_ROOT / "sas" / "third_party" / "published.yaml"
TABLE_PATTERN = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# A baseline and a shielded run form a pair when they agree on these settings.
PAIRING_KEYS = ("method", "seed", "precision", "train.views", "evaluation.split", "evaluation.images")


class RunRecord(BaseModel):
    """One line of a results/*/*.jsonl file."""

    dataset: str  # the name in published.yaml
    data_directory: str  # relative to the data root
    variant: str  # "baseline", or a description of the pseudo categories of a shielded run
    recipe: str
    settings: dict[str, Any]  # dotted overrides of the recipe; paths are relative to the repository root
    accuracies: dict[Literal["base", "new", "counter"], float]
    image_counts: dict[Literal["base", "new", "counter"], int]
    epoch_losses: list[float]
    environment: dict[str, str]

    @property
    def pairing_key(self) -> tuple[Hashable, ...]:
        return self.dataset, *map(self.settings.get, PAIRING_KEYS)


def read_records(directory: Path = RESULTS_DIRECTORY) -> list[RunRecord]:
    paths = sorted(directory.glob("*/*.jsonl"))
    return [RunRecord.model_validate_json(line) for path in paths for line in path.read_bytes().splitlines()]


def group_records(records: Sequence[RunRecord]) -> list[list[RunRecord]]:
    """Group the records that differ only in their seed."""
    groups = defaultdict(list)
    for record in records:
        settings = tuple(item for item in sorted(record.settings.items()) if item[0] != "seed")
        groups[record.dataset, settings].append(record)
    return list(groups.values())


def format_accuracy(accuracies: Sequence[float]) -> str:
    """Format the mean, with the sample standard deviation if there are several seeds."""
    return f"{mean(accuracies):.2f}" + (f" ± {stdev(accuracies):.2f}" if len(accuracies) > 1 else "")


def format_gain(gains: Sequence[float]) -> str:
    """Format the mean of paired differences, with its 95% t-interval if there are several seeds."""
    if len(gains) == 1:
        return f"{gains[0]:+.1f}"
    half_width = student_t.ppf(0.975, len(gains) - 1) * stdev(gains) / len(gains) ** 0.5
    return f"{mean(gains):+.1f} [{mean(gains) - half_width:+.1f}, {mean(gains) + half_width:+.1f}]"


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows))


def build_baseline_table(records: Sequence[RunRecord]) -> str:
    """Tabulate each baseline's base and new accuracy beside the published ones."""
    published = read_yaml(PUBLISHED_PATH)["base_to_new"]["figures"]
    rows = []
    for group in group_records([record for record in records if record.variant == "baseline"]):
        record = group[0]
        method = record.settings["method"]
        image_count = record.image_counts["base"] + record.image_counts["new"]
        row = [record.dataset, f"`{method}`", record.settings.get("train.views", ""), len(group), f"{image_count:,}"]
        for split in ("base", "new"):
            row.append(format_accuracy([run.accuracies[split] for run in group]))
            row.append(published[method][record.dataset][split.title()])
        rows.append(row)
    header = ["Dataset", "Method", "Cached views", "Seeds", "Test images", "Base", "Published", "New", "Published"]
    return format_table(header, rows)


def build_gain_table(records: Sequence[RunRecord]) -> str:
    """Tabulate each shielded variant's gain over the baseline of the same seed."""
    baselines = {record.pairing_key: record for record in records if record.variant == "baseline"}
    rows = []
    for group in group_records([record for record in records if record.variant != "baseline"]):
        record = group[0]
        row = [record.dataset, f"`{record.settings['method']}`", record.variant, record.settings["shield.weight"]]
        row.append(len(group))
        for split in ("base", "new", "counter"):
            gains = [
                run.accuracies[split] - baselines[run.pairing_key].accuracies[split]
                for run in group
                if split in run.accuracies
            ]
            row.append(format_gain(gains) if gains else "")
        rows.append(row)
    return format_table(["Dataset", "Method", "Attributes", "Lambda", "Seeds", "Base", "New", "Counter group"], rows)


TABLE_BUILDERS: dict[str, Callable[[Sequence[RunRecord]], str]] = {
    "baselines": build_baseline_table,
    "gains": build_gain_table,
}


def render_page(page: str, records: Sequence[RunRecord]) -> str:
    """Return `page` with the text between each `<!-- table: NAME -->` and `<!-- end -->` rebuilt from `records`."""
    return TABLE_PATTERN.sub(lambda match: f"{match[1]}\n{TABLE_BUILDERS[match[2]](records)}\n{match[3]}", page)


def build_command(record: RunRecord, data_root: Path, output_directory: Path) -> list[str]:
    """Return the arguments of the `sas run` command that repeats `record`, to be run in the repository root."""
    overrides = [f"{key}={value}" for key, value in record.settings.items()]
    data_path = data_root / record.data_directory
    return ["sas", "run", str(data_path), "--out", str(output_directory), "--config", record.recipe, *overrides]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["tables", "commands"])
    parser.add_argument("--data", type=Path, default=Path("data"), help="the CoOp data directory")
    parser.add_argument("--out", type=Path, default=Path("runs/reproduction"), help="the parent of the run directories")
    arguments = parser.parse_args()
    records = read_records()
    if arguments.action == "tables":
        PAGE_PATH.write_text(render_page(PAGE_PATH.read_text(encoding="utf-8"), records), encoding="utf-8")
        return
    for index, record in enumerate(records):
        print(shlex.join(build_command(record, arguments.data, arguments.out / f"{index:03}")))


if __name__ == "__main__":
    main()
