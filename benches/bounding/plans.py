"""Bounds each kernel of a plan's step, and finds those that break the project's limits."""

import json
import math
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from . import assembly, costs, wave
from .compiler import Compiler

MOST_REGISTERS = 168
# Kernels with no more than this share of a step are held only to the rule against spills.
SMALL_SHARE = 0.01
# A plan's FLOPs are for the longest prompt, and the trace is for a third of that.
LEAST_SHARE_OF_FLOPS = 0.25

Dispatch = dict[str, Any]


class PlanError(Exception):
    pass


class Kernel(NamedTuple):
    """One pipeline. Time, FLOPs and bytes are sums over its dispatches."""

    name: str
    least_ms: float
    dispatches: int
    limit: str
    flops: int
    loaded_bytes: int
    bound_bytes: int
    registers: int
    waves_per_simd: int
    spilled_bytes: int
    followed: bool


def bound_kernel(compiler: Compiler, shader: Path, dispatches: list[Dispatch], keep: Path | None) -> Kernel:
    compiled = compiler.compile(shader)
    if keep:
        (keep / f"{shader.stem}.txt").write_text(compiled.listing())
    program = assembly.parse(compiled.assembly)
    # Dispatches of one pipeline differ only in offsets and in their number of workgroups.
    launch = wave.Launch(
        compiled.wave_size,
        compiled.workgroup_size,
        packs_coordinates=compiler.family == "navi31",
        binding_bytes=[binding["bytes"] for binding in dispatches[0]["bindings"]],
        numbers=dispatches[0].get("numbers", []),
    )
    trace = wave.follow(program, launch)
    work = costs.work_of(program, trace, compiled.wave_size)

    waves_per_workgroup = math.ceil(math.prod(compiled.workgroup_size) / compiled.wave_size)
    seconds_by_limit: dict[str, float] = defaultdict(float)
    all_waves = all_bytes = 0
    for dispatch in dispatches:
        waves = math.prod(dispatch["workgroups"]) * waves_per_workgroup
        bound_bytes = sum(binding["bytes"] for binding in dispatch["bindings"])
        busy = costs.busy_seconds(work, waves, bound_bytes)
        limit = max(busy, key=busy.__getitem__)
        seconds_by_limit[limit] += costs.LAUNCH_SECONDS + busy[limit]
        all_waves += waves
        all_bytes += bound_bytes

    flops = sum(dispatch["flops"] for dispatch in dispatches)
    return Kernel(
        name=shader.name.partition(".")[0],
        least_ms=1e3 * sum(seconds_by_limit.values()),
        dispatches=len(dispatches),
        limit=max(seconds_by_limit, key=seconds_by_limit.__getitem__),
        flops=flops,
        loaded_bytes=all_waves * work.loaded_bytes,
        bound_bytes=all_bytes,
        registers=compiled.statistics["VGPRs"],
        waves_per_simd=compiled.statistics["Subgroups per SIMD"],
        spilled_bytes=compiled.statistics["Scratch size"],
        followed=trace.ended and 2 * all_waves * work.products >= LEAST_SHARE_OF_FLOPS * flops,
    )


def dispatches_by_shader(plan_file: Path) -> dict[Path, list[Dispatch]]:
    by_shader: dict[Path, list[Dispatch]] = {}
    try:
        plan = json.loads(plan_file.read_text())
        # A plan is in its stage's folder, and names its shaders from the artifact's.
        artifact = plan_file.resolve().parent.parent
        for dispatch in plan["step"]:
            by_shader.setdefault(artifact / plan["pipelines"][dispatch["pipeline"]], []).append(dispatch)
    except (ValueError, LookupError, TypeError) as error:
        raise PlanError(f"{plan_file} is not a plan, such as unet/plan-512x512.hardware.json") from error
    return by_shader


def bound_step(compiler: Compiler, plan_file: Path, keep: Path | None = None) -> list[Kernel]:
    """The kernels of a plan's step, the slowest first."""
    by_shader = dispatches_by_shader(plan_file)
    pool = ProcessPoolExecutor()
    try:
        jobs = [pool.submit(bound_kernel, compiler, *shader, keep) for shader in by_shader.items()]
        kernels = [job.result() for job in jobs]
    finally:
        pool.shutdown(cancel_futures=True)
    return sorted(kernels, key=lambda kernel: -kernel.least_ms)


def least_ms(kernels: list[Kernel]) -> float:
    return sum(kernel.least_ms for kernel in kernels)


def large_kernels(kernels: list[Kernel]) -> list[Kernel]:
    smallest = SMALL_SHARE * least_ms(kernels)
    return [kernel for kernel in kernels if kernel.least_ms > smallest]


def faults(kernels: list[Kernel]) -> list[str]:
    found = []
    large = large_kernels(kernels)
    for kernel in kernels:
        if kernel.spilled_bytes:
            found.append(f"{kernel.name} spills {kernel.spilled_bytes:,} bytes a wave")
        if kernel in large and kernel.registers > MOST_REGISTERS:
            found.append(f"{kernel.name} takes {kernel.registers} registers, and may take {MOST_REGISTERS}")
        if not kernel.followed and (kernel in large or is_large_by_flops(kernel, kernels)):
            found.append(f"{kernel.name} has loops that were not followed, so its figure is void")
    return found


def is_large_by_flops(kernel: Kernel, kernels: list[Kernel]) -> bool:
    """A kernel whose loops were missed seems to take no time, so its time cannot tell its share."""
    return kernel.flops > SMALL_SHARE * sum(other.flops for other in kernels)
