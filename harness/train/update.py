"""One update of the weights. Nothing here waits for the device."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.spec.schedule import Schedule
from harness.store.tensors import Tensors
from harness.train.batches import Batch
from harness.train.network import Network
from harness.train.ranks import data_parallel, rank_count, sum_over_ranks

Loss = Callable[[Batch], Tensor | Mapping[str, Tensor]]
"""A batch's loss; or its terms by name, which are added up and logged one by one."""
Hook = Callable[[], object]

MOMENTUM = 0.9


class _Objective(nn.Module):
    """The loss as a module, which is what DistributedDataParallel wraps."""

    def __init__(self, trained: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.trained, self.loss = trained, loss

    def forward(self, batch: Callable[[], Batch]) -> Mapping[str, Tensor]:
        terms = self.loss(batch())
        return {"loss": terms} if isinstance(terms, Tensor) else terms


class Update:
    def __init__(
        self,
        trained: nn.Module,
        loss: Loss,
        schedule: Schedule,
        device: torch.device,
        before: Hook | None,
        after: Hook | None,
    ) -> None:
        self._objective = data_parallel(_Objective(trained, loss), device)
        self._before, self._after = before, after
        self._parameters = [parameter for parameter in trained.parameters() if parameter.requires_grad]
        # A tensor, so that a recorded CUDA graph follows the schedule.
        self._rate = torch.tensor(schedule.lr, device=device)
        self._optimizer = _optimizer(self._parameters, schedule, self._rate)
        self._scaler = torch.GradScaler(device.type, enabled=Network.precision == torch.float16)
        self._names: list[str] = []
        self._sums: Tensor | None = None

    def __call__(self, batch: Batch) -> None:
        self._optimizer.zero_grad()
        # Passed as a function, because DistributedDataParallel would rebuild the dataclass.
        terms = self._objective(lambda: batch)
        values = torch.stack(list(terms.values()))
        if batch.share != 1:
            values = values * batch.share
        self._scaler.scale(values.sum()).backward()
        with torch.no_grad():
            if self._before:
                self._scaler.unscale_(self._optimizer)
                self._before()
            self._scaler.step(self._optimizer)
            self._scaler.update()
            if self._after:
                self._after()
            if self._sums is None:
                self._names, self._sums = list(terms), torch.zeros_like(values)
            self._sums += values

    def set_rate(self, rate: float) -> None:
        self._rate.fill_(rate)

    def mean_losses(self, updates: int) -> dict[str, float]:
        """Each term's mean since the last call."""
        assert self._sums is not None
        means = (sum_over_ranks(self._sums) / (updates * rank_count())).tolist()
        self._sums.zero_()
        return dict(zip(self._names, means, strict=True))

    def finish(self) -> None:
        self._optimizer.zero_grad()

    def state(self) -> tuple[Tensors, dict[str, Any]]:
        state = self._optimizer.state_dict()["state"]
        tensors = {f"{index}/{name}": value for index, entry in state.items() for name, value in entry.items()}
        return tensors, self._scaler.state_dict()

    def load_state(self, tensors: Tensors, scaler: dict[str, Any]) -> None:
        for key, value in tensors.items():
            index, name = key.split("/")
            parameter = self._parameters[int(index)]
            # Fused optimisers need their state laid out in memory as the parameter is.
            like = torch.empty_like(parameter) if value.shape == parameter.shape else value.to(parameter.device)
            self._optimizer.state[parameter][name] = like.copy_(value)
        if scaler:
            self._scaler.load_state_dict(scaler)


def _optimizer(parameters: list[nn.Parameter], schedule: Schedule, rate: Tensor) -> torch.optim.Optimizer:
    if schedule.optimizer != "sgd":
        # A replayed update is rehearsed eagerly first, which torch takes for a mistake.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        adam = torch.optim.AdamW if schedule.optimizer == "adamw" else torch.optim.Adam
        return adam(parameters, rate, weight_decay=schedule.weight_decay, fused=True, capturable=rate.is_cuda)
    sgd = torch.optim.SGD(parameters, rate, MOMENTUM, weight_decay=schedule.weight_decay, fused=True)
    for parameter in parameters:
        # Zero momentum gives the usual first update, and stays defined when float16's loss scaling skips that one.
        sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd
