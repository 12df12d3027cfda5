import logging
import socket
import time

import pytest

from sas.config import MllmConfig, ProbeConfig
from sas.errors import SasError
from sas.mllm.client import MllmClient
from sas.mllm.types import MllmRequest, MllmResponse
from sas.probing.extraction import AttributeExtractor
from sas.settings import validate_settings
from tests.chat_server import (
    build_completion,
    build_error_response,
    get_last_message_text,
    respond_sensibly,
    serve_chat_completions,
)
from tests.conftest import CPU

API_KEY = "sk-made-up-for-this-test"


@pytest.fixture
def create_client(httpserver, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    return lambda handle_request, **settings: MllmClient(
        MllmConfig(**serve_chat_completions(httpserver, handle_request), **settings), CPU
    )


def respond_in_sequence(*responses):
    response_iterator = iter(responses)
    return lambda request: next(response_iterator)


def send_texts(client, *texts):
    return client.get_responses([MllmRequest(text) for text in texts], "Testing")


@pytest.mark.parametrize("status", [429, 500, 503])
def test_openai_backend_retries_transient_errors(status, create_client):
    client = create_client(
        respond_in_sequence(build_error_response(status), build_error_response(status), build_completion("sand"))
    )
    assert send_texts(client, "?") == [MllmResponse("sand")]


@pytest.mark.parametrize(
    ("status", "expected_fix"), [(429, "quota"), (500, "Try again later"), (401, "OPENAI_API_KEY"), (404, "mllm.model")]
)
def test_persistent_error_suggests_fix_and_redacts_api_key(
    status, expected_fix, create_client, httpserver, caplog, cache_directory
):
    caplog.set_level(logging.INFO)
    with pytest.raises(SasError, match=expected_fix) as raised:
        send_texts(create_client(lambda request: build_error_response(status, f"Bad key {API_KEY}"), retries=1), "?")
    assert httpserver.log[0][0].headers["Authorization"] == f"Bearer {API_KEY}"
    assert API_KEY not in str(raised.value) + caplog.text
    assert not list(cache_directory.rglob("*.json"))


def test_timeout_is_retried_then_reported(create_client, httpserver):
    def respond_slowly(request):
        time.sleep(0.3)
        return build_completion("late")

    with pytest.raises(SasError, match=r"mllm\.timeout"):
        send_texts(create_client(respond_slowly, timeout=0.1, retries=1), "?")
    assert send_texts(create_client(respond_slowly), "?") == [MllmResponse("late")]
    assert len(httpserver.log) == 3


def test_connection_error_is_reported():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        config = MllmConfig(base_url=f"http://127.0.0.1:{bound_socket.getsockname()[1]}/v1", model="mock", retries=0)
        with pytest.raises(SasError, match="server is running"):
            send_texts(MllmClient(config, CPU), "?")


def test_html_response_raises(create_client):
    with pytest.raises(SasError, match="not a chat completion"):
        send_texts(create_client(lambda request: "<html>Sign in</html>"), "?")


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (build_completion(None, refusal="No."), MllmResponse(status="refused")),
        (build_completion("", "content_filter"), MllmResponse(status="refused")),
        (build_error_response(400, code="content_policy_violation"), MllmResponse(status="refused")),
        (build_completion(None), MllmResponse()),
        (build_completion(f"echo {API_KEY}"), MllmResponse("echo [key]")),
    ],
)
def test_client_caches_refused_and_empty_responses(response, expected, create_client, httpserver):
    for _ in range(2):
        assert send_texts(create_client(lambda request: response), "?", "?") == [expected] * 2
    assert len(httpserver.log) == 1


def test_client_caches_responses_that_precede_an_error(create_client, httpserver):
    failing_texts = {"c"}

    def handle_request(request):
        return (
            build_error_response(400)
            if get_last_message_text(request) in failing_texts
            else build_completion(get_last_message_text(request).upper())
        )

    with pytest.raises(SasError):
        send_texts(create_client(handle_request, concurrency=2), *"abcdefg")
    failing_texts.clear()
    assert [response.text for response in send_texts(create_client(handle_request), *"abcdefg")] == list("ABCDEFG")
    assert sorted(get_last_message_text(request) for request, _ in httpserver.log) == list("abccdefg")


def test_client_resends_request_with_corrupt_cache_entry(create_client, cache_directory):
    client = create_client(respond_in_sequence(build_completion("sand"), build_completion("sea")))
    send_texts(client, "?")
    next(cache_directory.rglob("*.json")).write_text('{"answer": ')
    assert send_texts(client, "?") == [MllmResponse("sea")]


def test_extractor_sends_estimated_calls_and_separates_roles(create_client, httpserver, dataset):
    extractor = AttributeExtractor(
        create_client(respond_sensibly), dataset.classes, dataset.train, ProbeConfig(images=2)
    )
    pending_count = extractor.count_pending_calls()
    attributes = extractor.extract_attributes()
    assert pending_count == len(httpserver.log) == 3 * (2 * 2 * 3 + 1)
    assert extractor.count_pending_calls() == 0
    assert [attribute.text for attribute in attributes["plum"].non_core] == ["table", "snow", "wicker basket", "moss"]
    assert [attribute.text for attribute in attributes["plum"].core] == [
        "smooth skin",
        "stalk",
        "veins",
        "glossy surface",
    ]


def test_q2_request_repeats_the_image_and_q1_history(create_client, httpserver, dataset):
    client = create_client(respond_sensibly)
    AttributeExtractor(client, dataset.classes, dataset.train, ProbeConfig(images=1, wordings=1)).extract_attributes()
    bodies = [request.get_json() for request, _ in httpserver.log]
    follow_up = next(body for body in bodies if "Are the objects you list a part of plum?" in str(body))
    assert [message["role"] for message in follow_up["messages"]] == ["user", "assistant", "user"]
    assert follow_up["messages"][0]["content"][0]["image_url"]["detail"] == "high"
    assert follow_up["temperature"] == 0.7


def test_extractor_raises_if_all_responses_are_refusals(create_client, dataset):
    client = create_client(lambda request: build_completion("I'm sorry, I can't help with that."))
    with pytest.raises(SasError, match="are refusals or empty"):
        AttributeExtractor(client, dataset.classes, dataset.train, ProbeConfig(images=1)).extract_attributes()


@pytest.mark.parametrize("url", [f"http://user:{API_KEY}@127.0.0.1/v1", f"http://127.0.0.1/v1?key={API_KEY}"])
def test_config_rejects_api_key_in_url_without_echoing_it(url):
    with pytest.raises(SasError, match="login or a query") as raised:
        validate_settings(MllmConfig, {"base_url": url}, "the settings")
    assert API_KEY not in str(raised.value)
