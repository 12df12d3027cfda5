import random

import pytest

from sas.config import MllmConfig
from sas.data.textures import render_texture
from sas.mllm.client import MllmClient
from sas.probing import prompts
from sas.probing.roles import Role, classify_by_likelihood
from tests.conftest import CPU

pytestmark = pytest.mark.pretrained


@pytest.fixture(scope="module")
def backend():
    return MllmClient(MllmConfig(max_tokens=6), CPU).backend


@pytest.fixture
def client(backend):
    client = MllmClient(MllmConfig(max_tokens=6), CPU)
    client.backend = backend
    return client


def test_classify_by_likelihood_separates_parts_names_and_backgrounds(client):
    expected = {"floppy ears": Role.PART, "paws": Role.PART, "dog": Role.NAME}
    expected |= {"grass": Role.BACKGROUND, "fence": Role.BACKGROUND}
    assert classify_by_likelihood(client, [("beagle", cue) for cue in expected]) == list(expected.values())


def test_shared_prefix_scores_equal_full_sequence_scores(client, backend):
    cues = ("paws", "long floppy brown ears")
    requests = [prompts.FEATURES_TEMPLATE.build_request("beagle", continuation=cue) for cue in cues]
    responses = client.get_responses(requests, "Scoring")
    prefix_length = backend.tokenize_requests(requests[:1], ["The beagle has"]).input_ids.shape[1]
    for request, response in zip(requests, responses, strict=True):
        input_ids = backend.tokenize_requests([request], [f"The beagle has {request.continuation}"]).input_ids
        log_probabilities = backend.model(input_ids=input_ids).logits[0, prefix_length - 1 : -1].log_softmax(-1)
        expected = log_probabilities.gather(1, input_ids[0, prefix_length:, None]).sum().item()
        assert response.log_likelihood == pytest.approx(expected, abs=1e-3)


def test_batched_generation_with_shared_images_equals_single_request(client, backend, tmp_path):
    for name in ("grass", "brick"):
        render_texture(name, (224, 224), random.Random(0)).save(tmp_path / f"{name}.png")
    requests = [
        template.build_request("cup", path)
        for path in sorted(tmp_path.iterdir())
        for template in prompts.PREFILLED_Q1_TEMPLATES[:2]
    ]
    responses = client.get_responses(requests, "Generating")
    assert "wall" in responses[0].text
    assert "grass" in responses[2].text
    inputs = backend.tokenize_requests(requests[3:], [requests[3].prefill])
    expected_ids = backend.model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs.input_ids.shape[1] :]
    assert responses[3].text == backend.processor.decode(expected_ids, skip_special_tokens=True).strip()
