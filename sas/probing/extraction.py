"""Extraction of each class's core and non-core attributes from an MLLM's responses to Q1, Q2 and Q3."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from sas.config import ProbeConfig
from sas.data.attributes import Attribute, Attributes, ClassAttributes
from sas.data.classes import ClassInfo, LabelSpace
from sas.data.dataset import Sample, group_by_label, subsample_evenly
from sas.errors import SasError
from sas.mllm.client import MllmClient
from sas.mllm.types import MllmRequest, MllmResponse
from sas.probing import prompts
from sas.probing.parsing import (
    extract_noun_phrases,
    is_usable,
    mentions_class_name,
    normalize_phrase,
    rank_by_frequency,
)
from sas.probing.roles import PROGRESS_DESCRIPTION, Role, classify_by_likelihood, classify_by_majority_vote
from sas.utils.progress import logger

Responses = Mapping[MllmRequest, MllmResponse]


@dataclass(frozen=True, kw_only=True)
class _ClassRequests:
    """The requests for one class that depend on no response."""

    class_info: ClassInfo
    template_indices: list[int]  # for each of `q1_requests`
    q1_requests: list[MllmRequest]
    artifact_requests: list[MllmRequest]  # Q1 for captions, tags and color casts
    q3_requests: list[MllmRequest]
    synonym_requests: list[MllmRequest]

    @property
    def all_requests(self) -> list[MllmRequest]:
        return [*self.q1_requests, *self.artifact_requests, *self.q3_requests, *self.synonym_requests]

    def build_q2_requests(self, responses: Responses) -> list[MllmRequest]:
        """Return the Q2 follow-up of each Q1 request that has a usable response in `responses`."""
        return [
            replace(
                prompts.Q2_TEMPLATES[template_index].build_request(self.class_info.name, request.image),
                history=((request.text, responses[request].text),),
            )
            for template_index, request in zip(self.template_indices, self.q1_requests, strict=True)
            if request in responses and is_usable(responses[request])
        ]


class _CandidatePhrases(NamedTuple):
    """One class's noun phrases by descending frequency, without its names."""

    q1_phrases: list[str]
    q3_phrases: list[str]


