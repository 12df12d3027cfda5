"""Resolve a model name or directory to a pinned revision, and wrap the libraries' loading calls."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_session, hf_hub_download

from sas.data.listing import list_files
from sas.errors import SasError, get_error_summary
from sas.utils.files import hash_file, hash_json
from sas.utils.progress import logger

OPEN_CLIP_PREFIX = "open_clip:"
HUB_TIMEOUT_SECONDS = 10.0
HUB_RECHECK_INTERVAL_SECONDS = 600
MAX_SOCKET_TIMEOUT_SECONDS = 2**31 // 1000 - 1  # poll(2) takes milliseconds as a C int
WEIGHT_FILE_SUFFIXES = frozenset({".bin", ".pt", ".pth", ".safetensors"})


@dataclass(frozen=True)
class ModelSource:
    """One version of a pretrained model."""

    location: str  # a hub repository or an absolute directory
    revision: str  # a hub commit, or a hash of the directory's files
    is_directory: bool
    marker_path: Path  # the local copy of the `marker` file of `resolve_model_source`

    @property
    def arguments(self) -> dict[str, str]:
        """The keyword arguments that make `from_pretrained` load this version."""
        return {} if self.is_directory else {"revision": self.revision}

    @property
    def pinned_name(self) -> str:
        return self.location if self.is_directory else f"{self.location}@{self.revision}"


def resolve_model_source(name: str, key: str, marker: str = "config.json") -> ModelSource:
    """Resolve a model name without loading its weights.

    Args:
        name: A directory, a hub name or `NAME@REVISION`.
        key: The configuration key that holds `name`, for error messages.
        marker: A file that every model of the expected library has.
    """
    directory = Path(name).expanduser()
    if directory.is_dir():
        if not (directory / marker).is_file():
            raise SasError(f"The directory {name} has no {marker}. Set {key}= to a directory from save_pretrained.")
        file_hashes = {path.relative_to(directory).as_posix(): hash_file(path) for path in list_files(directory)}
        return ModelSource(
            str(directory.resolve()), hash_json(file_hashes), is_directory=True, marker_path=directory / marker
        )
    repository, _, revision = name.partition("@")
    with _convert_errors(name, key), use_cache_if_hub_is_unresponsive(name):
        if directory.is_absolute() or name.startswith("."):
            raise FileNotFoundError("there is no such directory")
        marker_path = Path(hf_hub_download(repository, marker, revision=revision or None))
    return ModelSource(repository, marker_path.parent.name, is_directory=False, marker_path=marker_path)


@contextmanager
def wrap_loading_errors(name: str, key: str) -> Iterator[None]:
    """Load the model `name`, which the setting `key` holds, with failures as `SasError` and without loading bars.

    Download progress and other warnings still appear. The libraries' settings are restored on exit.
    """
    from transformers.utils.logging import set_tqdm_hook

    with ExitStack() as stack, _convert_errors(name, key), use_cache_if_hub_is_unresponsive(name):
        stack.callback(set_tqdm_hook, set_tqdm_hook(_build_disabled_progress_bar))
        config_logger = logging.getLogger("transformers.configuration_utils")
        config_logger.addFilter(_is_relevant_record)
        stack.callback(config_logger.removeFilter, _is_relevant_record)
        diffusers_logging = sys.modules.get("diffusers.utils.logging")
        if diffusers_logging and diffusers_logging.is_progress_bar_enabled():
            diffusers_logging.disable_progress_bar()
            stack.callback(diffusers_logging.enable_progress_bar)
        yield


@contextmanager
def use_cache_if_hub_is_unresponsive(name: str) -> Iterator[None]:
    """Enable the hub client's offline mode if the weights of the hub model `name` are cached and the hub is down.

    The libraries send several requests per load, some without a timeout, even for a fully cached revision.
    """
    # A larger HF_HUB_ETAG_TIMEOUT makes the hub client raise OverflowError whenever it opens a connection.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_SOCKET_TIMEOUT_SECONDS)
    was_offline = constants.HF_HUB_OFFLINE
    if not was_offline and _has_cached_weights(name.partition("@")[0]):
        interval_index = int(time.monotonic() // HUB_RECHECK_INTERVAL_SECONDS)
        constants.HF_HUB_OFFLINE = not _is_hub_responsive(constants.ENDPOINT, interval_index)
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def _has_cached_weights(repository: str) -> bool:
    snapshot_directory = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    return any(path.suffix in WEIGHT_FILE_SUFFIXES for path in snapshot_directory.rglob("*"))


@lru_cache(maxsize=1)
def _is_hub_responsive(endpoint: str, interval_index: int) -> bool:
    """Return whether `endpoint` sends any response in time. A new `interval_index` expires the memoized result."""
    try:
        get_session().head(endpoint, timeout=HUB_TIMEOUT_SECONDS, follow_redirects=False)
    except Exception as error:  # the types belong to the hub client's HTTP library
        logger.warning(f"{endpoint} does not respond ({get_error_summary(error)}). Cached models are used.")
        return False
    return True


def _build_disabled_progress_bar(factory: Callable[..., Any], arguments: tuple, options: dict[str, Any]) -> Any:
    return factory(*arguments, **options | {"disable": True})


def _is_relevant_record(record: logging.LogRecord) -> bool:
    """Reject the warning about unused special token ids, which the published SigLIP and SmolVLM configs trigger."""
    return "_token_id must be `None` or an integer within the vocabulary" not in record.getMessage()


@contextmanager
def _convert_errors(name: str, key: str) -> Iterator[None]:
    """Convert the many exception types of a missing, private, corrupt or unreachable model to `SasError`."""
    try:
        yield
    except SasError:
        raise
    except Exception as error:
        raise SasError(
            f"Cannot load the model '{name}' ({get_error_summary(error)}). "
            f"Check the name and your connection, or set {key}= to a directory that holds the model."
        ) from error
