"""Reading and writing `attributes.yaml`, which users may edit or supply."""

import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from sas.data.attributes import Attribute, Attributes, ClassAttributes
from sas.data.class_names import strip_dotted_index
from sas.data.classes import ClassInfo, LabelSpace, build_label_space, normalize_class_name
from sas.errors import SasError, format_suggestion, format_truncated_list
from sas.probing.parsing import normalize_phrase
from sas.settings import Settings, dump_yaml, read_yaml, validate_settings

ATTRIBUTE_ROLES = ("spurious", "core", "non_core")
FILE_HEADER = """\
# The attributes of each class, by class id, with the probe's weights. Only those under `spurious` are shielded.
# Move, delete or add lines (a new one needs no weight, as in `snow:`), then run the same command again.
# `scr` is computed from the weights, so editing it changes nothing.
"""


def _coerce_to_mapping(value: Any) -> Any:
    """Accept a mapping, a list, a list of single-entry mappings, or a comma-separated string."""
    if isinstance(value, str):
        value = [text for text in value.split(",") if text.strip()]
    if isinstance(value, list) and all(isinstance(item, str | dict | None) for item in value):
        mappings = ({item: None} if isinstance(item, str) else item for item in value if item)
        return {text: weight for mapping in mappings for text, weight in mapping.items()}
    return {} if value is None else value


AttributeWeights = Annotated[dict[str, float | None], BeforeValidator(_coerce_to_mapping)]


class _ClassSchema(Settings):
    name: str | None = None
    scr: float | None = None
    spurious: AttributeWeights = {}
    core: AttributeWeights = {}
    non_core: AttributeWeights = {}


class _FileSchema(Settings):
    format: Literal["1"] = "1"
    classes: dict[str, Annotated[_ClassSchema, BeforeValidator(lambda value: value or {})]]


def dump_attributes(attributes: Attributes) -> str:
    """Return the text of `attributes.yaml` for `attributes`."""
    classes = {class_id: _dump_class_attributes(class_attributes) for class_id, class_attributes in attributes.items()}
    return FILE_HEADER + dump_yaml({"format": 1, "classes": classes}).replace(": null\n", ":\n")


def read_attributes(path: Path, classes: LabelSpace | None = None) -> Attributes:
    """Read an attribute file and return the attributes of every class in `classes`, in label order.

    The file identifies a class by its id or by a unique name. A class that it omits has no attributes.
    Without `classes`, the file's own entries define them.
    """
    content = read_yaml(path)
    schema = validate_settings(_FileSchema, content if "classes" in content else {"classes": content}, str(path))
    if classes is None:
        classes = build_label_space((key, entry.name or key) for key, entry in schema.classes.items())
    attributes: Attributes = {}
    for key, class_schema in schema.classes.items():
        class_info = classes[find_label(key, classes, str(path))]
        if class_info.id in attributes:
            raise SasError(f"{path} lists the class '{class_info.name}' twice. Merge the two entries.")
        name = class_schema.name
        if name and not _is_name_of(name, class_info):
            raise SasError(
                f"{path} calls class {key} '{name}', but the dataset calls it '{class_info.name}'. "
                "Use the attribute file of this dataset, or correct `name`."
            )
        attributes_by_role = {role: _build_attributes(getattr(class_schema, role)) for role in ATTRIBUTE_ROLES}
        attributes[class_info.id] = ClassAttributes(class_info.name, **attributes_by_role)
        _validate_class_attributes(attributes[class_info.id], path)
    return {class_info.id: attributes.get(class_info.id, ClassAttributes(class_info.name)) for class_info in classes}


def find_label(key: str, classes: LabelSpace, source: str) -> int:
    """Return the label of the class whose id, or else whose name, is `key`.

    Args:
        key: A class id, or a class name in any case.
        classes: The classes to search.
        source: The file or argument that `key` comes from, for error messages.
    """
    class_id = unicodedata.normalize("NFC", key)
    labels = [label for label, class_info in enumerate(classes) if class_info.id == class_id]
    if not labels:
        class_name = normalize_class_name(key).lower()
        labels = [label for label, name in enumerate(classes.names) if name.lower() == class_name]
    if not labels:
        spellings = [normalize_class_name(strip_dotted_index(class_info.id)).lower() for class_info in classes]
        labels = [label for label, spelling in enumerate(spellings) if spelling == class_name]
    if len(labels) > 1:
        class_ids = format_truncated_list([classes[label].id for label in labels])
        raise SasError(f"{source} lists '{key}', a name that several classes have; use their ids: {class_ids}.")
    if not labels:
        choices = dict.fromkeys([*classes.names, *(class_info.id for class_info in classes)])
        raise SasError(f"{source} lists the class '{key}', which the dataset lacks. {format_suggestion(key, choices)}")
    return labels[0]


def _is_name_of(name: str, class_info: ClassInfo) -> bool:
    """Return whether `name` spells the class's name or its id, which was its name before the class was renamed."""
    spellings = (class_info.name, class_info.id, strip_dotted_index(class_info.id))
    return normalize_phrase(normalize_class_name(name)) in {
        normalize_phrase(normalize_class_name(text)) for text in spellings
    }


def _dump_class_attributes(class_attributes: ClassAttributes) -> dict[str, Any]:
    weights_by_role = {
        role: {attribute.text: attribute.weight for attribute in getattr(class_attributes, role)} or None
        for role in ATTRIBUTE_ROLES
    }
    return {"name": class_attributes.name, "scr": round(class_attributes.scr, 4), **weights_by_role}


def _build_attributes(weights: dict[str, float | None]) -> tuple[Attribute, ...]:
    return tuple(Attribute(normalize_class_name(text), weight) for text, weight in weights.items())


def _validate_class_attributes(class_attributes: ClassAttributes, path: Path) -> None:
    class_name = class_attributes.name
    texts = [attribute.text.lower() for attribute in class_attributes.all_attributes]
    for text in texts:
        if not normalize_phrase(text):
            raise SasError(f"In {path}, the attribute '{text}' of '{class_name}' has no letters or digits. Remove it.")
        if texts.count(text) > 1:
            raise SasError(f"In {path}, '{class_name}' lists '{text}' twice. Keep it in one list only.")
    if normalize_phrase(class_name) in map(normalize_phrase, class_attributes.spurious_texts):
        raise SasError(f"In {path}, '{class_name}' is listed as spurious for itself. Remove that line.")