class AttributeExtractor:
    """Queries an MLLM about the shots of each class. The constructor builds the requests and sends none."""

    def __init__(
        self, mllm_client: MllmClient, classes: LabelSpace, shots: Sequence[Sample], config: ProbeConfig
    ) -> None:
        self.mllm_client = mllm_client
        self.config = config
        self.uses_prefill = mllm_client.backend.is_local and config.questions == "auto"
        shots_by_label = group_by_label(shots)
        self.class_requests = [
            self._build_class_requests(class_info, shots_by_label[label]) for label, class_info in enumerate(classes)
        ]
        self.requests = [request for requests in self.class_requests for request in requests.all_requests]

    def count_pending_calls(self) -> int:
        """Return the maximum number of responses that `extract_attributes` will generate, given the cache."""
        if self.uses_prefill:
            return len(self.mllm_client.filter_uncached_requests(self.requests))
        q1_requests = [request for requests in self.class_requests for request in requests.q1_requests]
        cached_responses = {
            request: response for request in q1_requests if (response := self.mllm_client.read_cached_response(request))
        }
        q2_requests = [
            request for requests in self.class_requests for request in requests.build_q2_requests(cached_responses)
        ]
        # Each uncached Q1 request may be followed by one Q2 request, whose content is not yet known.
        unknown_q2_count = sum(request not in cached_responses for request in q1_requests)
        return len(self.mllm_client.filter_uncached_requests(self.requests + q2_requests)) + unknown_q2_count

    def extract_attributes(self) -> Attributes:
        """Return each class's core and non-core attributes, without weights."""
        responses = self._get_responses(self.requests, "Describing the shots")
        self._check_usable_responses(list(responses.values()))
        candidates = [self._extract_candidates(requests, responses) for requests in self.class_requests]
        roles = self._score_roles(candidates) if self.uses_prefill else self._request_roles(responses)
        return {
            requests.class_info.id: self._select_attributes(requests.class_info.name, class_candidates, class_roles)
            for requests, class_candidates, class_roles in zip(self.class_requests, candidates, roles, strict=True)
        }

    def _build_class_requests(self, class_info: ClassInfo, shots: list[Sample]) -> _ClassRequests:
        q1_templates = prompts.PREFILLED_Q1_TEMPLATES if self.uses_prefill else prompts.Q1_TEMPLATES
        q3_templates = prompts.PREFILLED_Q3_TEMPLATES if self.uses_prefill else prompts.Q3_TEMPLATES
        image_paths = [shot.path for shot in subsample_evenly(shots, self.config.images)]
        # Each image is used with `config.wordings` templates, which are assigned round-robin.
        repeated_paths = [path for path in image_paths for _ in range(self.config.wordings)]
        artifact_templates = prompts.PREFILLED_ARTIFACT_TEMPLATES if self.uses_prefill else ()
        return _ClassRequests(
            class_info=class_info,
            template_indices=[index % len(q1_templates) for index in range(len(repeated_paths))],
            q1_requests=_build_round_robin_requests(q1_templates, class_info.name, repeated_paths),
            artifact_requests=_build_round_robin_requests(artifact_templates, class_info.name, image_paths),
            q3_requests=_build_round_robin_requests(q3_templates, class_info.name, repeated_paths),
            synonym_requests=[] if self.uses_prefill else [prompts.SYNONYMS_TEMPLATE.build_request(class_info.name)],
        )

    def _get_responses(self, requests: Sequence[MllmRequest], description: str) -> Responses:
        return dict(zip(requests, self.mllm_client.get_responses(requests, description), strict=True))

    def _check_usable_responses(self, responses: Sequence[MllmResponse]) -> None:
        unusable_count = sum(not is_usable(response) for response in responses)
        if unusable_count == len(responses):
            raise SasError(
                f"All {len(responses)} responses of mllm.model={self.mllm_client.config.model} are refusals or empty. "
                "Use another mllm.model, increase mllm.max_tokens, or supply attributes=FILE."
            )
        if unusable_count:
            logger.info(f"Ignoring {unusable_count} of {len(responses)} responses, which are refusals or empty.")

    def _extract_candidates(self, requests: _ClassRequests, responses: Responses) -> _CandidatePhrases:
        synonyms = _rank_phrases(responses[request] for request in requests.synonym_requests)
        class_names = [requests.class_info.name, *synonyms]
        q1_responses = [responses[request] for request in requests.artifact_requests + requests.q1_requests]
        q3_responses = [responses[request] for request in requests.q3_requests]
        # Each candidate costs one likelihood score per scoring template.
        max_count = self.config.attributes * 3 // 2 if self.uses_prefill else None
        return _CandidatePhrases(
            _rank_phrases(q1_responses, class_names)[:max_count], _rank_phrases(q3_responses, class_names)[:max_count]
        )

    def _score_roles(self, candidates: Sequence[_CandidatePhrases]) -> list[dict[str, Role]]:
        """Return, for each label, the roles by normalized phrase, from likelihood scores."""
        phrases_by_label = [rank_by_frequency(q1_phrases + q3_phrases) for q1_phrases, q3_phrases in candidates]
        class_cue_pairs = [
            (requests.class_info.name, phrase)
            for requests, phrases in zip(self.class_requests, phrases_by_label, strict=True)
            for phrase in phrases
        ]
        roles = iter(classify_by_likelihood(self.mllm_client, class_cue_pairs))
        return [{normalize_phrase(phrase): next(roles) for phrase in phrases} for phrases in phrases_by_label]

    def _request_roles(self, q1_responses: Responses) -> list[dict[str, Role]]:
        """Return, for each label, the roles by normalized phrase, from generated responses to Q2."""
        requests_by_label = [requests.build_q2_requests(q1_responses) for requests in self.class_requests]
        all_requests = [request for requests in requests_by_label for request in requests]
        responses = self._get_responses(all_requests, PROGRESS_DESCRIPTION)
        return [
            classify_by_majority_vote([responses[request] for request in requests]) for requests in requests_by_label
        ]

    def _select_attributes(
        self, class_name: str, candidates: _CandidatePhrases, roles: Mapping[str, Role]
    ) -> ClassAttributes:
        # Descriptions also mention the background, so Q2 overrides Q3. A Q1 phrase that has no role is dropped.
        core = [text for text in candidates.q3_phrases if roles.get(normalize_phrase(text), Role.PART) is Role.PART]
        non_core = [text for text in candidates.q1_phrases if roles.get(normalize_phrase(text)) is Role.BACKGROUND]
        return ClassAttributes(
            class_name,
            core=tuple(map(Attribute, core[: self.config.attributes])),
            non_core=tuple(map(Attribute, non_core[: self.config.attributes])),
        )


def describe_unseen_classes(
    mllm_client: MllmClient, classes: LabelSpace, max_attribute_count: int
) -> list[tuple[str, ...]]:
    """Return up to `max_attribute_count` attributes for each class in `classes`, from text-only requests."""
    description = "Describing unseen classes"
    template = prompts.FEATURES_TEMPLATE if mllm_client.backend.is_local else prompts.APPEARANCE_TEMPLATE
    requests = [template.build_request(class_name) for class_name in classes.names]
    mllm_client.check_call_limit(len(mllm_client.filter_uncached_requests(requests)), description)
    responses = mllm_client.get_responses(requests, description)
    return [
        tuple(_rank_phrases([response], [class_name])[:max_attribute_count])
        for class_name, response in zip(classes.names, responses, strict=True)
    ]


def _build_round_robin_requests(
    templates: Sequence[prompts.PromptTemplate], class_name: str, image_paths: Sequence[Path]
) -> list[MllmRequest]:
    """Return one request per image, cycling through `templates`. Without templates there are no requests."""
    return [template.build_request(class_name, path) for template, path in zip(cycle(templates), image_paths)]


def _rank_phrases(responses: Iterable[MllmResponse], excluded_names: Sequence[str] = ()) -> list[str]:
    """Return the noun phrases of `responses` by descending frequency, without those that match `excluded_names`."""
    phrases = rank_by_frequency(phrase for response in responses for phrase in extract_noun_phrases(response))
    return [phrase for phrase in phrases if not mentions_class_name(phrase, excluded_names)]
