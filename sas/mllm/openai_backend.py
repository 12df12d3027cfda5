"""The backend for OpenAI-compatible chat completion endpoints."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from threading import Event, Lock
from typing import Any

import openai
from PIL import Image

from sas.config import MllmConfig
from sas.data.images import encode_data_url
from sas.errors import SasError, get_error_summary
from sas.mllm.chat_parameters import ChatParameters
from sas.mllm.reasoning import has_reasoning_tags, strip_reasoning
from sas.mllm.types import (
    MAX_RESPONSE_TOKENS,
    MllmRequest,
    MllmResponse,
    ResponseCallback,
    ResponseStatus,
    load_request_image,
)

CONTENT_POLICY_ERROR_CODES = ("content_filter", "content_policy_violation")
REASONING_FIELDS = ("reasoning", "reasoning_content")  # of a message from vLLM or Ollama
MIN_REDACTED_KEY_LENGTH = 8  # a shorter API key is a placeholder, and may equal a word of a response
MAX_ERROR_CHARACTERS = 300
MAX_EMPTY_RESPONSE_COUNT = 8  # a run stops at this count, if these are also the majority of its responses
TEST_PROMPT = "Reply with the single word OK."
TEST_IMAGE_SIZE = (64, 64)


@dataclass(frozen=True)
class _Completion:
    content: str = ""  # including any inline reasoning
    status: ResponseStatus = "complete"
    has_reasoning: bool = False


class OpenAIBackend:
    """Sends concurrent requests. The `openai` client retries rate limits, server errors and timeouts."""

    is_local = False

    def __init__(self, config: MllmConfig) -> None:
        self.config = config
        self._api_key = os.environ.get(config.key_variable, "").strip()
        self._parameters = ChatParameters(config)
        self._detection_lock = Lock()

    @property
    def identity(self) -> list[object]:
        # This holds the configured values in the first release's layout, whatever `ChatParameters` sends.
        parameters = {
            "model": self.config.model,
            "temperature": self.config.temperature,
            "max_completion_tokens": self.config.max_tokens or MAX_RESPONSE_TOKENS,
        }
        return [str(self.config.base_url).rstrip("/"), parameters, self.config.image_detail]

    def check_endpoint(self, requires_images: bool) -> None:
        """Send one short request, with an image if `requires_images`, and raise unless the model answers it."""
        image = Image.new("RGB", TEST_IMAGE_SIZE, "gray") if requires_images else None
        with self._create_client() as client:
            response = self._request_response(client, self._build_messages(MllmRequest(TEST_PROMPT), image))
        if _is_empty(response):
            raise self._build_empty_response_error("its response to a test request has no answer")

    def send_requests(self, requests: Sequence[MllmRequest], on_response: ResponseCallback) -> None:
        client = self._create_client()
        stop_event = Event()
        empty_flags: list[bool] = []

        def process_request(request: MllmRequest) -> None:
            if stop_event.is_set():
                return
            image = load_request_image(request.image) if request.image else None
            response = self._request_response(client, self._build_messages(request, image))
            on_response(request, response)
            empty_flags.append(_is_empty(response))
            empty_count = sum(empty_flags)
            if empty_count >= MAX_EMPTY_RESPONSE_COUNT and 2 * empty_count > len(empty_flags):
                stop_event.set()
                raise self._build_empty_response_error(f"{empty_count} of {len(empty_flags)} responses have no answer")

        with client, ThreadPoolExecutor(self.config.concurrency) as executor:
            try:
                for future in as_completed([executor.submit(process_request, request) for request in requests]):
                    future.result()
            finally:
                # Requests in flight are billed, so they complete and are cached. Pending ones are canceled.
                executor.shutdown(cancel_futures=True)

    def _create_client(self) -> openai.OpenAI:
        return openai.OpenAI(
            base_url=self.config.base_url,
            api_key=self._api_key or "none",  # the client requires a key, which most local servers ignore
            timeout=self.config.timeout,
            max_retries=self.config.retries,
        )

    def _build_messages(self, request: MllmRequest, image: Image.Image | None = None) -> list[Any]:
        messages: list[Any] = [{"role": role, "content": text} for role, text in request.turns]
        if image:
            # Re-encoding also strips the file's metadata, such as GPS coordinates.
            image_url = {"url": encode_data_url(image), "detail": self.config.image_detail}
            text_part = {"type": "text", "text": messages[0]["content"]}
            messages[0]["content"] = [{"type": "image_url", "image_url": image_url}, text_part]
        return messages

    def _request_response(self, client: openai.OpenAI, messages: list[Any]) -> MllmResponse:
        """Return the answer to `messages` without reasoning. If reasoning exhausts the default limit, retry once."""
        token_limit = self._parameters.token_limit
        completion = self._create_completion(client, messages)
        if completion.has_reasoning:
            self._parameters.is_reasoning_model = True
        if completion.status == "cut_off" and self._detect_reasoning(client):
            if token_limit == MAX_RESPONSE_TOKENS and self.config.max_tokens is None:
                completion = self._create_completion(client, messages)
            # The chat template may have opened the reasoning block, so truncated text without tags is no answer.
            if completion.status == "cut_off" and not completion.has_reasoning:
                return MllmResponse(status="cut_off")
        return MllmResponse(self._redact_api_key(strip_reasoning(completion.content)), completion.status)

    def _detect_reasoning(self, client: openai.OpenAI) -> bool:
        """Return whether the model reasons. If no response has shown that yet, one test request decides."""
        with self._detection_lock:
            if self._parameters.is_reasoning_model is None:
                completion = self._create_completion(client, self._build_messages(MllmRequest(TEST_PROMPT)))
                # Only reasoning makes a one-word answer exceed the limit.
                is_detected = completion.has_reasoning or completion.status == "cut_off"
                self._parameters.is_reasoning_model = self._parameters.is_reasoning_model or is_detected
        return bool(self._parameters.is_reasoning_model)

    def _create_completion(self, client: openai.OpenAI, messages: list[Any]) -> _Completion:
        arguments = self._parameters.build_arguments()
        try:
            body = client.chat.completions.create(messages=messages, **arguments)
        except openai.APIError as error:
            if error.code in CONTENT_POLICY_ERROR_CODES:
                return _Completion(status="refused")
            if isinstance(error, openai.BadRequestError) and self._parameters.adapt_to_rejection(arguments, str(error)):
                return self._create_completion(client, messages)
            raise self._build_error(get_error_summary(error), self._suggest_fix(error)) from None
        except ValueError:  # invalid JSON
            body = None
        if (completion := _parse_completion(body)) is None:
            raise self._build_error("its response is not a chat completion", "Check mllm.base_url; most end in /v1.")
        return completion

    def _suggest_fix(self, error: openai.APIError) -> str:
        key_fix = f"Set ${self.config.key_variable} to a valid API key."
        match error:
            case openai.AuthenticationError() | openai.PermissionDeniedError():
                return key_fix
            case openai.BadRequestError() if "API key" in str(error):  # Gemini
                return key_fix
            case openai.BadRequestError() if "temperature" in str(error):
                return f"Replace mllm.temperature={self.config.temperature} with mllm.temperature=null."
            case openai.BadRequestError() if "context length" in str(error):
                return "Reduce mllm.max_tokens, or increase the server's context length."
            case openai.BadRequestError():
                return f"Check that mllm.model={self.config.model} is a chat model that accepts images."
            case openai.RateLimitError():
                return f"Check your quota, or reduce mllm.concurrency={self.config.concurrency}."
            case openai.APITimeoutError():
                return f"Increase mllm.timeout={self.config.timeout:g}."
            case openai.InternalServerError():
                return "Try again later."
        return "Check mllm.base_url and mllm.model, and that the server is running."

    def _build_empty_response_error(self, cause: str) -> SasError:
        token_limit = self._parameters.token_limit or "the server's context length"
        return self._build_error(
            cause,
            f"Reasoning counts toward the token limit, which is {token_limit}. "
            "Increase mllm.max_tokens, or use another mllm.model.",
        )

    def _build_error(self, cause: str, fix: str) -> SasError:
        return SasError(
            f"The endpoint {self.config.base_url} failed ({self._redact_api_key(cause)[:MAX_ERROR_CHARACTERS]}). "
            f"{fix} Completed responses are cached."
        )

    def _redact_api_key(self, text: str) -> str:
        """Remove the API key from `text`, because servers echo it in error messages."""
        return text.replace(self._api_key, "[key]") if len(self._api_key) >= MIN_REDACTED_KEY_LENGTH else text


def _is_empty(response: MllmResponse) -> bool:
    return not response.text and response.status != "refused"


def _parse_completion(body: Any) -> _Completion | None:
    """Return the first choice of a response body, or None if the body is not a chat completion."""
    if not getattr(body, "choices", None):
        return None
    message = body.choices[0].message
    finish_reason = body.choices[0].finish_reason or ""
    # Gemini appends its reason, as in "content_filter: PROHIBITED_CONTENT". It omits a message that has no text.
    if finish_reason.startswith("content_filter") or (message and message.refusal):
        return _Completion(status="refused")
    is_truncated = finish_reason == "length"
    content = (message and message.content) or ""
    if not (message or is_truncated) or not isinstance(content, str):
        return None
    has_reasoning = (
        has_reasoning_tags(content)
        or any(getattr(message, field, None) for field in REASONING_FIELDS)
        or _count_reasoning_tokens(body.usage) > 0
        or (is_truncated and not content.strip())
    )
    return _Completion(content, "cut_off" if is_truncated else "complete", has_reasoning)


def _count_reasoning_tokens(usage: Any) -> int:
    """Return the reasoning tokens that OpenAI reports, or that Gemini includes in `total_tokens` only."""
    if usage is None:
        return 0
    reported_count = getattr(usage.completion_tokens_details, "reasoning_tokens", None)
    return reported_count or (usage.total_tokens or 0) - (usage.prompt_tokens or 0) - (usage.completion_tokens or 0)
