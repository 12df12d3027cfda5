"""The files of a run directory, and their protection against being overwritten."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sas.config import DataConfig, RunConfig
from sas.data.dataset import SampleRecords
from sas.errors import SasError, format_truncated_list
from sas.methods.building import fill_default_options
from sas.mllm.revision import RESCORED_SUFFIX
from sas.runs.pseudo_images import PseudoImageDirectory
from sas.runs.results import RunResults
from sas.settings import dump_yaml, flatten_dict, read_yaml, validate_settings
from sas.utils.files import (
    FORMAT_VERSION,
    RUN_INPUTS_FILE_NAME,
    hash_json,
    is_nonempty_path,
    read_versioned_json,
    write_atomically,
    write_json,
)
from sas.utils.tensors import read_tensors

MAX_LISTED_DIFFERENCE_COUNT = 12
# A run without `data` settings was written when a directory's first level was always its classes.
FORMAT1_DATA_SETTINGS = {"layout": "classes"}


def get_recorded_data_config(config: RunConfig) -> DataConfig:
    """Return the settings with which the dataset of a stored result was read."""
    return config.data if "data" in config.model_fields_set else DataConfig.model_validate(FORMAT1_DATA_SETTINGS)


class RunDirectory:
    """The output directory of one run. Constructing it reads and writes nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.inputs_path = path / RUN_INPUTS_FILE_NAME  # written first: it marks the directory as a run's
        self.config_path = path / "config.yaml"
        self.attributes_path = path / "attributes.yaml"
        self.pseudo_images = PseudoImageDirectory(path / "pseudo")
        self.model_path = path / "model.safetensors"
        self.classifiers_path = path / ".classifier"  # hidden, because it is written before inputs.json
        self.report_path = path / "report.html"
        self.results_path = path / "results.json"  # written last: it marks the run as finished
        self.archive_path = path / "previous"  # the last finished result, while a newer model has none yet

    def check_matches_inputs(self, config: RunConfig, samples: dict[str, SampleRecords]) -> None:
        """Raise unless the directory is empty, or holds a run with this `config` and these `samples`."""
        inputs = self._read_inputs()
        if not inputs:
            if is_nonempty_path(self.path):
                raise SasError(f"{self.path} is not empty, and is not a run directory. Give a new --out.")
            return
        recorded_config = validate_settings(RunConfig, inputs["config"], str(self.inputs_path))
        if recorded_config.method == config.method:
            recorded_config = fill_default_options(recorded_config)
        recorded_values = flatten_dict(recorded_config.dump_result_affecting_fields())
        requested_values = flatten_dict(fill_default_options(config).dump_result_affecting_fields())
        differences = [
            f"  {key}: {recorded_values.get(key)} -> {requested_values.get(key)}"
            for key in recorded_values | requested_values
            if recorded_values.get(key) != requested_values.get(key)
        ]
        if differences:
            lines = format_truncated_list(differences, MAX_LISTED_DIFFERENCE_COUNT, "\n")
            raise SasError(
                f"{self.path} holds a run with other settings:\n{lines}\n"
                "Give a new --out. It reuses the cache, so only what changed is computed."
            )
        if inputs["samples"] != samples:
            raise SasError(f"The images or labels have changed since the run in {self.path} began. Give a new --out.")

    def read_stored_config(self) -> tuple[Path, dict[str, Any]]:
        """Return the run's dataset path and its settings."""
        inputs = self._read_inputs()
        if not inputs:
            raise SasError(f"{self.path} is not a run directory. Give the --out of an earlier run.")
        values = read_yaml(self.config_path) if self.config_path.is_file() else inputs["config"]
        return Path(inputs["data"]), {"data": inputs["config"].get("data", FORMAT1_DATA_SETTINGS)} | values

    def write_inputs(self, config: RunConfig, data_path: Path, samples: dict[str, SampleRecords]) -> None:
        """Write inputs.json, and config.yaml unless it exists."""
        values = config.model_dump(mode="json")
        self._update_inputs(format=FORMAT_VERSION, data=str(data_path.resolve()), config=values, samples=samples)
        if not self.config_path.exists():
            write_atomically(self.config_path, dump_yaml(values))

    def find_saved_classifier(self, recorded_name: str) -> Path | None:
        """Return this directory's snapshot of an `nn.Module` classifier, also if the run directory has moved."""
        path = self.classifiers_path / Path(recorded_name).name
        return path if path.is_dir() else None

    def has_edited_attributes(self) -> bool:
        """Return whether attributes.yaml exists and differs from what sas wrote."""
        return self.attributes_path.is_file() and not self.has_written_attributes(self.attributes_path.read_bytes())

    def has_written_attributes(self, content: bytes) -> bool:
        """Return whether `content` is what sas last wrote to attributes.yaml."""
        return hash_json(content.hex()) in self._read_inputs().get("attributes_written", [])

    def matches_probe_dependencies(self, dependencies: Mapping[str, str]) -> bool:
        """Return whether none of `dependencies` differs from those recorded when attributes.yaml was generated."""
        recorded = self._read_inputs().get("probe_dependencies", {})
        # The first release recorded none. Its attributes are reused, unless its scores for the MLLM were wrong.
        return all(
            recorded.get(key, value.removesuffix(RESCORED_SUFFIX)) == value for key, value in dependencies.items()
        )

    def write_attributes(self, content: bytes, dependencies: Mapping[str, str]) -> None:
        """Write attributes.yaml. Its hash is recorded first, so that an interrupted write never looks like an edit."""
        content_hash = hash_json(content.hex())
        self._update_inputs(attributes_written=[*self._read_inputs().get("attributes_written", []), content_hash])
        write_atomically(self.attributes_path, content)
        probe_dependencies = {**self._read_inputs().get("probe_dependencies", {}), **dependencies}
        self._update_inputs(attributes_written=[content_hash], probe_dependencies=probe_dependencies)

    def read_results(self) -> RunResults | None:
        """Return the content of results.json, or None if the run has not finished."""
        content = read_versioned_json(self.results_path)
        return None if content is None else validate_settings(RunResults, content, str(self.results_path))

    def has_intact_outputs(self, fingerprint: str) -> bool:
        """Return whether the report, the model and the pseudo images of the run with `fingerprint` are intact."""
        if not self.report_path.is_file() or read_tensors(self.model_path) is None:
            return False
        return self.pseudo_images.is_complete(fingerprint)

    def archive_results(self, fingerprint: str) -> None:
        """Move a finished result with another `fingerprint` to `previous/`, before its model is overwritten."""
        results = self.read_results()
        if results and results.fingerprint != fingerprint:
            self.archive_path.mkdir(exist_ok=True)
            for path in filter(Path.exists, (self.results_path, self.report_path, self.model_path)):
                path.replace(self.archive_path / path.name)

    def write_results(self, results: RunResults, report_html: str) -> None:
        """Finish the run, and delete the archived result that it supersedes."""
        write_atomically(self.report_path, report_html)
        write_json(self.results_path, results.to_json())
        for path in (self.results_path, self.report_path, self.model_path):
            (self.archive_path / path.name).unlink(missing_ok=True)
        with suppress(OSError):  # it is absent, or holds a user's files
            self.archive_path.rmdir()

    def _read_inputs(self) -> dict[str, Any]:
        return read_versioned_json(self.inputs_path) or {}

    def _update_inputs(self, **values: object) -> None:
        write_json(self.inputs_path, self._read_inputs() | values)
