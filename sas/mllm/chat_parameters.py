"""The sampling parameters of a chat completion request, adapted to what the endpoint accepts.

No single request works on every service, and model names do not reveal the differences. So the first request uses the
most widely supported form, and each HTTP 400 that names a parameter changes that parameter for all later requests.
"""

from collections.abc import Mapping
from typing import Any

from sas.config import DEFAULT_TEMPERATURE, MllmConfig
from sas.mllm.types import MAX_RESPONSE_TOKENS
from sas.utils.progress import logger

MAX_REASONING_TOKENS = 8192  # reasoning counts toward the token limit on every service


class ChatParameters:
    """Builds the keyword arguments of `chat.completions.create`. Threads may share an instance.

    Attributes:
        is_reasoning_model: Whether the model reasons before it answers, or None while that is unknown.
    """

    def __init__(self, config: MllmConfig) -> None:
        self.config = config
        self.is_reasoning_model: bool | None = None
        self._temperature = config.temperature
        # Ollama silently ignores `max_completion_tokens`, whereas OpenAI's reasoning models reject `max_tokens`.
        self._token_limit_key = "max_tokens"
        self._reasoning_token_limit: int | None = MAX_REASONING_TOKENS

    @property
    def token_limit(self) -> int | None:
        """The token limit of the next request. None leaves it to the server's context length."""
        default_limit = self._reasoning_token_limit if self.is_reasoning_model else MAX_RESPONSE_TOKENS
        return self.config.max_tokens or default_limit

    def build_arguments(self) -> dict[str, Any]:
        """Return the arguments of the next request, without `messages`."""
        arguments = {
            "model": self.config.model,
            "temperature": self._temperature,
            self._token_limit_key: self.token_limit,
        }
        return {key: value for key, value in arguments.items() if value is not None}

    def adapt_to_rejection(self, arguments: Mapping[str, Any], error_message: str) -> bool:
        """Change the parameter in `arguments` that `error_message` rejects. Return whether a retry can succeed.

        Only defaults are changed: a temperature or a token limit that the user chose is never dropped.
        """
        is_default_limit = self.config.max_tokens is None
        if "context length" in error_message:  # vLLM, if the prompt and the limit exceed `--max-model-len`
            if not is_default_limit or MAX_REASONING_TOKENS not in arguments.values():
                return False
            self._reasoning_token_limit = None
        elif "max_tokens" in arguments and "max_completion_tokens" in error_message:
            self._token_limit_key = "max_completion_tokens"
        elif arguments.get("temperature") == DEFAULT_TEMPERATURE and "temperature" in error_message:
            if self._temperature is not None:
                self._temperature = None
                logger.warning(
                    f"{self.config.model} rejects temperature={DEFAULT_TEMPERATURE}, so the model's default is used."
                )
        else:
            return False
        return True
