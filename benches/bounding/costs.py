"""The modelled GPU: what each instruction costs it, and the least time that a dispatch can take."""

import math
import re
from dataclasses import dataclass

from .assembly import Instruction, Program
from .wave import Trace

COMPUTE_UNITS = 40
SIMDS = 2 * COMPUTE_UNITS
SIMD_LANES = 32
CYCLES_PER_SECOND = 2.4e9
BYTES_PER_SECOND = 384e9
SHARED_BYTES_PER_CYCLE = 128
LAUNCH_SECONDS = 3e-6
PEAK_FLOPS = 2 * SIMDS * SIMD_LANES * CYCLES_PER_SECOND
# One matrix instruction multiplies 16x16 by 16x16, whatever the wave's size.
MATRIX_CYCLES = 32
MATRIX_PRODUCTS = 16**3

QUARTER_RATE = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos|mul_lo_u32|mul_hi_[iu]32$|mad_[iu]64)")


@dataclass
class Work:
    """What one wave asks of the GPU."""

    vector_cycles: int = 0
    shared_cycles: int = 0
    products: int = 0
    loaded_bytes: int = 0


def vector_cycles(name: str, wave_size: int) -> int:
    if name.startswith("v_wmma"):
        return MATRIX_CYCLES
    if not name.startswith("v_"):
        return 0
    return wave_size // SIMD_LANES * (4 if QUARTER_RATE.match(name) else 1)


def shared_cycles(name: str, wave_size: int) -> int:
    if not name.startswith("ds_"):
        return 0
    # A bank is a word wide, so a narrower access takes as long as a word.
    lane_bytes = max(access_bytes(name), 4)
    if re.match(r"ds_(read|write)(2|_2addr)", name):
        lane_bytes *= 2
    return wave_size * lane_bytes // SHARED_BYTES_PER_CYCLE


def access_bytes(name: str) -> int:
    """The bytes that an instruction moves for one lane. RDNA 2 names them in words, and RDNA 3 in bits."""
    if bits := re.search(r"_[biuf](\d+)", name):
        return int(bits[1]) // 8
    if words := re.search(r"dwordx(\d+)", name):
        return 4 * int(words[1])
    return 1 if "byte" in name else 2 if "short" in name else 4


def products(name: str, wave_size: int) -> int:
    if name.startswith("v_wmma"):
        return MATRIX_PRODUCTS
    if dot := re.match(r"v_dot(\d)", name):
        return wave_size * int(dot[1])
    if multiply := re.match(r"v_(pk_)?(fma|mul_f|mac_f|mad_f)", name):
        return wave_size * (2 if multiply[1] else 1)
    return 0


def loaded_bytes(instruction: Instruction, runs: int, lanes: int) -> int:
    if instruction.name.startswith(("buffer_load", "global_load")):
        return lanes * access_bytes(instruction.name)
    if instruction.name.startswith("s_buffer_load"):
        return runs * access_bytes(instruction.name)
    return 0


def work_of(program: Program, trace: Trace, wave_size: int) -> Work:
    work = Work()
    for instruction, runs, lanes in zip(program.instructions, trace.runs, trace.lanes, strict=True):
        work.vector_cycles += runs * vector_cycles(instruction.name, wave_size)
        work.shared_cycles += runs * shared_cycles(instruction.name, wave_size)
        work.products += runs * products(instruction.name, wave_size)
        work.loaded_bytes += loaded_bytes(instruction, runs, lanes)
    return work


def busy_seconds(work: Work, waves: int, bound_bytes: int) -> dict[str, float]:
    """How long a dispatch keeps each part of the GPU busy. A wave cannot be split between two units."""
    return {
        "vector": math.ceil(waves / SIMDS) * work.vector_cycles / CYCLES_PER_SECOND,
        "shared": math.ceil(waves / COMPUTE_UNITS) * work.shared_cycles / CYCLES_PER_SECOND,
        "memory": bound_bytes / BYTES_PER_SECOND,
    }
