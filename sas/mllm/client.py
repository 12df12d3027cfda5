"""The MLLM client: a backend behind a response cache and a call limit."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from filelock import FileLock

from sas.backbones.hardware import Hardware
from sas.cache import compute_missing, get_cache_directory
from sas.config import DEFAULT_MLLM, MllmConfig
from sas.distributed import SINGLE_PROCESS, DistributedContext
from sas.errors import SasError
from sas.mllm.reasoning import strip_reasoning
from sas.mllm.types import MllmBackend, MllmRequest, MllmResponse
from sas.utils.files import hash_json, write_json
from sas.utils.progress import logger, track_progress

DEFAULT_MAX_ENDPOINT_CALLS = 1000


class MllmClient:
    """Sends requests to the backend that `config` names, unless their responses are cached.

    Each response is written to a separate file on arrival, so a failure loses only the requests in flight.

    Attributes:
        call_count: The number of responses that were generated. Cache hits, scores and retries do not count.
    """

    def __init__(
        self, config: MllmConfig, hardware: Hardware, distributed: DistributedContext = SINGLE_PROCESS
    ) -> None:
        self.config = config
        self.hardware = hardware
        self.distributed = distributed
        self.call_count = 0

    @cached_property
    def backend(self) -> MllmBackend:
        """The backend: an endpoint if `config.base_url` is set, and a local model otherwise."""
        if self.config.model is None:
            raise SasError(
                "mllm.model is null, because this recipe expects a hosted model. Set mllm.base_url=URL "
                f"mllm.model=NAME, or use a local model with mllm.model={DEFAULT_MLLM}."
            )
        if self.config.base_url:
            from sas.mllm.openai_backend import OpenAIBackend

            return OpenAIBackend(self.config)
        from sas.mllm.transformers_backend import TransformersBackend

        return TransformersBackend(self.config.model, self.config.max_tokens, self.hardware)

    @cached_property
    def cache_directory(self) -> Path:
        return get_cache_directory() / "answers" / hash_json(self.backend.identity)[:32]

    def read_cached_response(self, request: MllmRequest) -> MllmResponse | None:
        """Return the cached response to `request`, or None if it is missing, corrupt or obsolete."""
        try:
            record = json.loads(self._get_cache_path(_hash_request(request)).read_bytes())
            response = MllmResponse(**record["answer"])
        except FileNotFoundError, ValueError, KeyError, TypeError:
            return None
        if "checksum" in record:
            return response if record["checksum"] == hash_json(record["answer"]) else None
        # Only the first release wrote no checksum. Its default token limit could end a response during the reasoning.
        is_only_reasoning = response.status == "cut_off" and not strip_reasoning(response.text)
        return None if is_only_reasoning and self.config.max_tokens is None else response

    def filter_uncached_requests(self, requests: Sequence[MllmRequest]) -> list[MllmRequest]:
        """Return the distinct requests that have no cached response."""
        requests_by_key = {_hash_request(request): request for request in requests}
        return [request for request in requests_by_key.values() if self.read_cached_response(request) is None]

    def check_call_limit(self, call_count: int, description: str) -> None:
        """Log that the step `description` needs `call_count` calls, and raise if they would exceed `max_calls`."""
        max_calls = self.config.max_calls
        if max_calls is None and not self.backend.is_local:
            max_calls = DEFAULT_MAX_ENDPOINT_CALLS
        if call_count:
            logger.info(f"{description} takes up to {call_count} calls to {self.config.model}.")
        else:
            logger.info(f"{description} is cached.")
        if max_calls is not None and self.call_count + call_count > max_calls:
            raise SasError(
                f"This run needs up to {self.call_count + call_count} calls, and mllm.max_calls is {max_calls}. "
                "Increase mllm.max_calls, or reduce probe.images or probe.wordings."
            )

    def get_responses(self, requests: Sequence[MllmRequest], description: str) -> list[MllmResponse]:
        """Return the response to each request, in order. `description` labels the progress bar."""
        requests_by_key = {_hash_request(request): request for request in requests}

        def store_responses(responses: Mapping[str, MllmResponse]) -> None:
            for key, response in responses.items():
                record = {"question": requests_by_key[key].content, "answer": asdict(response)}
                write_json(self._get_cache_path(key), record | {"checksum": hash_json(record["answer"])})

        def compute_responses(keys: Sequence[str]) -> dict[str, MllmResponse]:
            responses = {}
            with track_progress(description, len(keys)) as advance:

                def record_response(request: MllmRequest, response: MllmResponse) -> None:
                    key = _hash_request(request)
                    store_responses({key: response})
                    responses[key] = response
                    advance(1)

                if keys:
                    self.backend.send_requests([requests_by_key[key] for key in keys], record_response)
            return responses

        self.cache_directory.mkdir(parents=True, exist_ok=True)
        # Without the lock, concurrent runs that share a cache would pay for the same requests.
        needs_lock = not self.backend.is_local and self.distributed.is_main_process
        with FileLock(self.cache_directory / ".lock") if needs_lock else nullcontext():
            self.distributed.barrier()  # the other processes wait for the lock too
            uncached_requests = self.filter_uncached_requests(requests)
            self.call_count += sum(not request.continuation for request in uncached_requests)
            uncached_keys = [_hash_request(request) for request in uncached_requests]
            compute_missing(uncached_keys, compute_responses, store_responses, self.distributed)
        return [self.read_cached_response(request) or MllmResponse() for request in requests]

    def _get_cache_path(self, key: str) -> Path:
        return self.cache_directory / f"{key}.json"


def _hash_request(request: MllmRequest) -> str:
    return hash_json(request.content)[:32]
