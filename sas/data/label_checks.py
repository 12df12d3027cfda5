"""Checks that a dataset's class ids and group names each denote one thing."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from sas.data.class_names import normalize_number
from sas.data.classes import normalize_class_name
from sas.errors import SasError, format_truncated_list


def check_spelling(names: Iterable[str], kind: str, source: Path) -> None:
    """Raise if two `names` differ only in case, spacing, character width, a final period or an integer's spelling."""
    name_by_key: dict[str, str] = {}
    for name in sorted(names):
        if re.search("[\ud800-\udfff]", name):
            raise SasError(f"{source} has {name!r} among its {kind}, which is not valid UTF-8. Rename the directory.")
        visible_name = "".join(filter(str.isprintable, normalize_class_name(unicodedata.normalize("NFKC", name))))
        key = normalize_number(visible_name.casefold().removesuffix("."))
        first_name = name_by_key.setdefault(key, name)
        if first_name != name:
            raise SasError(f"{source} has the {kind} {first_name!r} and {name!r}. Spell them one way, or rename one.")


def describe_multi_label_ids(class_ids: Sequence[str]) -> list[str]:
    """Return a warning if class ids look like lists of labels."""
    parts_by_id = {class_id: re.split(r"\s*[|;]\s*", class_id) for class_id in class_ids}
    part_counts = Counter(part for parts in parts_by_id.values() for part in set(parts))
    comma_part_counts = Counter(part.strip() for class_id in class_ids for part in set(class_id.split(",")))
    multi_label_ids = []
    for class_id, parts in parts_by_id.items():
        # Commas and spaces also occur within names, so they count only if every part occurs elsewhere.
        words = re.split(r"\s*[,+]\s*" if re.search("[,+]", class_id) else r"\s+", class_id)
        if (
            (len(parts) > 1 and any(part_counts[part] > 1 for part in parts))
            or (len(words) > 1 and all(word in parts_by_id for word in words))
            or re.fullmatch(r"\[.*,.*\]", class_id)
            or ("," in class_id and words[0] in parts_by_id and all(comma_part_counts[word] > 1 for word in words))
        ):
            multi_label_ids.append(class_id)
    if not multi_label_ids:
        return []
    return [
        f"The labels look multi-label: {format_truncated_list(list(map(repr, multi_label_ids)))}. sas classifies each "
        "image into one class, so each combination is a separate class. Keep one label per image."
    ]
