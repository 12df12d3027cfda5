from pathlib import Path

import pytest

from sas.data.benchmarks.registry import BENCHMARKS
from sas.errors import SasError
from sas.pipeline.recipes import RECIPE_DIRECTORY
from sas.sweeps.config import expand_jobs, load_sweep_config
from sas.sweeps.directory import SweepDirectory
from sas.sweeps.launcher import run_sweep
from tests.chat_server import serve_chat_completions
from tests.sweeps.helpers import read_table_rows

SCRIPT_DIRECTORY = Path(__file__).parents[2] / "scripts"


@pytest.mark.parametrize("name", sorted(path.stem for path in SCRIPT_DIRECTORY.glob("*.sh")))
def test_paper_sweep_runs_on_miniature_datasets(name, coop_root, model_directory, httpserver, tmp_path):
    full_sweep = load_sweep_config(name, None, [])
    assert f"sas sweep {name} " in (SCRIPT_DIRECTORY / f"{name}.sh").read_text()
    # Settings do not depend on the dataset or the seed.
    jobs = expand_jobs(full_sweep.model_copy(update={"datasets": full_sweep.datasets[:1], "seeds": [1]}), coop_root)
    assert {job.values["shield"]["refit"] for job in jobs} == {"false"}

    method = next(method for method in ("cpl", "cocoop", "promptsrc") if method in full_sweep.methods)
    overrides = {
        **{f"mllm.{key}": value for key, value in serve_chat_completions(httpserver).items()},
        "backbone": model_directory("clip"),
        "pseudo.diffusion.model": model_directory("diffusion"),
        "pseudo.diffusion.candidates": 2,
        "pseudo.diffusion.steps": 1,
        "probe.images": 1,
        "train.max_steps": 2,
        "seeds": 1,
        "methods": method,
        "datasets": full_sweep.datasets[-1],
    }
    if method == "promptsrc":
        overrides["options.depth"] = 2
    if len(full_sweep.variants) > 1:
        overrides["variants"] = list(full_sweep.variants)[-1]
    sweep = load_sweep_config(name, None, [f"{key}={value}" for key, value in overrides.items()])
    assert run_sweep(SweepDirectory(tmp_path), sweep, expand_jobs(sweep, coop_root)) == {}
    row = next(iter(read_table_rows(tmp_path).values()))
    assert ("cleaned pool" if name == "table1" else "local loss") in row["shield"]
    assert (row["seeds"], row["published_baseline"]) == ("1", "")


@pytest.mark.parametrize("name", sorted(path.stem for path in (RECIPE_DIRECTORY / "sweeps").glob("*.yaml")))
def test_builtin_sweep_names_registered_benchmarks(name):
    sweep = load_sweep_config(name, None, [])
    assert {*sweep.datasets, *sweep.targets} <= {benchmark.directory_name for benchmark in BENCHMARKS}


def test_load_sweep_config_rejects_override_of_varied_key():
    with pytest.raises(SasError, match=r"varies probe\.threshold"):
        load_sweep_config("table4", None, ["probe.threshold=0.3"])


def test_command_line_overrides_method_settings(plan_sweep):
    method_settings = {"clip_adapter": {"shots": 2, "train.max_steps": 7}}
    _, _, jobs = plan_sweep("shots=3", method_settings=method_settings)
    assert (jobs[0].overrides["shots"], jobs[0].overrides["train"]["max_steps"]) == ("3", "7")


@pytest.mark.parametrize(
    ("method_settings", "message"),
    [
        ({"clip_adaptor": {"shots": 2}}, "Did you mean 'clip_adapter'"),
        ({"clip_adapter": {"shotz": 2}}, "Did you mean 'shots'"),
        ({"clip_adapter": {"seed": 2}}, "sets seed"),
        ({"clip_adapter": {"shield": {"weight": 2}}}, r"varies shield\.weight"),
    ],
)
def test_load_sweep_config_rejects_invalid_method_settings(method_settings, message, plan_sweep):
    with pytest.raises(SasError, match=message):
        plan_sweep(method_settings=method_settings, variants={"strong": {"shield.weight": 3}})
