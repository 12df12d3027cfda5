"""Mocks of OpenAI-compatible services, each with the documented deviations that affect a client.

To add a service to the conformance suite, add it to `SERVICES`.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass

from werkzeug import Response

from tests.chat_server import build_error_response, get_last_message_text

ANSWER = "sand\npalm trees"
ANSWER_TOKEN_COUNT = 4
REASONING = "Let me check. Hidden clue, wrong guess."
BLOCKED_PROMPT = "blocked"


def format_hidden_reasoning(answer, usage, reasoning_token_count):
    return {"message": {"role": "assistant", "content": answer}}


def format_openai_reasoning(answer, usage, reasoning_token_count):
    usage["completion_tokens_details"] = {"reasoning_tokens": reasoning_token_count}
    return {"message": {"role": "assistant", "content": answer}}


def format_reasoning_field(answer, usage, reasoning_token_count):
    return {"message": {"role": "assistant", "content": answer or None, "reasoning": REASONING}}


def format_inline_reasoning(answer, usage, reasoning_token_count):
    """The chat template opens the block, so a truncated response has no tag."""
    return {"message": {"role": "assistant", "content": f"{REASONING}</think>\n\n{answer}" if answer else REASONING}}


def format_gemini_reasoning(answer, usage, reasoning_token_count):
    usage["completion_tokens"] -= reasoning_token_count
    return {"message": {"role": "assistant", "content": answer}} if answer else {}


@dataclass(frozen=True, kw_only=True)
class MockService:
    format_choice: Callable = format_hidden_reasoning
    reasoning_token_count: int = 1000  # more than the default limit for a response
    token_limit_keys: tuple[str, ...] = ("max_completion_tokens", "max_tokens")  # others are ignored
    rejected_parameters: tuple[tuple[str, str], ...] = ()  # (parameter, error message)
    context_length: int | None = None
    filter_finish_reason: str = "content_filter"

    def get_token_limit(self, body):
        return next((body[key] for key in self.token_limit_keys if key in body), None)

    def handle_request(self, request):
        body = request.get_json()
        token_limit = self.get_token_limit(body)
        for parameter, message in self.rejected_parameters:
            if parameter in body:
                return build_error_response(400, message)
        if "max_tokens" in body and "max_completion_tokens" in body:
            return build_error_response(400, "Setting both token limits is not supported.")
        if self.context_length and token_limit and token_limit >= self.context_length:
            cause = f"'max_tokens' or 'max_completion_tokens' is too large: {token_limit}."
            return build_error_response(400, f"{cause} This model's maximum context length is {self.context_length}.")

        token_count = self.reasoning_token_count + ANSWER_TOKEN_COUNT
        is_truncated = token_limit is not None and token_limit < token_count
        token_count = min(token_count, token_limit or token_count)
        usage = {"prompt_tokens": 10, "completion_tokens": token_count, "total_tokens": 10 + token_count}
        choice = self.format_choice("" if is_truncated else ANSWER, usage, min(self.reasoning_token_count, token_count))
        choice["finish_reason"] = "length" if is_truncated else "stop"
        if get_last_message_text(request) == BLOCKED_PROMPT:
            choice = {"finish_reason": self.filter_finish_reason}
        completion = {"object": "chat.completion", "choices": [{"index": 0, **choice}], "usage": usage}
        return Response(json.dumps(completion), content_type="application/json")


SERVICES = {
    "openai_chat": MockService(reasoning_token_count=0),
    "openai_reasoning": MockService(
        format_choice=format_openai_reasoning,
        rejected_parameters=(
            ("max_tokens", "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
            ("temperature", "Unsupported value: 'temperature' supports only the default (1) with this model."),
        ),
    ),
    "vllm_with_reasoning_parser": MockService(format_choice=format_reasoning_field, context_length=4096),
    "vllm_without_reasoning_parser": MockService(format_choice=format_inline_reasoning, context_length=32768),
    "ollama": MockService(format_choice=format_reasoning_field, token_limit_keys=("max_tokens",)),
    "gemini": MockService(
        format_choice=format_gemini_reasoning, filter_finish_reason="content_filter: PROHIBITED_CONTENT"
    ),
    "anthropic": MockService(rejected_parameters=(("temperature", "`temperature` is deprecated for this model."),)),
}
