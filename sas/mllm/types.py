"""The request and response types of an MLLM, and the interface of a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from PIL import Image

from sas.data.images import load_image
from sas.utils.files import hash_file

MAX_RESPONSE_TOKENS = 400
MAX_PREFILLED_TOKENS = 24
MAX_IMAGE_SIDE = 1024  # in pixels; larger images are downscaled before a model receives them

# These values are stored in the response cache. "cut_off" means truncated at the token limit.
ResponseStatus = Literal["complete", "cut_off", "refused"]


@dataclass(frozen=True)
class MllmRequest:
    """One chat request.

    Attributes:
        text: The last user message.
        image: An image file, attached to the first user message.
        prefill: The text that the response is forced to start with.
        history: Earlier (user message, assistant message) pairs.
        continuation: If not empty, the model scores this text after the prefill and generates nothing.
    """

    text: str
    image: Path | None = None
    prefill: str = ""
    history: tuple[tuple[str, str], ...] = ()
    continuation: str = ""

    @property
    def content(self) -> list[object]:
        """The values that determine the response. Cache keys hash this list, so its order is fixed."""
        return [self.text, self.image and hash_file(self.image), self.prefill, self.history, self.continuation]

    @property
    def turns(self) -> list[tuple[str, str]]:
        """The (role, text) pair of each message that precedes the response."""
        turns = []
        for user_text, assistant_text in self.history:
            turns += [("user", user_text), ("assistant", assistant_text)]
        return [*turns, ("user", self.text)]


@dataclass(frozen=True)
class MllmResponse:
    """One response. The field names are stored in the response cache.

    Attributes:
        text: The generated text, without the prefill.
        status: Whether the response is complete, truncated or a refusal.
        log_likelihood: The log-likelihood of the request's `continuation`, in nats.
    """

    text: str = ""
    status: ResponseStatus = "complete"
    log_likelihood: float | None = None


ResponseCallback = Callable[[MllmRequest, MllmResponse], None]


class MllmBackend(Protocol):
    """A model that answers requests. Only a local backend supports prefills and continuations."""

    is_local: bool

    @property
    def identity(self) -> list[object]:
        """The model and settings that determine the responses. It names the cache directory and holds no API key."""

    def send_requests(self, requests: Sequence[MllmRequest], on_response: ResponseCallback) -> None:
        """Call `on_response` for each request as its response arrives, in any order and from any thread."""


def load_request_image(path: Path) -> Image.Image:
    """Load an image and downscale it to at most `MAX_IMAGE_SIDE` pixels per side."""
    image = load_image(path)
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    return image
