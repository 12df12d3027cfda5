import pytest

from sas.data.attributes import Attribute, ClassAttributes
from sas.data.classes import build_label_space
from sas.errors import SasError
from sas.probing.attribute_file import dump_attributes, read_attributes

CLASSES = build_label_space([("007", "no"), ("1", "missile"), ("2", "missile"), ("3", "sea_lion")])


def read_attribute_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "attributes.yaml").write_text(text, encoding)
    return read_attributes(tmp_path / "attributes.yaml", CLASSES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_attribute_file_round_trips(tmp_path, encoding):
    attributes = {class_info.id: ClassAttributes(class_info.name) for class_info in CLASSES}
    special_attributes = (Attribute("null", 1e-4), Attribute("a: b #c", -1.0), Attribute("café", None))
    attributes["007"] = ClassAttributes("no", (Attribute("yes", 0.5),), spurious=special_attributes)
    assert read_attribute_text(tmp_path, dump_attributes(attributes), encoding) == attributes


@pytest.mark.parametrize(
    "text",
    [
        "classes:\n  3:\n    spurious: [rocks, wet sand]",
        "Sea Lion:\n  spurious:\n    - rocks\n    - wet_sand",
        "sea_lion:\n  spurious: rocks, wet sand",
        "3:\n  core:\n  spurious:\n    rocks:\n    wet sand:\n007:",
    ],
)
def test_read_attributes_accepts_alternative_syntax(tmp_path, text):
    attributes = read_attribute_text(tmp_path, text)
    assert attributes["3"].spurious_texts == ["rocks", "wet sand"]
    assert list(attributes) == ["007", "1", "2", "3"]


def test_read_attributes_normalizes_unicode(tmp_path):
    (tmp_path / "attributes.yaml").write_text("cafe\u0301: {name: cafe\u0301, spurious: [cre\u0300me]}", "utf-8")
    attributes = read_attributes(tmp_path / "attributes.yaml", build_label_space([("café", "café")]))
    assert attributes["café"].spurious_texts == ["crème"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("missile: {spurious: [sky]}", "use their ids: 1, 2"),
        ("sea lino: {spurious: [sky]}", "Did you mean 'sea lion'"),
        ("3: {spurios: [sky]}", "Did you mean 'classes.3.spurious'"),
        ("3: {name: walrus}", "calls it 'sea lion'"),
        ("3: {core: [sky], spurious: [sky]}", "'sky' twice"),
        ("3: {spurious: [sea lions]}", "spurious for itself"),
        ("3: {core: [a]}\n3: {core: [b]}", "line 2: '3' is given twice"),
        ("# nothing was saved", "is empty"),
        ("3:\n\tcore: [a]", "line 2"),
        ("3: {spurious: {sky: high}}", "valid number"),
    ],
)
def test_read_attributes_reports_invalid_input(tmp_path, text, message):
    with pytest.raises(SasError, match=message):
        read_attribute_text(tmp_path, text)
