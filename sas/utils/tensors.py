"""Non-blocking device copies, and safetensors files with JSON metadata."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from sas.utils.files import write_atomically

TensorGroups = dict[str, dict[str, Tensor]]


def to_device(values: object, device: torch.device) -> Tensor:
    """Convert `values` to a tensor on `device`. A CUDA copy uses pinned memory, so that it does not block the host."""
    if torch.compiler.is_compiling():  # the values become a constant of the graph
        return torch.as_tensor(values, device=device)
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def write_tensors(path: Path, groups: Mapping[str, Mapping[str, Tensor]], metadata: object) -> None:
    """Write a safetensors file atomically, with a checksum.

    Args:
        path: The file to write.
        groups: The tensors, by group and name. They are stored under the keys `group/name`.
        metadata: A JSON-serializable value for the file's header.
    """
    tensors = {
        f"{group}/{name}": tensor.detach().cpu().contiguous().clone()
        for group, group_tensors in groups.items()
        for name, tensor in group_tensors.items()
    }
    metadata_text = json.dumps(metadata)
    write_atomically(path, save(tensors, {"sas": metadata_text, "checksum": _compute_checksum(tensors, metadata_text)}))


def read_tensors(path: Path) -> tuple[TensorGroups, dict] | None:
    """Return the tensor groups and the metadata, or None if the file is absent or fails its checksum."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dictionary)
            header = file.metadata() or {}
        metadata = json.loads(header["sas"])
    except FileNotFoundError, SafetensorError, KeyError, ValueError:
        return None
    # Files of the first release have no checksum.
    if "checksum" in header and header["checksum"] != _compute_checksum(tensors, header["sas"]):
        return None
    groups: TensorGroups = {}
    for key, tensor in tensors.items():
        group, _, name = key.partition("/")
        groups.setdefault(group, {})[name] = tensor
    return groups, metadata


def _compute_checksum(tensors: Mapping[str, Tensor], metadata_text: str) -> str:
    checksum = hashlib.sha256(metadata_text.encode())
    for key, tensor in sorted(tensors.items()):
        checksum.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        checksum.update(tensor.flatten().view(torch.uint8).numpy().data)
    return checksum.hexdigest()
