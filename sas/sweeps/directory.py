"""A sweep directory: the index `sweep.json`, and the run directories below it."""

import gc
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import torch
from filelock import FileLock

from sas.backbones.identity import load_and_record_backbone
from sas.config import RunConfig
from sas.data.loading import load_dataset
from sas.data.protocols import Task
from sas.errors import SasError
from sas.pipeline.context import RunContext, build_run_context, plan_run
from sas.pipeline.dependencies import dump_non_default_settings
from sas.pipeline.recipes import get_data_config
from sas.pipeline.run import is_result_current
from sas.runs.directory import RunDirectory, get_recorded_data_config
from sas.runs.results import RunResults
from sas.sweeps.config import Job, SweepConfig
from sas.utils.files import (
    FORMAT_VERSION,
    hash_json,
    is_nonempty_path,
    is_run_directory,
    read_versioned_json,
    write_json,
)

JobEntry = tuple[Job, Path | None]  # a job and its run directory, or None if the job could not be planned


@dataclass(frozen=True)
class SweepIndex:
    """The content of sweep.json."""

    config: SweepConfig  # of the latest `sas sweep` command
    shared_hash: str  # `Job.shared` of that command
    entries: list[JobEntry]  # of all commands


class SweepDirectory:
    """Plans and opens a sweep's runs. The runs that one instance opens share their datasets and their backbone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.index_path = path / "sweep.json"
        self.log_directory = path / "jobs"
        self._load_dataset = cache(load_dataset)
        self._load_backbone = lru_cache(maxsize=1)(load_and_record_backbone)

    def plan_job(self, job: Job) -> tuple[RunConfig, Task, Path]:
        """Return the job's config, task and run directory, without loading a model.

        Other settings or images give another directory, so a sweep never overwrites a run.
        """
        config, task = plan_run(self._load_dataset(job.data, get_data_config(job.overrides)), job.overrides)
        samples = task.sample_records
        cell_directory = job.get_cell_directory(self.path)
        # An existing directory is matched by content, so that a later release need not reproduce its name.
        for run_path in sorted(filter(is_run_directory, cell_directory.glob(f"seed{job.seed}-*"))):
            with suppress(SasError):
                RunDirectory(run_path).check_matches_inputs(config, samples)
                return config, task, run_path
        input_hash = hash_json(dump_non_default_settings(config), samples)
        return config, task, cell_directory / f"seed{job.seed}-{input_hash[:8]}"

    def open_run(self, job: Job) -> RunContext:
        return build_run_context(*self.plan_job(job), self._load_backbone)

    def release_backbone(self) -> None:
        """Free the backbone's memory, for jobs that run in other processes."""
        self._load_backbone.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()

    def get_log_path(self, run_path: Path) -> Path:
        return self.log_directory.absolute() / f"{'_'.join(run_path.relative_to(self.path).parts)}.log"

    def is_result_current(self, results: RunResults, run_path: Path, data_path: Path) -> bool:
        """Return whether the `results` in `run_path` are valid, under their recorded settings, for `data_path`."""
        config, task = plan_run(
            self._load_dataset(data_path, get_recorded_data_config(results.config)),
            results.config.model_dump(mode="json"),
        )
        return is_result_current(build_run_context(config, task, run_path, self._load_backbone), results)

    def check_is_usable(self) -> None:
        """Raise if the directory holds something other than a sweep."""
        if not self.index_path.is_file() and is_nonempty_path(self.path):
            raise SasError(f"{self.path} is not empty and has no sweep.json. Use a new --out.")

    def update_index(self, sweep: SweepConfig, new_entries: Sequence[JobEntry]) -> None:
        """Add `new_entries` to sweep.json. Jobs of earlier commands stay listed, so a table can be filled in parts."""
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".lock"):
            stored_entries = self.read_index().entries if self.index_path.is_file() else []
            command_index = 1 + max((job.command_index for job, _ in stored_entries), default=0)
            entries = {(job.cell, job.seed): (job, run_path) for job, run_path in stored_entries}
            for job, run_path in new_entries:
                entries[job.cell, job.seed] = job.model_copy(update={"command_index": command_index}), run_path
            job_records = [
                job.model_dump(mode="json") | {"folder": run_path and run_path.relative_to(self.path).as_posix()}
                for job, run_path in entries.values()
            ]
            content = {
                "format": FORMAT_VERSION,
                "recipe": sweep.model_dump(mode="json"),
                "shared": new_entries[0][0].shared,
                "jobs": job_records,
            }
            write_json(self.index_path, content)

    def read_index(self) -> SweepIndex:
        if (content := read_versioned_json(self.index_path)) is None:
            raise SasError(f"{self.path} has no sweep.json. Pass the --out directory of `sas sweep`.")
        entries: list[JobEntry] = []
        for job_record in content["jobs"]:
            relative_path = job_record.pop("folder")
            entries.append((Job(**job_record), self.path / relative_path if relative_path else None))
        return SweepIndex(SweepConfig(**content["recipe"]), content["shared"], entries)
