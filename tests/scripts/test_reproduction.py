"""The reproduction page equals the run records, and each record's command is valid."""

from pathlib import Path

from sas.pipeline.recipes import load_config_overrides, resolve_config
from scripts.reproduction import (
    PAGE_PATH,
    REPOSITORY_ROOT,
    TABLE_BUILDERS,
    TABLE_PATTERN,
    RunRecord,
    build_baseline_table,
    build_command,
    build_gain_table,
    read_records,
    render_page,
)


def create_record(variant, seed, base_accuracy, new_accuracy):
    return RunRecord(
        dataset="EuroSAT",
        data_directory="eurosat",
        variant=variant,
        recipe="paper_local",
        settings={"method": "tcp", "seed": seed, "shield.weight": 0 if variant == "baseline" else 1},
        accuracies={"base": base_accuracy, "new": new_accuracy},
        image_counts={"base": 500, "new": 500},
        epoch_losses=[],
        environment={},
    )


def test_page_tables_match_the_records():
    page = PAGE_PATH.read_text(encoding="utf-8")
    assert {match[2] for match in TABLE_PATTERN.finditer(page)} == TABLE_BUILDERS.keys()
    assert page == render_page(page, read_records()), "Run python -m scripts.reproduction tables"


def test_baseline_table_shows_mean_and_deviation_beside_published_accuracy():
    records = [create_record("baseline", seed, 89 + seed, 60 + 5 * seed) for seed in (1, 2, 3)]
    assert "| 3 | 1,000 | 91.00 ± 1.00 | 91.63 | 70.00 ± 5.00 | 74.73 |" in build_baseline_table(records)


def test_gain_table_pairs_runs_by_seed():
    baselines = [create_record("baseline", seed, 90, 10 * seed) for seed in (1, 2, 3)]
    shielded = [create_record("probed", seed, 89, 11 * seed) for seed in (3, 1, 2)]
    # The new-class gains are 1, 2 and 3, and the 97.5% quantile of t with 2 degrees of freedom is 4.303.
    assert "| -1.0 [-1.0, -1.0] | +2.0 [-0.5, +4.5] |" in build_gain_table(baselines + shielded)


def test_commands_resolve_to_the_recorded_schedules(monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    for record in read_records():
        command = build_command(record, Path("data"), Path("run"))
        recipe, *overrides = command[command.index("--config") + 1 :]
        config = resolve_config(load_config_overrides(recipe, overrides), record.dataset)
        assert config.backbone == record.environment["backbone"]
        assert config.attributes is None or config.attributes.is_file()
        assert config.method == "zero_shot" or config.train.epochs == len(record.epoch_losses)
