"""Runs a command in a process of its own, whose time and peak resident size come from the kernel."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple


class Measurement(NamedTuple):
    output: str
    seconds: float
    peak_mb: float


def measure(command: list[str], variables: dict[str, str] | None = None) -> Measurement:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=os.environ | (variables or {}))
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Measurement(output.read(), seconds, usage.ru_maxrss * unit / 1e6)
