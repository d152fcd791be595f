"""The processes that share a run: one, or one for each device on each node."""

import logging
import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.utilities import suggested_max_num_workers
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn

from pmam_plugin.config.runtime import RuntimeSettings
from pmam_plugin.errors import InputError, PmamError
from pmam_plugin.hardware import choose_device, choose_precision, explaining_memory, inference_batch, why_no_gpu
from pmam_plugin.kernels.switch import Speedup, describe_device, speedups
from pmam_plugin.terminal import progress
from pmam_plugin.training.cluster.slurm import requeueing, slurm_environment
from pmam_plugin.training.cluster.watchdog import ending_together

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Module = TypeVar("Module", bound=nn.Module)
PATIENCE = timedelta(hours=6)  # the others wait while the main process converts audio or fits prototypes
# Twelve make mixtures as fast as an H100 takes them. Outside Linux, each imports torch again in every epoch.
MOST_WORKERS = 12 if sys.platform == "linux" else 4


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
            message = f"{gpus} GPUs were asked for, but torch finds {available}. For the CPU, ask for 0. {why_no_gpu()}"
            raise InputError(message.rstrip())
        self.settings = settings
        self.logger = logger
        self.hardware: dict[str, Any] = {
            "accelerator": "cuda" if gpus else "cpu",
            "devices": gpus or settings.cpu_processes,
            "num_nodes": settings.nodes,
        }
        self.world: int = self.hardware["devices"] * settings.nodes
        self.rank = 0
        device = torch.device("cuda:0" if gpus else "cpu")
        plugins = self.plugins()  # with one process too, as it checks what SLURM has started
        if self.world > 1:
            self.fabric = Fabric(**self.hardware, strategy=DDPStrategy(timeout=PATIENCE), plugins=plugins)
            self.fabric.launch()
            self.rank = self.fabric.global_rank
            device = self.fabric.device
            if not self.is_main:
                logging.getLogger("pmam_plugin").setLevel(logging.ERROR)
        self.device = choose_device(device)  # only now, as trying a GPU leaves a context of some 500 MB on it
        self.precision = choose_precision(settings.precision, self.device)
        self.workers = self._default_workers() if settings.workers is None else settings.workers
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
            stack.enter_context(explaining_memory(f"Lower runtime.inference_batch, which is {self.inference_batch}."))
            self.log_device()
            yield self
            self.wait_for_all()

    def log_device(self) -> None:
        """Say which device, precision and speed-ups training will have."""
        wanted: list[Speedup] = ["cuda_graph"] if self.settings.cuda_graph and self.world == 1 else []
        if self.settings.compile is not False:
            wanted.append("compile")
        log.info("%s", describe_device(self.device, self.precision, wanted))

    @property
    def is_main(self) -> bool:
        """Whether this is the process that writes the results."""
        return self.rank == 0

    def place(self, module: Module) -> Module:
        """That module on this process's device. One that is there is left alone, as `.to` moves a GRU's weights."""
        return module if next(module.parameters()).device == self.device else module.to(self.device)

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

    def _default_workers(self) -> int:
        """The cores that this process can have, less its own. A CPU's are all busy with training."""
        if self.device.type != "cuda":
            return 0
        is_one_of_several_tasks = self.world > 1 and os.environ.get("SLURM_NTASKS") == str(self.world)
        if is_one_of_several_tasks and "SLURM_CPUS_PER_TASK" in os.environ:
            return min(int(os.environ["SLURM_CPUS_PER_TASK"]) - 1, MOST_WORKERS)
        return min(suggested_max_num_workers(self.hardware["devices"]), MOST_WORKERS)
