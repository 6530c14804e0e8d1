"""Runs AMD's shader compiler on a WGSL file, for a GPU that the machine need not have."""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple


class CompileError(Exception):
    pass


class Compiled(NamedTuple):
    workgroup_size: list[int]
    wave_size: int
    statistics: dict[str, int]
    assembly: str

    def listing(self) -> str:
        header = [f"# {name}: {value}\n" for name, value in self.statistics.items()]
        return "".join(header) + self.assembly


class Compiler(NamedTuple):
    # The binary of benches/radeon, and the folder that `radv_25` in scripts/tools.sh fills.
    program: Path
    driver: Path
    family: str

    def compile(self, shader: Path) -> Compiled:
        variables = os.environ | {
            "LD_LIBRARY_PATH": str(self.driver / "lib"),
            # Older loaders know only the second name.
            "VK_DRIVER_FILES": str(self.driver / "radv.json"),
            "VK_ICD_FILENAMES": str(self.driver / "radv.json"),
            "RADV_FORCE_FAMILY": self.family,
            "MESA_SHADER_CACHE_DISABLE": "true",
            "NODEVICE_SELECT": "1",
        }
        process = subprocess.run([self.program, shader], env=variables, capture_output=True, text=True)
        if process.returncode != 0:
            # The driver always remarks that its pretended GPU is on no bus.
            lines = [line for line in process.stderr.splitlines() if "pci bus info" not in line]
            reason = "\n".join(lines) or f"the compiler ended with status {process.returncode}"
            raise CompileError(f"{shader} did not compile for {self.family}:\n{reason}")
        return Compiled(**json.loads(process.stdout))
