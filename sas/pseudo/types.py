"""The types of pseudo images and the interface of their sources."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from sas.data.dataset import Sample
from sas.data.images import View


@dataclass(frozen=True)
class PseudoImage:
    """An image of a spurious attribute.

    Attributes:
        view: The image.
        origin: Its provenance, as written to `pseudo/index.json`.
        shot: The shot whose background it is, or None for a retrieved or generated image.
    """

    view: View
    origin: dict[str, object] = field(compare=False)
    shot: Sample | None = None


PseudoImages = dict[str, list[PseudoImage]]  # by attribute; classes with the same attribute share its images


@dataclass(frozen=True)
class Swap:
    """A composite, `view`, of the foreground of `shot` and a background that is associated with another class."""

    view: View
    shot: Sample
    background: PseudoImage


@dataclass(frozen=True)
class PseudoCategories:
    """The output of the pseudo stage.

    Attributes:
        images: The filtered images of each attribute.
        attributes_by_label: The attributes that have images, by label.
        reasons: Why a class with spurious attributes has no images, by label.
        swaps: The background swaps that the refit is fitted on.
    """

    images: PseudoImages
    attributes_by_label: dict[int, list[str]]
    reasons: dict[int, str]
    swaps: Sequence[Swap] = ()

    @property
    def backgrounds(self) -> list[PseudoImage]:
        """The distinct pseudo images of the shielded classes."""
        attributes = (
            attribute for class_attributes in self.attributes_by_label.values() for attribute in class_attributes
        )
        return list(dict.fromkeys(image for attribute in attributes for image in self.images[attribute]))

    @property
    def views(self) -> dict[str, list[View]]:
        """The views of the images, by attribute."""
        return {attribute: [image.view for image in images] for attribute, images in self.images.items()}


class PseudoImageSource(Protocol):
    def collect_candidates(self, attributes: Sequence[str]) -> Mapping[str, Sequence[PseudoImage]]:
        """Return unfiltered candidate images, by attribute."""
