"""Recognition of split names in directory names, file names and table cells."""

import re
from collections import defaultdict
from collections.abc import Iterable

from sas.config import SplitsConfig
from sas.data.dataset import SPLIT_BY_NAME, Split

SPLITS_HINT = "data.splits.train, data.splits.val, data.splits.test or data.splits.unused"

_SPLIT_BY_KEYWORD = SPLIT_BY_NAME | {"eval": Split.VALIDATION, "evaluation": Split.VALIDATION, "holdout": Split.TEST}
_FILLER = "(?:set|data|images?|imgs?|split|labels?|public|private)*"
_SPLIT_PATTERN = re.compile(f"{_FILLER}({'|'.join(_SPLIT_BY_KEYWORD)}){_FILLER}")
MAX_SPLIT_NAME_LENGTH = 40

# The split of each name. None marks a name that `data.splits.unused` lists.
SplitByName = dict[str, Split | None]


def split_words(name: str) -> list[str]:
    """Return the lowercase words of `name`, which may be separated by punctuation, digits or CamelCase."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_split_name(name: str) -> Split | None:
    """Return the split that a name such as `Valid`, `training_set` or `test2017` denotes, or None."""
    match = len(name) <= MAX_SPLIT_NAME_LENGTH and _SPLIT_PATTERN.fullmatch("".join(split_words(name)))
    return _SPLIT_BY_KEYWORD[match[1]] if match else None


def find_split_keywords(name: str) -> list[str]:
    """Return the words of `name` that denote a split, such as ["train"] for `pets-train-0001`."""
    return [word for word in split_words(name) if word in _SPLIT_BY_KEYWORD]


def match_split_names(names: Iterable[str], config: SplitsConfig) -> SplitByName:
    """Return the entries of the `names` that are configured or recognized as splits.

    Names with another affix, such as `seg_train` and `seg_test`, are recognized only if they share that affix and
    include a training split. The classes `bullet_train` and `test_tube` are therefore not splits.
    """
    configured_splits = _get_configured_splits(config)
    split_by_name: SplitByName = {}
    splits_by_affix: dict[tuple[str, ...], dict[str, Split]] = defaultdict(dict)
    for name in names:
        if name.casefold() in configured_splits:
            split_by_name[name] = configured_splits[name.casefold()]
        elif split := parse_split_name(name):
            split_by_name[name] = split
        elif len(keywords := find_split_keywords(name)) == 1:
            affix = tuple(word for word in split_words(name) if word not in keywords)
            splits_by_affix[affix][name] = _SPLIT_BY_KEYWORD[keywords[0]]
    for affixed_splits in splits_by_affix.values():
        if set(affixed_splits.values()) > {Split.TRAIN}:
            split_by_name.update(affixed_splits)
    return split_by_name


def describe_split_names(split_by_name: SplitByName) -> str:
    """Format the names, with the split of each that is not named after it, as in "train, 1 = val"."""
    return ", ".join(
        name if name == split else f"{name} = {split or 'unused'}" for name, split in split_by_name.items()
    )


def _get_configured_splits(config: SplitsConfig) -> SplitByName:
    return {
        name.casefold(): None if key == "unused" else Split(key)
        for key, names in config.model_dump().items()
        for name in names
    }
