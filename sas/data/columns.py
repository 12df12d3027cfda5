"""The roles of table columns, and the names by which each role is recognized."""

import re
from collections.abc import Iterable, Mapping

from sas.errors import SasError, format_truncated_list

NO_COLUMN = "none"  # the value of a `data.*_column` setting that disables detection
MAX_LISTED_COLUMN_COUNT = 30

# Names per role, in tiers of decreasing precedence. Case, spaces and punctuation are ignored.
COLUMN_NAMES = {
    "path": (
        "path",
        "filepath filepaths imagepath imgpath relativepath paths",
        "filename filenames file fname imagefile imagefilename imgfilename imagename imgname",
        "image images img",
        "imageid imgid",
    ),
    "label": (
        "label",
        "labels class category target y cls",
        "labelid classid categoryid classindex classidx",
        "labelname classname categoryname",
    ),
    "name": ("labelname classname categoryname", "species commonname breed"),
    "group": ("group",),
    "subject": ("subject", "subjectid patient patientid"),
    "caption": ("caption", "text"),
    # The columns of a class-name table.
    "id": ("id classid labelid categoryid", "label class index"),
    "class name": ("name classname labelname categoryname", "species commonname description"),
}

# Each role's configured column, or None to recognize it by name.
RequiredColumns = Mapping[str, str | None]


class MissingColumnError(SasError):
    """A table has no column for one of the `roles`."""

    def __init__(self, source: object, header: Iterable[str], roles: RequiredColumns) -> None:
        self.roles = roles
        expected_columns = " and no column ".join(f"'{column or role}'" for role, column in roles.items())
        columns = format_truncated_list([name for name in header if name], MAX_LISTED_COLUMN_COUNT) or "none"
        settings = " ".join(f"data.{role}_column=NAME" for role in roles if role in ("path", "label"))
        fix = f"Name them in a header line, or for DATA set {settings}." if settings else "Correct the name."
        super().__init__(f"{source} has no column {expected_columns}. Its columns are: {columns}. {fix}")


def normalize_column_name(name: str) -> str:
    """Return the key by which column names are compared. A nested field such as `json.label` matches `label`."""
    return re.sub(r"[\W_]", "", name.lower().removeprefix("json."))


def match_columns(header: Iterable[str], role: str, configured_column: str | None = None) -> list[str]:
    """Return the columns that have the configured name, or else those in the role's first matching tier."""
    header = list(header)
    if configured_column == NO_COLUMN:
        return []
    if configured_column and configured_column.lower() in header:
        return [configured_column.lower()]
    tiers = [normalize_column_name(configured_column)] if configured_column else COLUMN_NAMES[role]
    for tier in tiers:
        if columns := [name for name in header if normalize_column_name(name) in tier.split()]:
            return columns
    return []


def find_missing_roles(header: Iterable[str], required: RequiredColumns) -> RequiredColumns:
    """Return the entries of `required` that no column of `header` matches."""
    header = list(header)
    return {role: column for role, column in required.items() if not match_columns(header, role, column)}
