"""Class names for prompts: derived from class ids, or read from a class-name file."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from sas.data.classes import LabelSpace, build_label_space, normalize_class_name
from sas.data.table_files import TABLE_SUFFIXES, format_cell, read_table, read_text
from sas.errors import SasError, format_truncated_list
from sas.settings import MAX_YAML_BYTES, parse_yaml

_WORDNET_PATTERN = re.compile(r"(n\d{8})(?:[ ._-]+(.+))?")
_INDEX_PREFIX_PATTERN = re.compile(r"(\d+)[ ._)-]+([^\W\d_].*)")
# A boundary before a capital, except in "iPhone", "McLaren" and "NaCl".
_CAMEL_CASE_PATTERN = re.compile(r"(?<=\w[a-z]{2})(?=[A-Z])|(?<=\w[A-Za-z])(?<!Mc)(?=[A-Z][a-z]{2})")
_IDENTIFIER_PATTERN = re.compile(
    r"[\W\d]*"  # no letter
    r"|(?:[a-z]|class|cls|label|category|cat|id|type|group|cluster|sample)[ #-]*\d+"
    r"|(?=.*\d)[0-9a-f-]{8,}"  # a hash or a UUID
    r"|/[mg]/[\w ]+",  # a Freebase id, as in Open Images
    re.IGNORECASE,
)
_NUMBERED_LINE_PATTERN = re.compile(r"([^\s,;:=]+)[\s,;:=]+(.+)")


def build_named_classes(class_ids: Sequence[str], name_by_id: Mapping[str, str] | None = None) -> LabelSpace:
    """Build a label space whose names are the words of each id, or of its entry in `name_by_id`."""
    texts = [(name_by_id or {}).get(class_id, class_id) for class_id in class_ids]
    return build_label_space(zip(class_ids, map(derive_class_name, _strip_index_prefixes(texts)), strict=True))


def derive_class_name(text: str) -> str:
    """Convert a WordNet id, a `001.` prefix, CamelCase and underscores to words."""
    if match := _WORDNET_PATTERN.fullmatch(text):
        if not match[2]:
            return _load_wordnet_names().get(text, text)
        text = match[2]
    text = strip_dotted_index(text)
    # In a name that has spaces, as in "MacBook Pro", the capitals are spelling and not separators.
    return normalize_class_name(text if " " in text else _CAMEL_CASE_PATTERN.sub(" ", text))


def strip_dotted_index(text: str) -> str:
    """Remove a prefix such as `001.`."""
    return re.sub(r"^\d+\.(?=\D)", "", text).strip()


def is_identifier(name: str) -> bool:
    """Return whether `name` is a number or a code, which tells a text encoder nothing about the class."""
    name = normalize_class_name(name)
    return bool(_IDENTIFIER_PATTERN.fullmatch(name)) and (name.isascii() or any(map(str.isdigit, name)))


def normalize_number(text: str) -> str:
    """Return one spelling of an integer, such as "7" for "007" and "7.0". Other text is unchanged."""
    match = re.fullmatch(r"0*(\d+)(?:\.0+)?", text)
    return match[1] if match else text


def read_class_names(path: Path, class_ids: Sequence[str]) -> list[str]:
    """Return the name of each of `class_ids` from a JSON, YAML, table or text file.

    The file maps ids to names, or lists the names in the order of integer ids that start at 0 or 1.
    """
    if path.stat().st_size > MAX_YAML_BYTES:
        raise SasError(f"data.class_names {path} is larger than the limit of {MAX_YAML_BYTES // 10**6} MB.")
    keys = [normalize_number(class_id) for class_id in class_ids]
    name_by_key: dict[str, str] = {}
    for entry_id, name in _read_entries(path, keys):
        key = normalize_number(unicodedata.normalize("NFC", entry_id.strip()))
        if name_by_key.setdefault(key, name) != name:
            raise SasError(f"{path} names the class {entry_id} both '{name_by_key[key]}' and '{name}'. Keep one.")
    if missing_ids := [class_id for class_id, key in zip(class_ids, keys, strict=True) if not name_by_key.get(key)]:
        raise SasError(
            f"data.class_names {path} has no name for the class ids {format_truncated_list(missing_ids)}. "
            f"Its ids are: {format_truncated_list(list(name_by_key))}. Add the missing ones."
        )
    return [normalize_class_name(strip_dotted_index(name_by_key[key])) for key in keys]


def _strip_index_prefixes(texts: Sequence[str]) -> Sequence[str]:
    """Remove the numbers of `0_cat` and `1_dog`, but not those of `10_euro` and `20_euro`, or of `2012 Audi`."""
    matches = [match for text in texts if (match := _INDEX_PREFIX_PATTERN.fullmatch(text))]
    if not texts or len(matches) < len(texts):
        return texts
    numbers = sorted(int(match[1]) for match in matches)
    is_enumeration = numbers[0] <= 1 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    is_zero_padded = len({len(match[1]) for match in matches}) == 1 and any(re.match(r"0\d", text) for text in texts)
    has_distinct_words = len({match[2].casefold().removesuffix("s") for match in matches}) == len(matches)
    return [match[2] for match in matches] if (is_enumeration or is_zero_padded) and has_distinct_words else texts


@cache
def _load_wordnet_names() -> dict[str, str]:
    """Return the first lemma of each ImageNet-21k synset, or for ImageNet-1k the name in OpenAI's list for CLIP."""
    from open_clip import IMAGENET_CLASSNAMES
    from timm.data import ImageNetInfo

    descriptions = ImageNetInfo("imagenet-22k").label_descriptions(as_dict=True)
    lemmas = {wordnet_id: description.partition(",")[0] for wordnet_id, description in descriptions.items()}
    return lemmas | dict(zip(ImageNetInfo().label_names(), IMAGENET_CLASSNAMES, strict=True))


