"""`run_audit`: load a source, audit it, and write the output directory."""

from collections.abc import Mapping
from pathlib import Path

from numpy.typing import ArrayLike

from sas.audit.archive import parse_arrays, read_archive
from sas.audit.config import AuditConfig
from sas.audit.inputs import AuditInputs
from sas.audit.mitigations.registry import get_mitigation
from sas.audit.recommendation import HEAD_FILE_NAME
from sas.audit.report import render_audit_report
from sas.audit.results import AuditResults
from sas.audit.runner import AuditRunner
from sas.errors import SasError
from sas.settings import merge_dicts, validate_settings
from sas.utils.files import is_run_directory, lock_directory, write_atomically, write_json

IMAGE_SETTINGS = ("backbone", "classifier", "attributes", "masks", "object_model", "data")


def run_audit(
    source: str | Path | Mapping[str, ArrayLike],
    out: str | Path,
    config: AuditConfig | None = None,
    **settings: object,
) -> AuditResults:
    """Audit a classifier as `sas audit` does, and write `audit.json`, `report.html` and `head.npz`.

    Args:
        source: A dataset, a finished run, an .npz file, or a mapping with the arrays of such a file.
        out: A new directory, or that of an earlier audit, which is replaced.
        config: The settings. Default: `AuditConfig()`.
        **settings: Overrides of `config`, such as `mitigations=["dfr"]` or `pixels={"classes": 0}`.

    Returns:
        The content of `audit.json`.

    Raises:
        SasError: If an input or a setting is invalid, or if `out` holds other outputs.
    """
    base_settings = config.model_dump(exclude_unset=True) if config else {}
    overrides = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
    config = validate_settings(AuditConfig, merge_dicts(base_settings, overrides), "the settings")
    for name in config.mitigations or []:
        get_mitigation(name)
    output_directory = Path(out)
    results_path = output_directory / "audit.json"
    report_path = output_directory / "report.html"
    head_path = output_directory / HEAD_FILE_NAME
    has_other_outputs = (report_path.exists() or head_path.exists()) and not results_path.exists()
    if output_directory.is_file() or has_other_outputs or is_run_directory(output_directory):
        raise SasError(f"{output_directory} holds something other than an audit. Give a new --out.")
    with lock_directory(output_directory):
        outputs = AuditRunner(load_audit_inputs(source, config), config).run()
        report = render_audit_report(outputs.results, outputs.failures)
        head_path.unlink(missing_ok=True)  # an earlier audit's head must never accompany these results
        write_json(results_path, outputs.results.to_json())
        write_atomically(report_path, report)
        if outputs.head_file:
            write_atomically(head_path, outputs.head_file)
    return outputs.results


def load_audit_inputs(source: str | Path | Mapping[str, ArrayLike], config: AuditConfig) -> AuditInputs:
    """Load `source` according to its type, and reject the settings that do not apply to that type."""
    if isinstance(source, Mapping) or Path(source).suffix.lower() in (".npz", ".npy"):
        _reject_settings(config, ("model", *IMAGE_SETTINGS), "embeddings, which come without images or a model")
        return parse_arrays(source, "the arrays") if isinstance(source, Mapping) else read_archive(Path(source))
    from sas.audit import image_inputs  # imports the model libraries

    if is_run_directory(Path(source)):
        _reject_settings(config, ("data",), "a run, which has its own")
        return image_inputs.load_run_inputs(Path(source), config)
    _reject_settings(config, ("model",), "a dataset, on which a plain head is audited")
    if config.classifier is not None and config.attributes is None:
        _reject_settings(config, ("backbone",), "a classifier without attributes=, since it only scores their cues")
    return image_inputs.load_dataset_inputs(Path(source), config)


def _reject_settings(config: AuditConfig, keys: tuple[str, ...], source_description: str) -> None:
    for key in keys:
        if key in config.model_fields_set:
            raise SasError(f"The setting '{key}' does not apply to {source_description}. Remove it.")
