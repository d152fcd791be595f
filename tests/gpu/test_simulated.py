"""The simulated GPU lasts as long as its process, so its tests have one of their own."""

import subprocess
import sys
from pathlib import Path

import simulated_gpu


@simulated_gpu.needs_simulator
def test_on_a_simulated_gpu():
    files = [Path(__file__).with_name(name) for name in ("simulated_faults.py", "simulated_presets.py")]
    subprocess.run([sys.executable, simulated_gpu.__file__, "-m", "pytest", *files], check=True)
