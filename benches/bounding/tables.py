"""Writes bounds as Markdown."""

from . import costs
from .plans import Kernel, large_kernels, least_ms

CAVEAT = (
    "These are lower bounds, not measured times. They are for a modelled Radeon with "
    f"{costs.COMPUTE_UNITS} compute units at {costs.CYCLES_PER_SECOND / 1e9:g} GHz "
    f"and {costs.BYTES_PER_SECOND / 1e9:g} GB/s."
)

STEPS_HEADER = (
    "| Work | Variant | Family | Least time | Dispatches | Most registers above 1% | Kernels that spill |\n"
    "|---|---|---|--:|--:|--:|--:|"
)


def step_row(work: str, variant: str, family: str, kernels: list[Kernel]) -> str:
    dispatches = sum(kernel.dispatches for kernel in kernels)
    registers = max((kernel.registers for kernel in large_kernels(kernels)), default=0)
    spilling = sum(kernel.spilled_bytes > 0 for kernel in kernels)
    return (
        f"| {work} | `{variant}` | {family} | {least_ms(kernels):,.0f} ms "
        f"| {dispatches:,} | {registers} | {spilling} |"
    )


def kernel_table(kernels: list[Kernel]) -> str:
    """The cells are padded, since this table is mostly read in a terminal."""
    total = least_ms(kernels)
    lines = [
        "| Least ms |  Share | Runs | Of f32 peak | Limit  | Loaded/bound | Registers | Waves | Spilled "
        "| Kernel |",
        "|---------:|-------:|-----:|------------:|--------|-------------:|----------:|------:|--------:"
        "|--------|",
    ]
    for kernel in kernels:
        of_peak = kernel.flops / (kernel.least_ms / 1e3) / costs.PEAK_FLOPS
        rereads = kernel.loaded_bytes / max(kernel.bound_bytes, 1)
        mark = "" if kernel.followed else " (loops not followed)"
        lines.append(
            f"| {kernel.least_ms:8.2f} | {kernel.least_ms / total:6.1%} | {kernel.dispatches:4} "
            f"| {of_peak:11.0%} | {kernel.limit:6} | {rereads:12.1f} | {kernel.registers:9} "
            f"| {kernel.waves_per_simd:5} | {kernel.spilled_bytes:7} | `{kernel.name}`{mark} |"
        )
    dispatches = sum(kernel.dispatches for kernel in kernels)
    lines.append(f"\nAt least {total:,.2f} ms, in {dispatches:,} dispatches of {len(kernels)} pipelines.")
    return "\n".join(lines)