def _read_entries(path: Path, keys: Sequence[str]) -> list[tuple[str, str]]:
    """Return the (id, name) pairs of a class-name file. `keys` are the dataset's normalized class ids."""
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        table = read_table(path, {"id": None, "class name": None})
        id_cells = table.columns[table.get_required_column("id")]
        return list(zip(id_cells, table.columns[table.get_required_column("class name")], strict=True))
    if suffix not in (".json", ".yaml", ".yml"):
        lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
        pairs = [(match[1], match[2]) for line in lines if (match := _NUMBERED_LINE_PATTERN.fullmatch(line))]
        has_ids = any(normalize_number(entry_id) in keys for entry_id, _ in pairs) and 2 * len(pairs) > len(lines)
        return pairs if has_ids else _number_names(path, lines, keys)
    content = _parse_json(path) if suffix == ".json" else parse_yaml(read_text(path).replace("\xa0", " "), str(path))
    if isinstance(content, dict):  # a transformers config.json, or a YOLO data.yaml
        content = next((content[key] for key in ("id2label", "names") if key in content), content)
    if isinstance(content, list) and not any(isinstance(name, dict | list) for name in content):
        return _number_names(path, list(map(format_cell, content)), keys)
    if not isinstance(content, dict) or any(isinstance(name, dict | list) for name in content.values()):
        raise SasError(f'data.class_names {path} must be a list of names, or map ids to names as in {{"1": "tulip"}}.')
    pairs = [(format_cell(key), format_cell(value)) for key, value in content.items()]
    is_inverted = all(name.isdecimal() and not key.isdecimal() and key not in keys for key, name in pairs)
    return [(name, key) for key, name in pairs] if is_inverted else pairs  # inverted: torchvision's class_to_idx


def _parse_json(path: Path) -> object:
    def build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
        content = dict(pairs)
        for key, value in pairs:
            if content[key] != value:
                raise SasError(f"{path} names the class {key} both '{value}' and '{content[key]}'. Keep one.")
        return content

    try:
        return json.loads(read_text(path), object_pairs_hook=build_object)
    except ValueError as error:
        raise SasError(f"data.class_names {path} is not valid JSON ({error}). Correct it.") from error


def _number_names(path: Path, names: list[str], keys: Sequence[str]) -> list[tuple[str, str]]:
    """Pair a list of names with ids that are exactly 0 to N - 1 or 1 to N. Any other pairing would be a guess."""
    for start in (0, 1):
        pairs = [(str(number), name) for number, name in enumerate(names, start)]
        if {key for key, _ in pairs} == set(keys):
            return pairs
    raise SasError(
        f"data.class_names {path} lists {len(names)} names without ids, but the dataset's {len(keys)} class ids "
        f"({format_truncated_list(keys)}) are not their positions. Write each id before its name."
    )
