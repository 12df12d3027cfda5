"""Find the spurious attributes that a vision-language classifier relies on, and shield it from them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sas.api import SavedRun as SavedRun
    from sas.api import load_run as load_run
    from sas.api import load_splits as load_splits
    from sas.api import run as run
    from sas.audit.api import run_audit as run_audit
    from sas.audit.config import AuditConfig as AuditConfig
    from sas.audit.mitigations.estimator import MitigatedClassifier as MitigatedClassifier
    from sas.audit.results import AuditResults as AuditResults
    from sas.audit.ssa import SSAConfig as SSAConfig
    from sas.audit.ssa import SSADetector as SSADetector
    from sas.backbones.adapting import AdaptedTowers as AdaptedTowers
    from sas.backbones.backbone import Backbone as Backbone
    from sas.backbones.edits import Edit as Edit
    from sas.backbones.loading import load_backbone as load_backbone
    from sas.errors import SasError as SasError
    from sas.methods.method import Method as Method
    from sas.methods.method import Scores as Scores
    from sas.runs.export import export_model as export_model
    from sas.runs.loading import load_model as load_model
    from sas.runs.loading import load_shield as load_shield
    from sas.runs.saved_model import SavedModel as SavedModel
    from sas.settings import Settings as Settings
    from sas.shielding.local_loss import local_contrastive_loss as local_contrastive_loss
    from sas.shielding.refit import Refit as Refit
    from sas.shielding.shield import Shield as Shield

# Each module is imported on first access, so that the command line starts without torch.
_MODULE_BY_EXPORT = {
    "AdaptedTowers": "sas.backbones.adapting",
    "AuditConfig": "sas.audit.config",
    "AuditResults": "sas.audit.results",
    "Backbone": "sas.backbones.backbone",
    "Edit": "sas.backbones.edits",
    "Method": "sas.methods.method",
    "MitigatedClassifier": "sas.audit.mitigations.estimator",
    "Refit": "sas.shielding.refit",
    "SSAConfig": "sas.audit.ssa",
    "SSADetector": "sas.audit.ssa",
    "SasError": "sas.errors",
    "SavedModel": "sas.runs.saved_model",
    "SavedRun": "sas.api",
    "Scores": "sas.methods.method",
    "Settings": "sas.settings",
    "Shield": "sas.shielding.shield",
    "export_model": "sas.runs.export",
    "load_backbone": "sas.backbones.loading",
    "load_model": "sas.runs.loading",
    "load_run": "sas.api",
    "load_shield": "sas.runs.loading",
    "load_splits": "sas.api",
    "local_contrastive_loss": "sas.shielding.local_loss",
    "run": "sas.api",
    "run_audit": "sas.audit.api",
}

if not TYPE_CHECKING:  # a type checker must reject unknown names
    __all__ = list(_MODULE_BY_EXPORT)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_EXPORT:
            raise AttributeError(f"module 'sas' has no attribute '{name}'")
        return getattr(import_module(_MODULE_BY_EXPORT[name]), name)
