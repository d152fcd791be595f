"""Running under SLURM: who starts the processes, and going back into the queue before the time limit."""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from pmam_plugin.errors import InputError

log = logging.getLogger(__name__)


class _StartedBySrun(SLURMEnvironment):
    """Without Lightning's requeueing, whose checkpoint in the working directory any later phase would load."""

    def __init__(self) -> None:
        super().__init__(auto_requeue=False)

    @staticmethod
    def _validate_srun_variables() -> None:
        """Lightning refuses a plain `--ntasks`. `slurm_environment` has checked the numbers."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """As above."""


def slurm_environment(devices: int, nodes: int) -> ClusterEnvironment | None:
    """How Lightning finds the other processes of a SLURM job. Outside one, and under torchrun, it needs no help."""
    if "SLURM_NTASKS" not in os.environ or TorchElasticEnvironment.detect():
        return None
    tasks = _tasks_running_this_program()
    if tasks == nodes == 1:
        return LightningEnvironment()  # this process starts any others
    on_each_node = int(os.environ.get("SLURM_NNODES", nodes)) == nodes
    if tasks != devices * nodes or not on_each_node:
        raise InputError(
            f"SLURM started {tasks} task(s) on {os.environ.get('SLURM_NNODES', 1)} node(s), but the settings ask for "
            f"{devices} device(s) on each of {nodes}. Use srun --nodes={nodes} --ntasks-per-node={devices}, or change "
            "runtime.gpus and runtime.nodes. For more CPU cores, use --cpus-per-task."
        )
    return _StartedBySrun()


def _tasks_running_this_program() -> int:
    """A batch script or an interactive shell runs it once, however many tasks the job has room for."""
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    is_shell = "SLURM_PROCID" not in os.environ or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return 1 if is_batch_script or is_shell else int(os.environ["SLURM_NTASKS"])


@contextmanager
def requeueing(is_main: bool) -> Iterator[None]:
    """In a SLURM job, SIGUSR1 makes the main process requeue it. Work goes on until SLURM ends the job."""
    if "SLURM_JOB_ID" not in os.environ or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGUSR1, partial(_requeue, os.getpid()) if is_main else signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def _requeue(main_pid: int, *_: object) -> None:
    if os.getpid() != main_pid:  # a data worker, which inherited the handler
        return
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # the last task's own number would name the whole array
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning("Job %s could not be requeued (%s). Submit it again, and it continues.", job, error)
