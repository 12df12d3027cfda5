"""The detector registry."""

from collections.abc import Callable
from dataclasses import dataclass

from sas.audit.detectors.base import DetectorContext, DetectorResult
from sas.audit.detectors.frequency import detect_frequency_shortcut
from sas.audit.detectors.invariance import detect_environment_dependence
from sas.audit.detectors.permutation import detect_important_directions
from sas.audit.detectors.region_masks import detect_region_shortcut
from sas.audit.detectors.spray import detect_border_saliency
from sas.audit.detectors.training_dynamics import detect_early_clusters, detect_high_loss_samples


@dataclass(frozen=True)
class Detector:
    title: str
    detect: Callable[[DetectorContext], DetectorResult]


DETECTORS = {
    "gce_probe": Detector("GCE probe", detect_high_loss_samples),
    "early_clustering": Detector("Early clustering", detect_early_clusters),
    "permutation_importance": Detector("Permutation importance, of the plain head", detect_important_directions),
    "invariance_test": Detector("Invariance test", detect_environment_dependence),
    "region_masks": Detector("Region masks", detect_region_shortcut),
    "frequency_removal": Detector("Frequency removal", detect_frequency_shortcut),
    "spray": Detector("SpRAy", detect_border_saliency),
}
