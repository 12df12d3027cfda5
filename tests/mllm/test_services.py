"""Conformance of the endpoint backend with each service in `SERVICES`."""

import json
from dataclasses import asdict, replace

import pytest

from sas.config import MllmConfig
from sas.errors import SasError
from sas.mllm.client import MllmClient
from sas.mllm.openai_backend import MAX_EMPTY_RESPONSE_COUNT, TEST_PROMPT
from sas.mllm.types import MllmRequest, MllmResponse
from sas.probing.parsing import extract_noun_phrases
from tests.chat_server import build_completion, get_last_message_text, serve_chat_completions
from tests.conftest import CPU
from tests.mllm.mock_services import ANSWER, BLOCKED_PROMPT, REASONING, SERVICES

REASONING_SERVICES = {name: service for name, service in SERVICES.items() if service.reasoning_token_count}
with_each_service = pytest.mark.parametrize("service", SERVICES.values(), ids=SERVICES)


@pytest.fixture
def create_client(httpserver):
    return lambda handler, **settings: MllmClient(
        MllmConfig(**serve_chat_completions(httpserver, handler), **settings), CPU
    )


def send_requests(client, request_count):
    return client.get_responses([MllmRequest(f"Question {index}") for index in range(request_count)], "Testing")


def list_billed_bodies(httpserver):
    return [request.get_json() for request, response in httpserver.log if response.status_code == 200]


@with_each_service
def test_defaults_return_answers_without_reasoning(service, create_client, httpserver):
    assert send_requests(create_client(service.handle_request, concurrency=2), 6) == [MllmResponse(ANSWER)] * 6
    billed_bodies = list_billed_bodies(httpserver)
    assert len(billed_bodies) <= 6 + 2 + 1  # one retry per thread, and one test request
    assert service.context_length or all(map(service.get_token_limit, billed_bodies))
    expected_temperature = None if "temperature" in dict(service.rejected_parameters) else 0.7
    assert {body.get("temperature") for body in billed_bodies} == {expected_temperature}

    httpserver.clear_log()
    assert send_requests(create_client(service.handle_request), 6) == [MllmResponse(ANSWER)] * 6
    assert not httpserver.log


@with_each_service
def test_content_filter_is_a_refusal(service, create_client):
    responses = create_client(service.handle_request).get_responses([MllmRequest(BLOCKED_PROMPT)], "Testing")
    assert responses == [MllmResponse(status="refused")]


@with_each_service
def test_check_endpoint_sends_an_image_to_chat_completions_only(service, create_client, httpserver):
    create_client(service.handle_request).backend.check_endpoint(requires_images=True)
    assert {request.path for request, _ in httpserver.log} == {"/v1/chat/completions"}
    assert list_billed_bodies(httpserver)[-1]["messages"][0]["content"][0]["type"] == "image_url"


@pytest.mark.parametrize("service", REASONING_SERVICES.values(), ids=REASONING_SERVICES)
def test_run_stops_early_if_reasoning_exhausts_max_tokens(service, create_client, httpserver):
    client = create_client(service.handle_request, max_tokens=100, concurrency=2)
    with pytest.raises(SasError, match=r"have no answer.*which is 100\. Increase mllm\.max_tokens"):
        send_requests(client, 200)
    billed_bodies = list_billed_bodies(httpserver)
    assert len(billed_bodies) <= MAX_EMPTY_RESPONSE_COUNT + 2
    assert {service.get_token_limit(body) for body in billed_bodies} == {100}
    with pytest.raises(SasError, match="test request has no answer"):
        client.backend.check_endpoint(requires_images=False)


def test_minority_of_empty_responses_does_not_stop_run(create_client):
    def handle_request(request):
        return build_completion("" if int(get_last_message_text(request).split()[1]) % 3 == 2 else "sand")

    assert send_requests(create_client(handle_request), 30).count(MllmResponse()) == 10


def test_truncated_answer_without_reasoning_is_kept_and_not_retried(create_client, httpserver):
    def handle_request(request):
        is_test_request = get_last_message_text(request) == TEST_PROMPT
        return build_completion("OK") if is_test_request else build_completion("sand\nsea we", "length")

    assert send_requests(create_client(handle_request), 3) == [MllmResponse("sand\nsea we", "cut_off")] * 3
    assert [body["max_tokens"] for body in list_billed_bodies(httpserver)] == [400] * (3 + 1)


def test_rejected_explicit_temperature_raises_and_null_omits_it(create_client):
    handler = SERVICES["openai_reasoning"].handle_request
    with pytest.raises(SasError, match=r"Replace mllm\.temperature=0\.2 with mllm\.temperature=null"):
        send_requests(create_client(handler, temperature=0.2), 1)
    assert send_requests(create_client(handler, temperature=None), 1) == [MllmResponse(ANSWER)]


def test_explicit_max_tokens_above_context_length_raises(create_client):
    service = replace(SERVICES["vllm_with_reasoning_parser"], context_length=2048)
    with pytest.raises(SasError, match=r"Reduce mllm\.max_tokens"):
        send_requests(create_client(service.handle_request, max_tokens=8192), 1)


@pytest.mark.parametrize(
    ("cached_response", "expected_request_count"),
    [
        (MllmResponse(ANSWER), 0),
        (MllmResponse(f"{REASONING}</think>\n{ANSWER}"), 0),
        (MllmResponse("", "cut_off"), 1),
        (MllmResponse(f"<think>{REASONING}", "cut_off"), 1),
    ],
)
def test_first_release_response_is_reused_if_it_has_an_answer(
    cached_response, expected_request_count, create_client, httpserver
):
    client = create_client(SERVICES["openai_chat"].handle_request)
    send_requests(client, 1)
    (path,) = client.cache_directory.glob("*.json")
    path.write_text(json.dumps({"answer": asdict(cached_response)}))
    httpserver.clear_log()
    assert extract_noun_phrases(send_requests(client, 1)[0]) == ["sand", "palm trees"]
    assert len(httpserver.log) == expected_request_count
