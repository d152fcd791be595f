"""AdamW over groups of parameters with their own learning rates."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn


class ParameterGroup(NamedTuple):
    """The parameters of some modules."""

    modules: Iterable[nn.Module]
    learning_rate: float  # at the schedule's peak
    weight_decay: float | None = None  # None takes the optimiser's


def adamw(groups: Iterable[ParameterGroup], weight_decay: float, *, fused: bool = True) -> torch.optim.AdamW:
    """A parameter belongs to the first group that names it, whose learning rate is also kept as `peak_lr`.

    Frozen parameters are skipped.
    """
    torch_groups: list[dict[str, Any]] = []
    taken: set[nn.Parameter] = set()
    for group in groups:
        parameters = nn.ModuleList(group.modules).parameters()
        fresh = [parameter for parameter in parameters if parameter.requires_grad and parameter not in taken]
        if fresh:
            decay = weight_decay if group.weight_decay is None else group.weight_decay
            torch_groups.append(
                {"params": fresh, "lr": group.learning_rate, "peak_lr": group.learning_rate, "weight_decay": decay}
            )
            taken.update(fresh)
    return torch.optim.AdamW(torch_groups, fused=fused)
