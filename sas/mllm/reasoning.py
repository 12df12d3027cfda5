"""Removal of the reasoning that some models write into their response, before the answer."""

import re

_TAG_NAMES = "think|thinking|thought"
# The opening tag is optional, because many chat templates put it in the prompt.
_CLOSED_BLOCK_PATTERN = re.compile(rf"\A.*</(?:{_TAG_NAMES})>", re.DOTALL)
_OPEN_BLOCK_PATTERN = re.compile(rf"<(?:{_TAG_NAMES})>.*\Z", re.DOTALL)


def strip_reasoning(text: str) -> str:
    """Return the text after the last closing reasoning tag, without a reasoning block that is never closed."""
    return _OPEN_BLOCK_PATTERN.sub("", _CLOSED_BLOCK_PATTERN.sub("", text)).strip()


def has_reasoning_tags(text: str) -> bool:
    """Return whether `text` contains an opening or closing reasoning tag."""
    return strip_reasoning(text) != text.strip()
