"""The settings of devices, precision and memory."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from pmam_plugin.config.common import Settings


class RuntimeSettings(Settings):
    """How to run. The devices, `precision`, `speedups`, `compile` and `accumulate` change the trained weights."""

    gpus: NonNegativeInt | None = None
    """GPUs on each node. 0 is the CPU, and null takes one GPU if there is one."""
    cpu_processes: PositiveInt = 1
    """Training processes on each node, when there is no GPU."""
    nodes: PositiveInt = 1
    """Machines that share the run. All must see the same files."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` takes bf16 where the hardware has it, fp16 on older GPUs, and fp32 otherwise."""
    speedups: bool = True
    """False turns off every speed-up (our kernels, compiling and the CUDA graph), so that torch's operations run."""
    compile: bool | None = None
    """Whether training on a GPU uses `torch.compile`. Null takes it for long rounds of pretraining."""
    cuda_graph: bool = True
    """On one GPU, record a step's kernels once and replay them."""
    accumulate: PositiveInt = 1
    """Splits each step's batch into this many parts, to save memory."""
    workers: NonNegativeInt | None = None
    """Processes that load batches. Null takes 0 on the CPU, and on a GPU one for each spare core, up to 12."""
    inference_batch: PositiveInt | None = None
    """Clips that are scored at a time. Null takes 32 on a GPU and 8 on the CPU."""
    energy_country: Annotated[str, Field(pattern="^[A-Z]{3}$")] | None = None
    """A country's ISO code, such as FRA. It turns CodeCarbon on."""
    cache_dir: Path | None = None
    """Where converted audio is kept. Null takes `$PMAM_CACHE`, or else the user's cache folder."""
