"""Runs in real subprocesses: two ranks on loopback, and a process that is killed."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch import distributed
from torch.testing import assert_close

from sas.methods.coop import CoOp
from sas.methods.maple import MaPLe
from sas.training import trainer
from tests.chat_server import find_free_port, respond_sensibly, serve_chat_completions

ROOT = Path(__file__).parents[2]


def build_run_arguments(data, out, settings):
    return ["-m", "sas", "run", str(data), "--out", str(out), *(f"{key}={value}" for key, value in settings.items())]


def build_environment(cache, **variables):
    return os.environ | {"SAS_CACHE_DIR": str(cache), "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **variables}


@pytest.fixture
def start_endpoint(settings, httpserver, model_directory):
    """Enable probing and diffusion in `settings`. Return a function that starts the endpoint and gives its keys."""
    del settings["attributes"]
    settings |= {"probe.images": 1, "probe.threshold": -1, "probe.minimum_weight": "null", "shield.share": 0.1}
    settings |= {"pseudo.source": "diffusion", "pseudo.diffusion.model": str(model_directory("diffusion"))}
    settings |= {"pseudo.diffusion.candidates": 3, "pseudo.diffusion.steps": 1, "train.optimiser": "sgd"}
    return lambda handler=respond_sensibly: {
        f"mllm.{key}": value for key, value in serve_chat_completions(httpserver, handler).items()
    }


def assert_same_run(first, second, tolerance):
    assert_close(*(load_file(directory / "model.safetensors") for directory in (first, second)), atol=tolerance, rtol=0)
    models = [json.loads((directory / "results.json").read_text())["models"] for directory in (first, second)]
    assert models[0] == models[1]


class RankRecorder:
    """Records the process group that each launched process trains in."""

    def end_epoch(self, epoch, epochs):
        if directory := os.environ.get("RANK_DIRECTORY"):
            Path(directory, f"rank_{distributed.get_rank()}_of_{distributed.get_world_size()}").touch()


class RankRecordingCoOp(RankRecorder, CoOp):
    pass


class RankRecordingMaPLe(RankRecorder, MaPLe):
    pass


# Batches of three leave a process without the selected class, and batches of one leave it without an image.
@pytest.mark.parametrize(
    ("nodes", "overrides"),
    [(1, {"train.batch_size": 3}), (2, {"train.batch_size": 1, "method": "RankRecordingMaPLe", "options.depth": 2})],
)
def test_two_processes_equal_one_process(
    nodes, overrides, start_endpoint, settings, run, image_directory, httpserver, tmp_path
):
    settings |= start_endpoint() | overrides | {"train.max_steps": 12}
    settings["method"] = f"{__name__}:{overrides.get('method', 'RankRecordingCoOp')}"
    run({"probe.minimum_weight": None}, out="one")
    call_count = len(httpserver.log)
    config = ROOT / "configs/accelerate" / ("one_node.yaml" if nodes == 1 else "many_nodes.yaml")
    launch = [Path(sys.executable).with_name("accelerate"), "launch", "--config_file", config, "--num_processes", "2"]
    launch += ["--main_process_ip", "127.0.0.1", "--main_process_port", find_free_port()]
    processes = [
        subprocess.Popen(
            [*launch, "--machine_rank", str(node), *build_run_arguments(image_directory, tmp_path / "two", settings)],
            env=build_environment(tmp_path / f"cache{node}", GLOO_SOCKET_IFNAME="lo", RANK_DIRECTORY=str(tmp_path)),
        )
        for node in range(nodes)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * nodes
    finally:
        for process in processes:
            process.terminate()
    assert sorted(path.name for path in tmp_path.glob("rank_*")) == ["rank_0_of_2", "rank_1_of_2"]
    assert_same_run(tmp_path / "one", tmp_path / "two", 1e-4)
    assert len(httpserver.log) == 2 * call_count


class InterruptibleCoOp(CoOp):
    """Keeps a buffer across epochs, and kills its process during training if KILL_PROCESS is set."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.register_buffer("total", self.context.detach() * 0)
        trainer.CHECKPOINT_INTERVAL_SECONDS = 0 if "KILL_PROCESS" in os.environ else trainer.CHECKPOINT_INTERVAL_SECONDS

    def end_epoch(self, epoch, epochs):
        self.total += self.context.detach()
        if os.environ.get("KILL_PROCESS") and epoch == 2:
            os.kill(os.getpid(), signal.SIGKILL)


def test_killed_run_resumes_to_the_uninterrupted_result(
    start_endpoint, settings, run, image_directory, httpserver, tmp_path
):
    running_processes = []

    def respond_and_kill(request):
        if running_processes and len(httpserver.log) == call_count + 8:
            running_processes.pop().kill()
        return respond_sensibly(request)

    settings |= start_endpoint(respond_and_kill) | {"method": f"{__name__}:InterruptibleCoOp", "mllm.concurrency": 1}
    run({"probe.minimum_weight": None}, out="uninterrupted")
    call_count = len(httpserver.log)
    arguments = [sys.executable, *build_run_arguments(image_directory, tmp_path / "interrupted", settings)]
    running_processes.append(process := subprocess.Popen(arguments, env=build_environment(tmp_path / "cache")))
    assert process.wait() == -signal.SIGKILL
    assert (
        subprocess.run(arguments, env=build_environment(tmp_path / "cache", KILL_PROCESS="1")).returncode
        == -signal.SIGKILL
    )
    assert len(list((tmp_path / "cache").glob("trained/*.checkpoint"))) == 1
    assert not (tmp_path / "interrupted/results.json").exists()

    subprocess.run(arguments, env=build_environment(tmp_path / "cache"), check=True)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "interrupted", 1e-6)
    assert len(httpserver.log) == 2 * call_count + 1  # the request that was in flight
