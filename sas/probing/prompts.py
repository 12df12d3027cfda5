"""The prompt templates of Q1, Q2 and Q3. `{}` is the placeholder for the class name.

The first template in each of `Q1_TEMPLATES`, `Q2_TEMPLATES` and `Q3_TEMPLATES` is the paper's. The other templates and
the response formats are this project's. The texts are part of the response cache keys.
"""

from pathlib import Path
from typing import NamedTuple

from sas.mllm.types import MllmRequest


class PromptTemplate(NamedTuple):
    """A user message, and the text that the response is forced to start with."""

    text: str
    prefill: str = ""

    def build_request(self, class_name: str, image: Path | None = None, continuation: str = "") -> MllmRequest:
        """Return the request for the class `class_name`. See `MllmRequest` for `image` and `continuation`."""
        text = self.text.replace("{}", class_name)
        return MllmRequest(text, image, self.prefill.replace("{}", class_name), continuation=continuation)


_LIST_FORMAT = "\nAnswer with one short noun phrase on each line."
_YES_NO_FORMAT = "\nAnswer with one line for each, in the form 'object: yes' or 'object: no'."

Q1_TEMPLATES = (
    PromptTemplate("List all the visual cues you see in the photo:" + _LIST_FORMAT),
    PromptTemplate("Name everything that is visible in this photo, the surroundings included." + _LIST_FORMAT),
    PromptTemplate("Which objects, scenery, writing and marks does this photo contain?" + _LIST_FORMAT),
    PromptTemplate("What would a viewer notice in the foreground and in the background?" + _LIST_FORMAT),
)
Q2_TEMPLATES = (
    PromptTemplate("Are the objects you list a part of {}?" + _YES_NO_FORMAT),
    PromptTemplate("Does each thing in your list belong to the {} itself?" + _YES_NO_FORMAT),
    PromptTemplate(
        "If the {} were moved elsewhere, would each listed thing go with it as one of its parts?" + _YES_NO_FORMAT
    ),
    PromptTemplate("Is each item that you named a physical part of the {}?" + _YES_NO_FORMAT),
)
Q3_TEMPLATES = (
    PromptTemplate("Describe {} in the photo in details:" + _LIST_FORMAT),
    PromptTemplate("Which features of the {} itself are visible in this photo?" + _LIST_FORMAT),
    PromptTemplate("What are the parts of the {} in the photo, and what do they look like?" + _LIST_FORMAT),
    PromptTemplate("By which of its own traits would you recognise the {} in this photo?" + _LIST_FORMAT),
)
APPEARANCE_TEMPLATE = PromptTemplate("What does a {} look like? Name its own visible features." + _LIST_FORMAT)
SYNONYMS_TEMPLATE = PromptTemplate(
    "List the synonyms of '{}', and the broader kinds that it belongs to." + _LIST_FORMAT
)

# A small model responds to the templates above with a caption. A prefill makes it generate a noun phrase.
BACKGROUND_TEMPLATE = PromptTemplate("What is in the background?", "In the background there is")
NEIGHBOR_TEMPLATE = PromptTemplate("What is near the {}?", "The {} is next to the")
FEATURES_TEMPLATE = PromptTemplate("Describe the {} itself.", "The {} has")
PARTS_TEMPLATE = PromptTemplate("What are the parts of a {}?", "The parts of a {} are its")
HYPERNYM_TEMPLATE = PromptTemplate("What is a {}?", "A {} is a kind of")
ALIAS_TEMPLATE = PromptTemplate("What is another name for a {}?", "A {} is also called a")

PREFILLED_Q1_TEMPLATES = (
    BACKGROUND_TEMPLATE,
    PromptTemplate("What is the setting of this photo?", "The photo was taken in"),
    PromptTemplate("List all the visual cues you see in the photo:", "Besides the {}, I see"),
    PromptTemplate("Where is the {}?", "The {} is"),
)
# Unless asked directly, a small model omits artifacts: overlays, color casts and text.
PREFILLED_ARTIFACT_TEMPLATES = (
    PromptTemplate("What is in the corner or along the edge of the picture?", "In the corner of the picture there is"),
    PromptTemplate("What colour is the light of the whole photo?", "The whole photo has a"),
    PromptTemplate("What is written on the picture?", "The text on the picture says"),
)
PREFILLED_Q3_TEMPLATES = (
    PromptTemplate("Describe {} in the photo in details:", "The {} has"),
    PromptTemplate("What are the parts of the {} in the photo?", "The parts of the {} are its"),
    PromptTemplate("What does the {} look like?", "The {} can be recognised by its"),
    PromptTemplate("What stands out about the {} itself?", "The most visible feature of the {} is its"),
)
