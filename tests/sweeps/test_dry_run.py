from sas.sweeps.dry_run import estimate_sweep_cost
from tests.chat_server import serve_chat_completions


def test_estimate_rejects_invalid_method_options(plan_sweep):
    directory, _, jobs = plan_sweep("datasets=dtd", "seeds=1", "methods=coop,maple,clip_adapter", "options.x=1")
    assert set(estimate_sweep_cost(directory, jobs).job_statuses.values()) == {"cannot run"}


def test_estimate_counts_shared_requests_once_and_sends_only_a_test_request(plan_sweep, httpserver, sweep_path):
    overrides = [f"mllm.{key}={value}" for key, value in serve_chat_completions(httpserver).items()]
    overrides += ["attributes=null", "probe.images=1", "datasets=dtd,absent", "seeds=1", "methods=coop,clip_adapter"]
    directory, _, jobs = plan_sweep(*overrides)
    estimate = estimate_sweep_cost(directory, jobs)
    assert list(estimate.job_statuses.values()) == ["to run"] * 2 + ["cannot run"] * 2
    assert estimate.request_count == 2 * 7
    assert len(estimate.errors) == 1
    assert [request.path for request, _ in httpserver.log] == ["/v1/chat/completions"]
    assert not sweep_path.exists()
