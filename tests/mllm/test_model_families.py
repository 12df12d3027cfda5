"""Conformance of each local model family: the backend must equal plain `transformers` calls on one request each."""

import json
import math
import random
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import GenerationConfig

from sas.config import MllmConfig
from sas.data.attributes import ClassAttributes
from sas.mllm.client import MllmClient
from sas.mllm.transformers_backend import TransformersBackend
from sas.mllm.types import MllmRequest
from sas.pipeline.context import prepare_run
from sas.pipeline.probe import run_probe_stage
from sas.pipeline.recipes import load_config_overrides
from sas.pipeline.run import is_result_current, run_pipeline
from sas.probing.extraction import AttributeExtractor
from sas.utils.files import hash_json, write_json
from tests.conftest import CPU
from tests.mllm.tiny_mllms import MLLM_BUILDERS, QWEN_PLACEHOLDER, build_chat_template, save_tiny_mllm

MAX_TOKENS = 4
TOLERANCE = 1e-3
IMAGE_SHAPES = {"square": (16, 16, 3), "dark_square": (16, 16, 3), "wide": (24, 48, 3)}


@pytest.fixture(scope="module")
def mllm_directory(tmp_path_factory):
    return cache(lambda family: save_tiny_mllm(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    """Provide requests of every kind, with prompts of different lengths and images of different sizes."""
    directory = tmp_path_factory.mktemp("images")
    rng = np.random.default_rng(0)
    for name, shape in IMAGE_SHAPES.items():
        max_value = 32 if name == "dark_square" else 256
        Image.fromarray(rng.integers(0, max_value, shape, dtype=np.uint8)).save(directory / f"{name}.png")
    square, dark_square, wide = (directory / f"{name}.png" for name in IMAGE_SHAPES)
    return [
        MllmRequest("Where?", square, "It is"),
        MllmRequest("What is behind it?", square, "Behind it is"),
        MllmRequest("Where?", dark_square, "It is"),
        MllmRequest("Which are parts?", wide, history=(("List cues.", "sand"),)),
        MllmRequest("List cues.", square),
        MllmRequest("Name synonyms."),
        MllmRequest("Why?"),
        *(MllmRequest("Describe it.", None, "It has", continuation=cue) for cue in ("a", "paws", "long brown ears")),
        MllmRequest("What is it?", None, "It is a", continuation="dog"),
        *(MllmRequest("Describe it.", wide, "It has", continuation=cue) for cue in ("paws", "a tail")),
    ]


def tokenize_reference(processor, request, prefill):
    turns = [*request.turns, ("assistant", prefill)] if prefill else request.turns
    messages = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    if request.image:
        messages[0]["content"].insert(0, {"type": "image", "image": Image.open(request.image).copy()})
    return processor.apply_chat_template(
        messages,
        add_generation_prompt=not prefill,
        continue_final_message=bool(prefill),
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


@torch.inference_mode()
def compute_reference(backend, request):
    """Return the generated text or the log-likelihood for one request, without batching or a shared cache."""
    inputs = tokenize_reference(backend.processor, request, request.prefill)
    prefix_length = inputs["input_ids"].shape[1]
    if not request.continuation:
        output_ids = backend.model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
        return backend.processor.decode(output_ids[0, prefix_length:], skip_special_tokens=True).strip()
    inputs = tokenize_reference(backend.processor, request, f"{request.prefill} {request.continuation}")
    log_probabilities = backend.model(**inputs, use_cache=False).logits[0, prefix_length - 1 : -1].log_softmax(-1)
    return log_probabilities.gather(1, inputs["input_ids"][0, prefix_length:, None]).sum().item()


def collect_responses(backend, requests):
    responses = {}
    backend.send_requests(requests, responses.__setitem__)
    return responses


def collect_outputs(backend, requests):
    return {
        request: response.log_likelihood if request.continuation else response.text
        for request, response in collect_responses(backend, requests).items()
    }


@pytest.mark.parametrize("family", MLLM_BUILDERS)
def test_batched_outputs_equal_single_calls_in_any_order(family, mllm_directory, requests):
    backend = TransformersBackend(str(mllm_directory(family)), MAX_TOKENS, CPU)
    # A few greedy tokens of a random model can hide an error, so the logits of the first token are compared too.
    logits_log = []
    backend.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits_log.append(logits[:, -1].clone()))
    expected = {}
    expected_logits = {}
    for request in requests:
        logits_log.clear()
        expected[request] = compute_reference(backend, request)
        expected_logits[request] = logits_log[0]
    assert (expected_logits[requests[0]] - expected_logits[requests[2]]).abs().max() > 10 * TOLERANCE  # by image

    # In the last order, the text-only scores directly follow a generation with images, as they do in the probe.
    orders = [requests[::-1], random.Random(0).sample(requests, len(requests)), requests[:3] + requests[7:]]
    for ordered_requests in orders:
        logits_log.clear()
        outputs = collect_outputs(backend, ordered_requests)
        assert outputs == pytest.approx({request: expected[request] for request in ordered_requests}, abs=TOLERANCE)
        first_logits = torch.cat([expected_logits[request] for request in outputs if not request.continuation])
        assert torch.cdist(first_logits, torch.cat(logits_log), p=math.inf).amin(dim=1).max() < TOLERANCE


@pytest.mark.parametrize("has_tokenizer_eos", [True, False])
def test_model_without_eos_token_id_generates(has_tokenizer_eos, tmp_path, requests):
    directory = save_tiny_mllm("llava", tmp_path)
    GenerationConfig(forced_eos_token_id=2, bos_token_id=1).save_pretrained(directory)
    backend = TransformersBackend(str(directory), MAX_TOKENS, CPU)
    assert backend.processor.tokenizer.eos_token_id == 2
    if not has_tokenizer_eos:
        backend.processor.tokenizer.eos_token = None
    statuses = [response.status for response in collect_responses(backend, requests[5:7]).values()]
    assert statuses == ["complete" if has_tokenizer_eos else "cut_off"] * 2


@pytest.mark.parametrize(
    ("generation_suffix", "has_answer"),
    [("<think>", False), ("{% if enable_thinking is not false %}<think>{% endif %}", True)],
)
def test_local_reasoning_is_disabled_or_removed(generation_suffix, has_answer, mllm_directory, requests):
    backend = TransformersBackend(str(mllm_directory("qwen3_vl")), MAX_TOKENS, CPU)
    backend.processor.chat_template = build_chat_template(QWEN_PLACEHOLDER, generation_suffix)
    assert bool(collect_outputs(backend, requests[5:6])[requests[5]]) is has_answer


@pytest.mark.parametrize("family", MLLM_BUILDERS)
def test_first_release_scores_are_served_only_for_unaffected_families(family, mllm_directory, cache_directory):
    client = MllmClient(MllmConfig(model=str(mllm_directory(family))), CPU)
    request = MllmRequest("Describe it.", None, "It has", continuation="paws")
    first_release_identity = [client.backend.source.revision, None, "fp32"]
    path = (
        cache_directory / "answers" / hash_json(first_release_identity)[:32] / f"{hash_json(request.content)[:32]}.json"
    )
    write_json(path, {"answer": {"log_likelihood": 1.0}})
    is_affected = hasattr(client.backend.model.base_model, "rope_deltas")
    assert is_affected is family.startswith("qwen")
    assert (client.get_responses([request], "Scoring")[0].log_likelihood == 1.0) is not is_affected


@pytest.mark.parametrize(("family", "is_affected"), [("qwen2_5_vl", True), ("llava", False)])
def test_first_release_run_is_probed_again_only_for_affected_families(
    family, is_affected, mllm_directory, settings, dataset, tmp_path, monkeypatch
):
    extractors = []
    attributes = {class_info.id: ClassAttributes(class_info.name) for class_info in dataset.classes}
    monkeypatch.setattr(AttributeExtractor, "extract_attributes", lambda self: extractors.append(self) or attributes)
    settings |= {"attributes": None, "mllm.model": str(mllm_directory(family)), "train.max_steps": 1}
    context = prepare_run(dataset, tmp_path / "run", load_config_overrides(None, settings))
    results = run_pipeline(context, "eval")
    assert is_result_current(context, results)

    # The first release recorded no dependencies, and its fingerprint does not cover the MLLM's revision.
    monkeypatch.setattr("sas.pipeline.format1._compute_format1_fingerprint", lambda *_: results.fingerprint)
    assert is_result_current(context, results.model_copy(update={"dependencies": None})) is not is_affected
    inputs = json.loads(context.directory.inputs_path.read_bytes())
    del inputs["probe_dependencies"]
    write_json(context.directory.inputs_path, inputs)
    run_probe_stage(context)
    assert len(extractors) == (2 if is_affected else 1)
