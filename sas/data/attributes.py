"""The core, non-core and spurious attributes that probing assigns to each class."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Attribute:
    """An attribute phrase and its concept bottleneck weight, which is None if the user supplied none."""

    text: str
    weight: float | None = None


@dataclass(frozen=True)
class ClassAttributes:
    """The attributes of one class, in three disjoint groups.

    Attributes:
        name: The class name.
        core: Attributes that belong to the object itself.
        non_core: Other attributes, on which the concept bottleneck does not rely.
        spurious: Other attributes, on which the concept bottleneck relies.
    """

    name: str
    core: tuple[Attribute, ...] = ()
    non_core: tuple[Attribute, ...] = ()
    spurious: tuple[Attribute, ...] = ()

    @property
    def all_attributes(self) -> tuple[Attribute, ...]:
        return self.core + self.non_core + self.spurious

    @property
    def spurious_texts(self) -> list[str]:
        return [attribute.text for attribute in self.spurious]

    @property
    def scr(self) -> float:
        """The spurious correlation ratio: the spurious attributes' fraction of the positive weight, in [0, 1].

        A negative weight is evidence against the class, so it counts as zero in both numerator and denominator.
        """
        total_weight = _sum_positive_weights(self.all_attributes)
        return _sum_positive_weights(self.spurious) / total_weight if total_weight else 0.0


Attributes = dict[str, ClassAttributes]  # keyed by class id, in label order


def _sum_positive_weights(attributes: tuple[Attribute, ...]) -> float:
    return sum(max(attribute.weight or 0.0, 0.0) for attribute in attributes)
