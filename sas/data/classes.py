"""Classes, their prompts, and label spaces."""

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

DEFAULT_TEMPLATE = "a photo of a {}."
ATTRIBUTE_TEMPLATE = "a photo of {}."


@dataclass(frozen=True)
class ClassInfo:
    """A real class, or a pseudo category that represents one spurious attribute.

    Attributes:
        id: The unique key. Names can repeat: ImageNet has two classes named "missile".
        name: The text that replaces `{}` in `template`.
        template: The prompt template.
        attributes: Attribute phrases, for the methods that use them.
        trained_index: The index among the classes that the method was trained on, or None for an unseen class.
    """

    id: str
    name: str
    template: str = DEFAULT_TEMPLATE
    attributes: tuple[str, ...] = ()
    trained_index: int | None = None

    @property
    def prompt(self) -> str:
        return self.template.replace("{}", self.name)


@dataclass(frozen=True)
class LabelSpace:
    """A sequence of classes, indexed by label. `source_domain` is False for the classes of a transfer target."""

    categories: tuple[ClassInfo, ...]
    source_domain: bool = True

    def __len__(self) -> int:
        return len(self.categories)

    def __iter__(self) -> Iterator[ClassInfo]:
        return iter(self.categories)

    def __getitem__(self, label: int) -> ClassInfo:
        return self.categories[label]

    @property
    def names(self) -> list[str]:
        return [class_info.name for class_info in self]

    @property
    def prompts(self) -> list[str]:
        return [class_info.prompt for class_info in self]


def normalize_class_name(name: str) -> str:
    """Apply Unicode NFC, and replace underscores, which SigLIP's tokenizer deletes, with single spaces."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split())


def build_label_space(ids_and_names: Iterable[tuple[str, str]], template: str = DEFAULT_TEMPLATE) -> LabelSpace:
    """Build a label space in which every class is a trained class."""
    return LabelSpace(
        tuple(
            ClassInfo(class_id, normalize_class_name(name), template, trained_index=index)
            for index, (class_id, name) in enumerate(ids_and_names)
        )
    )


def build_pseudo_category(attribute: str) -> ClassInfo:
    """Build the pseudo category of a spurious attribute."""
    return ClassInfo(f"pseudo:{attribute}", attribute, ATTRIBUTE_TEMPLATE)
