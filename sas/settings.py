"""The base class of typed settings, YAML parsing, validation and merging."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from sas.errors import SasError, format_suggestion, format_truncated_list, get_error_summary

MAX_YAML_BYTES = 20_000_000
# Indentation and the space after a key, which text copied from a web page has as no-break spaces.
_SYNTACTIC_SPACE_PATTERN = re.compile(rb"(?m)^(?:[ -]|\xc2\xa0)+|:\xc2\xa0")

ConfigValues = dict[str, Any]  # nested settings that have not been validated


class Settings(BaseModel):
    """An immutable pydantic model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)


class _StringScalarLoader(yaml.SafeLoader):
    """Loads every scalar except null as a string, so that the field's type decides what `007` or `no` means."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        visited_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in visited_keys:
                    raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is given twice", key.start_mark)
                visited_keys.add(key.value)
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp", "value"):
    yaml.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda loader, node: node.value, _StringScalarLoader)


def parse_yaml(content: str | bytes, source: str) -> Any:
    """Parse YAML with scalars left as strings. `source` names the input in error messages."""
    try:
        return yaml.load(content, _StringScalarLoader)
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SasError(
            f"{source} is not valid YAML{line}: {error.problem}. "
            "Indent with spaces, and put quotes around text that holds ':', '{' or '#'."
        ) from error
    except yaml.YAMLError as error:
        raise SasError(f"{source} is not readable text: {get_error_summary(error)}. Save it as UTF-8.") from error


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file that holds a mapping, with scalars left as strings."""
    if not path.is_file():
        raise SasError(f"There is no file {path}. Check the path.")
    if path.stat().st_size > MAX_YAML_BYTES:
        raise SasError(f"{path} is larger than the limit of {MAX_YAML_BYTES // 10**6} MB for a YAML file.")
    content = parse_yaml(_SYNTACTIC_SPACE_PATTERN.sub(_replace_no_break_spaces, path.read_bytes()), str(path))
    if content is None:
        raise SasError(f"{path} is empty. Fill it in, or remove it.")
    if not isinstance(content, dict):
        raise SasError(f"{path} must hold lines of the form 'key: value'.")
    return content


def _replace_no_break_spaces(match: re.Match[bytes]) -> bytes:
    return match[0].replace("\N{NO-BREAK SPACE}".encode(), b" ")


def dump_yaml(value: object) -> str:
    """Serialize `value` as YAML, in its own key order."""
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=110)


def validate_settings[Model: BaseModel](model: type[Model], values: object, source: str, prefix: str = "") -> Model:
    """Validate `values`, or raise a `SasError` that names each invalid key and suggests the most similar valid one.

    Args:
        model: The pydantic model to build.
        values: Its nested field values.
        source: The name of the input in error messages, such as a file's path.
        prefix: Prepended to each key in error messages, such as "options.".
    """
    try:
        return model.model_validate(values)
    except ValidationError as error:
        messages = []
        for detail in error.errors():
            key = prefix + ".".join(map(str, detail["loc"]))
            if detail["type"] == "extra_forbidden":
                valid_keys = [prefix + name for name in _list_keys(model, detail["loc"][:-1])]
                messages.append(f"Unknown key '{key}' in {source}. {format_suggestion(key, valid_keys)}")
            else:
                reason = detail["msg"].removeprefix("Value error, ")
                subject = f"value for '{key}'" if detail["loc"] else "values"
                received = f"; got {detail['input']!r}" if _is_printable_input(key, detail["input"]) else ""
                messages.append(f"Wrong {subject} in {source}: {reason}{received}.")
        raise SasError(format_truncated_list(messages, separator="\n")) from error


def _is_printable_input(key: str, value: object) -> bool:
    """Return whether an error message may repeat `value`. A rejected `mllm` value may be an API key."""
    return isinstance(value, str | int | float) and "mllm" not in key.split(".")


def _list_keys(annotation: Any, location: tuple[int | str, ...], prefix: str = "") -> list[str]:
    """Return the dotted keys of a settings type. List indices and dictionary keys are taken from `location`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        keys = [prefix + name for name in annotation.model_fields]
        for name, field in annotation.model_fields.items():
            field_location = location[1:] if location[:1] == (name,) else ()
            keys += _list_keys(field.annotation, field_location, f"{prefix}{name}.")
        return keys
    if get_origin(annotation) is Annotated:
        return _list_keys(get_args(annotation)[0], location, prefix)
    if location and get_args(annotation):
        return _list_keys(get_args(annotation)[-1], location[1:], f"{prefix}{location[0]}.")
    return []


def merge_dicts(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigValues:
    """Merge `overrides`, whose keys may be dotted, into a copy of `base`. None does not replace a nested section."""
    merged = dict(base)
    for dotted_key, value in overrides.items():
        key, _, nested_key = str(dotted_key).partition(".")
        value = {nested_key: value} if nested_key else value
        base_value = merged.get(key)
        if isinstance(value, dict):
            merged[key] = merge_dicts(base_value if isinstance(base_value, dict) else {}, value)
        elif value is not None or not isinstance(base_value, dict):
            merged[key] = value
    return merged


def flatten_dict(values: Mapping[str, Any], prefix: str = "") -> ConfigValues:
    """Convert nested dictionaries to one dictionary with dotted keys, each starting with `prefix`."""
    flat_values: ConfigValues = {}
    for key, value in values.items():
        flat_values |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat_values
