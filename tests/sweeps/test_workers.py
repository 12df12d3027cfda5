"""Jobs in worker processes, on GPUs and on clusters."""

import json
import re
import subprocess
from types import SimpleNamespace

import pytest
import submitit
from safetensors.torch import load_file
from torch.testing import assert_close
from typer.testing import CliRunner

from sas.cli.main import app
from sas.errors import SasError
from sas.sweeps.aggregation import build_table
from sas.sweeps.cluster import run_on_cluster
from sas.sweeps.directory import SweepDirectory
from sas.sweeps.gpus import select_gpus
from sas.sweeps.launcher import run_sweep
from sas.sweeps.worker import Worker

# Records each job's process. On a cluster, the first attempt then sends the timeout signal, as the scheduler would.
METHOD_SOURCE = """
import json
import os
import signal
import time
from pathlib import Path

from sas.methods.clip_adapter import ClipAdapter


class Recorder(ClipAdapter):
    def prepare(self, *arguments):
        record_path = Path(__file__).with_name("records.jsonl")
        is_first_attempt = not record_path.exists()
        self.backbone.job_count = getattr(self.backbone, "job_count", 0) + 1
        record = [os.getpid(), self.backbone.job_count, os.environ["CUDA_VISIBLE_DEVICES"], os.process_cpu_count()]
        with record_path.open("a") as file:
            print(json.dumps(record), file=file)
        if is_first_attempt and "SUBMITIT_FOLDER" in os.environ:
            for process_id in (os.getpid(), os.getppid()):
                os.kill(process_id, signal.SIGUSR2)
            time.sleep(300)
"""


@pytest.fixture
def plan_recorded_sweep(plan_sweep, tmp_path):
    (tmp_path / "recorder.py").write_text(METHOD_SOURCE)
    return lambda *overrides: plan_sweep(
        "datasets=dtd", "shield.weight=0", *overrides, methods=["recorder.py:Recorder"]
    )


def read_records(tmp_path):
    """Return the process id, the backbone's job count, the visible GPUs and the CPU count of each training run."""
    return [json.loads(line) for line in (tmp_path / "records.jsonl").read_text().splitlines()]


def test_worker_reuses_backbone_and_equals_in_process_run(plan_recorded_sweep, sweep_path, tmp_path, monkeypatch):
    assert run_sweep(*plan_recorded_sweep(), worker_gpus=["99"]) == {}
    first_record, second_record = read_records(tmp_path)
    assert first_record[:3] == [second_record[0], 1, "99"]
    assert second_record[1] == 2
    assert {(row.method, len(row.values_by_seed)) for row in build_table([sweep_path]).rows} == {
        ("recorder.py:Recorder", 2)
    }
    assert [path.read_text().count("Report:") for path in sweep_path.glob("jobs/*.log")] == [1, 1]

    monkeypatch.setenv("SAS_CACHE_DIR", str(tmp_path / "second_cache"))
    _, sweep, jobs = plan_recorded_sweep("seeds=2")
    assert run_sweep(SweepDirectory(tmp_path / "in_process"), sweep, jobs) == {}
    model_paths = [next(path.rglob("seed2-*/model.safetensors")) for path in (sweep_path, tmp_path / "in_process")]
    assert_close(*map(load_file, model_paths))


def test_worker_reports_crash_and_restarts(plan_sweep, sweep_path, tmp_path):
    job = plan_sweep()[2][0]
    worker = Worker(sweep_path, {"PYTHONHOME": str(tmp_path / "absent")})  # the interpreter cannot start
    for attempt_count in (1, 2):
        assert "the worker exited with status 1" in worker.run_job(job, tmp_path / "job.log")
        assert (tmp_path / "job.log").read_text().count("Fatal Python error") == attempt_count


def test_cluster_job_is_requeued_after_timeout(plan_recorded_sweep, sweep_path, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "98,99")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    options = {"timeout_min": 10, "gpus_per_node": 1}
    assert run_sweep(*plan_recorded_sweep("seeds=1"), cluster="local", cluster_options=options) == {}
    assert [record[1:] for record in read_records(tmp_path)] == [[1, "98", 1]] * 2
    assert len(list(sweep_path.rglob("results.json"))) == 1


@pytest.fixture
def slurm_executor(monkeypatch):
    """Replace Slurm with one whose arrays hold 4 tasks, and whose queue holds `queue_size` jobs."""
    executor = SimpleNamespace(array_sizes=[], parameters={}, queue_size=100)

    def map_array(task, jobs, log_paths):
        if sum(executor.array_sizes) + len(jobs) > executor.queue_size:
            raise RuntimeError("sbatch: error: QOSMaxSubmitJobPerUserLimit")
        executor.array_sizes.append(len(jobs))
        return [SimpleNamespace(exception=lambda: None, result=lambda: None)] * len(jobs)

    executor.map_array = map_array
    executor.update_parameters = executor.parameters.update
    monkeypatch.setattr(submitit, "AutoExecutor", lambda *arguments: executor)
    config_text = "MaxArraySize            = 1001\nSchedulerParameters     = bf_continue,max_array_tasks=4\n"
    monkeypatch.setattr(subprocess, "run", lambda *arguments, **keywords: SimpleNamespace(stdout=config_text))
    return executor


def test_run_on_cluster_splits_arrays_and_requests_cpus(slurm_executor, tmp_path):
    assert run_on_cluster(tmp_path, [(None, None)] * 10, "slurm", {}) == [None] * 10
    assert slurm_executor.array_sizes == [4, 4, 2]
    assert slurm_executor.parameters["cpus_per_task"] == 4


def test_run_on_cluster_reports_jobs_beyond_queue_limit(slurm_executor, tmp_path):
    slurm_executor.queue_size = 5
    causes = run_on_cluster(tmp_path, [(None, None)] * 10, "slurm", {})
    assert [bool(cause and "QOSMaxSubmit" in cause) for cause in causes] == [False] * 4 + [True] * 6


def test_jobs_per_gpu_repeats_gpus_of_inherited_allocation(plan_sweep, coop_root, sweep_path, tmp_path, monkeypatch):
    worker_gpus = []

    def record_gpu(worker, job, log_path):
        worker_gpus.append(worker.environment["CUDA_VISIBLE_DEVICES"])

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "97,GPU-abc,99")
    monkeypatch.setattr(Worker, "run_job", record_gpu)
    plan_sweep()
    arguments = ["sweep", tmp_path / "sweep.yaml", "--data", coop_root, "--out", sweep_path]
    result = CliRunner().invoke(app, [*map(str, arguments), "--gpus", "1,2", "--jobs-per-gpu", "2"])
    assert result.exit_code == 0, result.exception
    assert sorted(worker_gpus) == ["99", "99", "GPU-abc", "GPU-abc"]


@pytest.mark.parametrize(("visible_gpus", "indices_text"), [("4,5", "4"), ("4,5", "0,x"), ("", "0")])
def test_select_gpus_rejects_index_outside_allocation(visible_gpus, indices_text, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_gpus)
    with pytest.raises(SasError, match=re.escape(f"--gpus {indices_text} is invalid")):
        select_gpus(indices_text)
