"""Tensors on disk: safetensors, with a JSON note and a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from harness.store.files import DamagedError, write_atomically
from harness.store.record import seal, unseal

Tensors = dict[str, torch.Tensor]


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], note: dict[str, Any] | None = None) -> None:
    plain = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for name, tensor in tensors.items()
    }
    write_atomically(path, save(plain, {"harness": seal({"note": note or {}, "tensors": checksum_of(plain)})}))


def read_tensors(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and their note. A missing file counts as a damaged one."""
    try:
        with safe_open(path, framework="pt") as file:
            header = unseal((file.metadata() or {})["harness"])
            # Cloned, so that nothing keeps the file mapped once it is replaced or deleted.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError as error:
        raise DamagedError(path, "it is missing") from error
    except (SafetensorError, ValueError, KeyError) as error:
        raise DamagedError(path, error) from error
    if header["tensors"] != checksum_of(tensors):
        raise DamagedError(path, "its checksum does not match")
    return tensors, header["note"]


def checksum_of(tensors: Mapping[str, torch.Tensor]) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = crc32(json.dumps([name, tensor.shape]).encode(), checksum)
        if tensor.numel():
            checksum = crc32(_flat(tensor).view(torch.uint8).numpy().data, checksum)
    return checksum


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.cpu().reshape(-1)
    return flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)


def prefixed(prefix: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, torch.Tensor]) -> Tensors:
    """The inverse of `prefixed`."""
    return {
        name.removeprefix(f"{prefix}/"): tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}/")
    }
