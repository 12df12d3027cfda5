"""The exception for errors that a user can fix, and helpers for its messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib.util import find_spec

ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
MAX_SUGGESTED_CHOICE_COUNT = 20


class SasError(Exception):
    """An error that the user can fix. Its message names the cause and the fix, and needs no traceback."""


def check_onnx_is_installed(feature: str) -> None:
    """Raise `SasError` if a package of the `export` extra is missing. `feature` starts the message."""
    if missing_packages := [name for name in ONNX_PACKAGES if not find_spec(name)]:
        raise SasError(f"{feature} requires the `export` extra. Run `pip install {' '.join(missing_packages)}`.")


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice most similar to `value`, or lists `choices` if none is similar."""
    choices = list(choices)
    if matches := get_close_matches(value, choices, n=1) or get_close_matches(value.lower(), choices, n=1):
        return f"Did you mean '{matches[0]}'?"
    return f"Choose from: {format_truncated_list(choices, MAX_SUGGESTED_CHOICE_COUNT)}."


def format_truncated_list(items: Sequence[str], max_count: int = 5, separator: str = ", ") -> str:
    """Join the first `max_count` of `items` with `separator`, and append the number of omitted items."""
    suffix = [f"and {len(items) - max_count} more"] if len(items) > max_count else []
    return separator.join([*items[:max_count], *suffix])


def get_error_summary(error: BaseException) -> str:
    """Return the first line of an exception's message without its final period, or else the exception's type."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
