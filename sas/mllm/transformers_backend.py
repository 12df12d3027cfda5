"""The backend for local `transformers` vision-language models that have a chat template."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from sas.backbones.hardware import Hardware
from sas.backbones.hub import wrap_loading_errors
from sas.mllm.reasoning import strip_reasoning
from sas.mllm.revision import CONFIG_KEY, get_output_revision, resolve_mllm_source
from sas.mllm.types import (
    MAX_PREFILLED_TOKENS,
    MAX_RESPONSE_TOKENS,
    MllmRequest,
    MllmResponse,
    ResponseCallback,
    load_request_image,
)

BATCH_SIZE = 24
REASONING_START_TAG = "<think>"


class TransformersBackend:
    """Generates with greedy decoding and scores continuations. The weights are loaded at the first request."""

    is_local = True

    def __init__(self, model_name: str, max_tokens: int | None, hardware: Hardware) -> None:
        self.source = resolve_mllm_source(model_name)
        self.max_tokens = max_tokens
        self.hardware = hardware

    @property
    def identity(self) -> list[object]:
        return [get_output_revision(self.source), self.max_tokens, self.hardware.float_precision]

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        with wrap_loading_errors(self.source.location, CONFIG_KEY):
            processor = AutoProcessor.from_pretrained(
                self.source.location, trust_remote_code=False, padding_side="left", **self.source.arguments
            )
            image_processor = processor.image_processor
        # SmolVLM would upscale each image and split it into 17 tiles. One tile suffices to name its content.
        if getattr(image_processor, "do_image_splitting", False) and hasattr(image_processor, "max_image_size"):
            image_processor.do_image_splitting = False
            image_processor.size = type(image_processor.size)(**image_processor.max_image_size)
        tokenizer = processor.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        return processor

    @cached_property
    def model(self) -> Any:
        from transformers import AutoModelForImageTextToText

        with wrap_loading_errors(self.source.location, CONFIG_KEY):
            model = AutoModelForImageTextToText.from_pretrained(
                self.source.location,
                dtype=self.hardware.dtype,
                trust_remote_code=False,
                use_kernels=False,
                **self.source.arguments,
            )
        if model.generation_config.eos_token_id is None:
            model.generation_config.eos_token_id = self.processor.tokenizer.eos_token_id
        return model.to(self.hardware.device)

    def send_requests(self, requests: Sequence[MllmRequest], on_response: ResponseCallback) -> None:
        for batch in _build_batches(requests):
            with torch.inference_mode():
                responses = self._score_batch(batch) if batch[0].continuation else self._generate_batch(batch)
            for request, response in zip(batch, responses, strict=True):
                on_response(request, response)

    def tokenize_requests(self, requests: list[MllmRequest], prefills: list[str]) -> Any:
        """Return the processor's left-padded batch for `requests`, whose responses start with `prefills`."""
        prompts = [self._format_prompt(request, prefill) for request, prefill in zip(requests, prefills, strict=True)]
        image_paths = [request.image for request in requests if request.image]
        images_by_path = {path: load_request_image(path) for path in set(image_paths)}
        bos_token = self.processor.tokenizer.bos_token
        return self.processor(
            text=prompts,
            images=[[images_by_path[path]] for path in image_paths] or None,
            padding=True,
            add_special_tokens=not (bos_token and prompts[0].startswith(bos_token)),
            return_tensors="pt",
        )

    def _format_prompt(self, request: MllmRequest, prefill: str) -> str:
        turns = [*request.turns, ("assistant", prefill)] if prefill else request.turns
        messages: list[Any] = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
        if request.image:
            messages[0]["content"].insert(0, {"type": "image"})
        # Reasoning would exhaust the token limit. The processor warns about variables that its template does not use.
        variables = {"enable_thinking": False} if "enable_thinking" in str(self.processor.chat_template) else {}
        return self.processor.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=not prefill,
            continue_final_message=bool(prefill),
            **variables,
        )

    def _generate_batch(self, requests: list[MllmRequest]) -> list[MllmResponse]:
        inputs = self._prepare_inputs(requests)
        max_new_tokens = self.max_tokens or (MAX_PREFILLED_TOKENS if requests[0].prefill else MAX_RESPONSE_TOKENS)
        output_ids = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
        generated_ids = output_ids[:, inputs["input_ids"].shape[1] :]
        eos_token_id = self.model.generation_config.eos_token_id  # an id, a list of ids, or None
        eos_token_ids = generated_ids.new_tensor([] if eos_token_id is None else eos_token_id)
        complete_mask = torch.isin(generated_ids, eos_token_ids).any(dim=1)
        texts = self.processor.batch_decode(generated_ids, skip_special_tokens=True)
        # The templates of models that always reason end with the opening tag.
        if self._format_prompt(requests[0], requests[0].prefill).rstrip().endswith(REASONING_START_TAG):
            texts = [REASONING_START_TAG + text for text in texts]
        return [
            MllmResponse(strip_reasoning(text), "complete" if is_complete else "cut_off")
            for text, is_complete in zip(texts, complete_mask, strict=True)
        ]

    def _score_batch(self, requests: list[MllmRequest]) -> list[MllmResponse]:
        """Score requests that differ only in `continuation`, reusing the key-value cache of their shared prefix."""
        inputs = self._prepare_inputs(requests[:1])
        prefix_length = inputs["input_ids"].shape[1]
        # Models with multimodal rotary embeddings would add the position offsets of the previous batch's images.
        if hasattr(self.model.base_model, "rope_deltas"):
            self.model.base_model.rope_deltas = None
        prefix_output = self.model(**inputs, use_cache=True, logits_to_keep=1)
        # This repeats the prefix for each request. Linear attention layers do not support `batch_repeat_interleave`.
        prefix_output.cache.reorder_cache(inputs["input_ids"].new_zeros(len(requests)))
        continuation_ids = [
            self.tokenize_requests([request], [f"{request.prefill} {request.continuation}"])["input_ids"][
                0, prefix_length:
            ]
            for request in requests
        ]
        # Right padding needs no attention mask, because attention is causal.
        padded_ids = pad_sequence(continuation_ids, batch_first=True).to(self.hardware.device)
        continuation_logits = self.model(input_ids=padded_ids, cache=prefix_output.cache).logits[:, :-1]
        logits = torch.cat([prefix_output.logits.expand(len(requests), -1, -1), continuation_logits], dim=1)
        log_probabilities = logits.float().log_softmax(dim=-1).gather(2, padded_ids[..., None])[..., 0]
        return [
            MllmResponse(log_likelihood=token_scores[: len(token_ids)].sum().item())
            for token_scores, token_ids in zip(log_probabilities, continuation_ids, strict=True)
        ]

    def _prepare_inputs(self, requests: list[MllmRequest]) -> dict[str, Any]:
        batch = self.tokenize_requests(requests, [request.prefill for request in requests])
        inputs = dict(batch.to(self.hardware.device, self.hardware.dtype))
        if requests[0].image and "mm_encoder_outputs" in inspect.signature(self.model.forward).parameters:
            return self._encode_distinct_images(requests, inputs)
        return inputs

    def _encode_distinct_images(self, requests: list[MllmRequest], inputs: dict[str, Any]) -> dict[str, Any]:
        """Replace the image tensors in `inputs` with features, running the vision tower once per distinct image.

        `inputs` is returned unchanged unless its image tensors have one row per request, and the language model uses
        only the `pooler_output` of the vision tower.
        """
        encode_images = self.model.base_model.get_image_features
        parameter_names = inspect.signature(encode_images).parameters
        image_inputs = {key: value for key, value in inputs.items() if key in parameter_names}
        if any(len(value) != len(requests) for value in image_inputs.values()):
            return inputs
        indices_by_path = {request.image: index for index, request in enumerate(requests)}
        # One image per call, because attention over the patches dominates peak memory.
        outputs_by_path = {
            path: encode_images(
                **{key: value[index : index + 1] for key, value in image_inputs.items()}, return_dict=True
            )
            for path, index in indices_by_path.items()
        }
        batch_output = outputs_by_path[requests[0].image]
        if getattr(batch_output, "deepstack_features", None) is not None:
            return inputs
        features = [outputs_by_path[request.image].pooler_output for request in requests]
        # Each family expects the container type that its vision tower returns.
        is_tensor = isinstance(batch_output.pooler_output, torch.Tensor)
        batch_output.pooler_output = torch.cat(features) if is_tensor else list(chain.from_iterable(features))
        text_inputs = {key: value for key, value in inputs.items() if key not in image_inputs}
        return text_inputs | {"mm_encoder_outputs": {"image": batch_output}}


def _build_batches(requests: Sequence[MllmRequest]) -> list[list[MllmRequest]]:
    """Split `requests` into batches that one call of the model can process.

    The requests of a scoring batch share their prefix. Those of a generation batch agree on whether they have an image
    and a prefill.
    """
    groups: dict[object, list[MllmRequest]] = defaultdict(list)
    for request in requests:
        if request.continuation:
            groups[replace(request, continuation="")].append(request)
        else:
            groups[bool(request.image), bool(request.prefill)].append(request)
    return [batch for group in groups.values() for batch in _batch_by_image(group)]


def _batch_by_image(requests: Sequence[MllmRequest]) -> list[list[MllmRequest]]:
    """Split `requests` into batches of about `BATCH_SIZE`. All requests for an image share a batch."""
    requests_by_image: dict[object, list[MllmRequest]] = defaultdict(list)
    for request in requests:
        requests_by_image[request.image or request].append(request)
    batches: list[list[MllmRequest]] = []
    for image_requests in requests_by_image.values():
        if not batches or len(batches[-1]) + len(image_requests) > BATCH_SIZE:
            batches.append([])
        batches[-1] += image_requests
    return batches
