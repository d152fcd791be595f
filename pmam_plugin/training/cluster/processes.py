"""The processes that share a run: one, or one for each device on each node."""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from lightning.pytorch.loggers import Logger
from torch import Tensor

from pmam_plugin.config.runtime import RuntimeSettings
from pmam_plugin.errors import InputError, PmamError
from pmam_plugin.hardware import choose_device, choose_precision, inference_batch
from pmam_plugin.kernels.switch import speedups
from pmam_plugin.terminal import progress
from pmam_plugin.training.cluster.slurm import requeueing, slurm_environment
from pmam_plugin.training.cluster.watchdog import ending_together

Item = TypeVar("Item")
PATIENCE = timedelta(hours=6)  # the others wait while the main process converts audio or fits prototypes


class Cluster:
    """With several devices, creating it starts the other processes, which run the same program.

    Args:
        settings: The devices, the precision and the speed-ups.
        logger: One of Lightning's loggers, which gets the figures of every phase under that phase's name.
    """

    def __init__(self, settings: RuntimeSettings, logger: Logger | None = None) -> None:
        available = torch.cuda.device_count()
        gpus = min(available, 1) if settings.gpus is None else settings.gpus
        if gpus > available:
            raise InputError(f"{gpus} GPUs were asked for, but this machine has {available}. For the CPU, ask for 0.")
        if gpus:
            choose_device("cuda")  # which explains a GPU that is visible but cannot be used
        self.settings = settings
        self.logger = logger
        self.hardware: dict[str, Any] = {
            "accelerator": "cuda" if gpus else "cpu",
            "devices": gpus or settings.cpu_processes,
            "num_nodes": settings.nodes,
        }
        self.world: int = self.hardware["devices"] * settings.nodes
        self.rank = 0
        self.device = torch.device(self.hardware["accelerator"])
        plugins = self.plugins()  # with one process too, as it checks what SLURM has started
        if self.world > 1:
            self.fabric = Fabric(**self.hardware, strategy=DDPStrategy(timeout=PATIENCE), plugins=plugins)
            self.fabric.launch()
            self.rank = self.fabric.global_rank
            self.device = self.fabric.device
            if not self.is_main:
                logging.getLogger("pmam_plugin").setLevel(logging.ERROR)
        self.precision = choose_precision(settings.precision, self.device)
        self.workers = (4 if gpus else 0) if settings.workers is None else settings.workers
        self.inference_batch = settings.inference_batch or inference_batch(self.device)

    def plugins(self) -> list[Any]:
        """What Lightning needs in order to find the processes."""
        environment = slurm_environment(self.hardware["devices"], self.settings.nodes)
        return [environment] if environment else []

    @contextmanager
    def working(self) -> Iterator[Self]:
        """Inside, the speed-ups are as the settings say, a SLURM job can be requeued, and one failure ends all."""
        with ExitStack() as stack:
            stack.enter_context(speedups(self.settings.speedups))
            stack.enter_context(requeueing(self.is_main))
            if self.world > 1:
                stack.enter_context(ending_together(self.rank, f"pmam-failure-{self.on_main(uuid.uuid4)}"))
            yield self
            self.wait_for_all()

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes the results."""
        return self.rank == 0

    def share_of(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's items. Together the shares hold each item once, with no padding."""
        return items[self.rank :: self.world]

    def gather(self, item: Item) -> list[Item]:
        """Every process's `item`, by rank."""
        if self.world == 1:
            return [item]
        items: list[Any] = [None] * self.world
        torch.distributed.all_gather_object(items, item)
        return items

    def wait_for_all(self) -> None:
        """Return once every process has come this far."""
        self.gather(None)

    def in_order(self, own: Sequence[Item]) -> list[Item]:
        """Results for every process's `share_of` some items, in the order of those items."""
        shares = self.gather(own)
        return [shares[at % self.world][at // self.world] for at in range(sum(map(len, shares)))]

    def add_up(self, tensor: Tensor) -> Tensor:
        """The sum of every process's `tensor`."""
        return torch.stack(self.gather(tensor.cpu())).sum(0).to(tensor.device)

    def on_main(self, work: Callable[[], Item]) -> Item:
        """Run on the main process alone. Every process gets the result, or the error."""
        if self.world == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except PmamError as error:
                outcome = [error]
        torch.distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], PmamError):
            raise outcome[0]
        return outcome[0]

    def progress(self, items: Iterable[Item] | None, label: str, **options: Any) -> Any:
        """A progress bar, which only the main process shows."""
        return progress(items, label, shown=self.is_main, position=0, mininterval=1, **options)
