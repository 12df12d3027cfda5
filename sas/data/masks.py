"""Recognition of segmentation masks that are stored with their images."""

import re
from collections.abc import Sequence

from sas.data.listing import ListedFile

_MASK_WORD = r"(?:masks?|seg|segs|segmentations?|trimaps?|gt|ground[ _-]?truth|labels?|annotations?)"
_MASK_STEM_PATTERN = re.compile(rf"(.+?)[ ._-]{_MASK_WORD}(?:[ ._-]?\d+)?|{_MASK_WORD}[ ._-](.+)")
_IMAGE_WORD_PATTERN = re.compile(r"^(?:image|img)[ ._-]|[ ._-](?:image|img|sat|rgb)$")
_MASK_DIRECTORY_PATTERN = re.compile(rf"(?:.+[ _-])?{_MASK_WORD}")


def find_masks(images: Sequence[ListedFile]) -> list[ListedFile]:
    """Return the files that are named as the mask of another file in `images`.

    `a_mask.png` is a mask if its directory has `a.jpg`. `CLASS/masks/a.png` is a mask if `CLASS/` or `CLASS/images/`
    has `a.jpg`. A name alone is insufficient, because `mask` can be a class.
    """
    keys_by_directory: dict[tuple[str, ...], set[str]] = {}
    candidates = []
    for file in images:
        directory = file.parts[:-1]
        stem = file.parts[-1].rpartition(".")[0].lower()
        match = _MASK_STEM_PATTERN.fullmatch(stem)
        key = _IMAGE_WORD_PATTERN.sub("", (match[1] or match[2]) if match else stem)
        if _is_mask_directory(directory):
            candidates.append((file, directory[:-1], key))
        elif match:
            candidates.append((file, directory, key))
        else:
            keys_by_directory.setdefault(directory, set()).add(key)
            if directory and directory[-1].lower() in ("image", "images", "img", "imgs"):
                keys_by_directory.setdefault(directory[:-1], set()).add(key)
    return [file for file, directory, key in candidates if key in keys_by_directory.get(directory, ())]


def _is_mask_directory(parts: tuple[str, ...]) -> bool:
    return bool(parts and _MASK_DIRECTORY_PATTERN.fullmatch(parts[-1].lower()))
