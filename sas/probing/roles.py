"""Q2: classification of a visual cue as a part of the class, another name for it, or background."""

from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto
from itertools import batched

from sas.mllm.client import MllmClient
from sas.mllm.types import MllmResponse
from sas.probing import prompts
from sas.probing.parsing import parse_judgments

# In nats. The margin biases ambiguous cues toward background, which the bottleneck and the image filter check again.
PART_MARGIN = 1.0
PROGRESS_DESCRIPTION = "Classifying visual cues"
# In the order of the parameters of `_select_role`.
SCORING_TEMPLATES = (
    prompts.FEATURES_TEMPLATE,
    prompts.PARTS_TEMPLATE,
    prompts.BACKGROUND_TEMPLATE,
    prompts.NEIGHBOR_TEMPLATE,
    prompts.HYPERNYM_TEMPLATE,
    prompts.ALIAS_TEMPLATE,
)


class Role(Enum):
    """The relation of a visual cue to a class."""

    PART = auto()
    NAME = auto()
    BACKGROUND = auto()


def classify_by_likelihood(mllm_client: MllmClient, class_cue_pairs: Sequence[tuple[str, str]]) -> list[Role]:
    """Return the role of each (class name, cue) pair, from the likelihood of the cue after each scoring template.

    A small model's generated yes or no is close to chance, but it does prefer "paws" after "The beagle has" and "fence"
    after "The beagle is next to the". Comparing templates also cancels the prior frequency of the cue's words.
    """
    requests = [
        template.build_request(class_name, continuation=cue)
        for class_name, cue in class_cue_pairs
        for template in SCORING_TEMPLATES
    ]
    scores = [response.log_likelihood or 0.0 for response in mllm_client.get_responses(requests, PROGRESS_DESCRIPTION)]
    return [_select_role(*cue_scores) for cue_scores in batched(scores, len(SCORING_TEMPLATES), strict=True)]


def classify_by_majority_vote(responses: Sequence[MllmResponse]) -> dict[str, Role]:
    """Return the majority role, by normalized phrase, in one class's responses to Q2. Tied cues are omitted."""
    votes: Counter[str] = Counter()
    for response in responses:
        votes.update({cue: 1 if is_part else -1 for cue, is_part in parse_judgments(response).items()})
    return {cue: Role.PART if vote > 0 else Role.BACKGROUND for cue, vote in votes.items() if vote}


def _select_role(
    feature: float, part: float, background: float, neighbor: float, hypernym: float, alias: float
) -> Role:
    """Return the role of a cue, given its log-likelihood after each of `SCORING_TEMPLATES`."""
    name_score = max(hypernym, alias)
    if (feature + part) / 2 - (background + neighbor) / 2 > PART_MARGIN and max(feature, part) > name_score:
        return Role.PART
    return Role.NAME if name_score > max(part, neighbor) else Role.BACKGROUND
