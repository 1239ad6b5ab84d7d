"""Several processes that train one stage. With a single process, all of this does nothing."""

from typing import Any, TypeVar

import torch
from torch import distributed, nn

T = TypeVar("T")


def rank_count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def own_rank() -> int:
    return distributed.get_rank() if rank_count() > 1 else 0


def from_first_rank(value: T) -> T:
    box = [value]
    if rank_count() > 1:
        distributed.broadcast_object_list(box)
    return box[0]


def from_all_ranks(value: T) -> list[T]:
    box: list[Any] = [value] * rank_count()
    if rank_count() > 1:
        distributed.all_gather_object(box, value)
    return box


def sum_over_ranks(tensor: torch.Tensor) -> torch.Tensor:
    if rank_count() > 1:
        distributed.all_reduce(tensor)
    return tensor


def data_parallel(module: nn.Module, device: torch.device) -> nn.Module:
    if rank_count() == 1:
        return module
    if device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(module)
    return nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)


def share_buffers(module: nn.Module) -> None:
    """On CPUs each rank has its own BatchNorm statistics; the first rank's are the ones stored."""
    if rank_count() > 1:
        for buffer in module.buffers():
            distributed.broadcast(buffer, src=0)
