"""Gives a lower bound on the time of diffc's kernels on a Radeon. It needs no GPU, and measures no time.

With a plan, it lists that plan's kernels. Without one, it lists a step of each family.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from bounding import plans, tables
from bounding.compiler import CompileError, Compiler
from measuring import measure

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
TAESD = Path(__file__).with_name("taesd.json")
# RDNA 2, and RDNA 3, which has matrix instructions.
FAMILIES = ["navi21", "navi31"]


class Workload(NamedTuple):
    title: str
    example: str
    stage: str
    side: int
    variants: list[str]
    precision: str = "f16"
    # Without any, only the stage is compiled.
    flags: tuple[str, ...] = ()


WORKLOADS = [
    Workload("SD 1, guided step", "sd1.json", "unet", 512, ["hardware", "hardware-half"]),
    Workload("SD 2, guided step", "sd2.json", "unet", 768, ["hardware", "hardware-half"]),
    Workload("SD's decoder", "sd1.json", "vae_decoder", 512, ["hardware"]),
    Workload(
        "SD 1's tiny preview",
        "sd1.json",
        "preview",
        512,
        ["hardware", "hardware-half"],
        flags=(f"--preview={TAESD}",),
    ),
    Workload(
        "SDXL, guided step", "sdxl.json", "unet", 1024, ["hardware", "hardware-half", "hardware-matrices16"]
    ),
    Workload(
        "klein 4B at int4, step",
        "flux2-klein-4b.json",
        "transformer",
        512,
        ["hardware", "hardware-half"],
        "int4",
    ),
    Workload("FLUX.1 at int4, step", "flux1-dev.json", "transformer", 1024, ["hardware-half"], "int4"),
    Workload(
        "SD 3.5 medium at int4, step", "sd3.5-medium.json", "transformer", 1024, ["hardware-half"], "int4"
    ),
]


def report_workload(diffc: str, compiler: Compiler, workload: Workload, artifact: Path) -> list[str]:
    size = f"{workload.side}x{workload.side}"
    flags = [
        f"--size={size}",
        f"--precision={workload.precision}",
        *(workload.flags or [f"--stage={workload.stage}"]),
        "-o",
        str(artifact),
    ]
    measure([diffc, "compile", str(EXAMPLES / workload.example), *flags])
    title = f"{workload.title} at {workload.side}²"
    guided = "-guided" if workload.stage == "unet" else ""
    faults = []
    for variant in workload.variants:
        plan = artifact / workload.stage / f"plan-{size}{guided}.{variant}.json"
        if not plan.exists():
            faults.append(f"{title}: diffc wrote no plan for {variant}")
            continue
        family = "navi31" if "matrices" in variant else "navi21"
        kernels = plans.bound_step(compiler._replace(family=family), plan)
        print(tables.step_row(title, variant, family, kernels), flush=True)
        faults += [f"{title}, {variant}: {fault}" for fault in plans.faults(kernels)]
    return faults


def report_workloads(diffc: str, compiler: Compiler) -> list[str]:
    print(f"{tables.CAVEAT}\n\n{tables.STEPS_HEADER}", flush=True)
    faults = []
    for workload in WORKLOADS:
        with tempfile.TemporaryDirectory() as scratch:
            faults += report_workload(diffc, compiler, workload, Path(scratch))
    return faults


def report_plan(compiler: Compiler, plan: Path, keep: Path | None, as_json: bool) -> list[str]:
    if keep:
        keep.mkdir(parents=True, exist_ok=True)
    kernels = plans.bound_step(compiler, plan, keep)
    if as_json:
        summary = {"note": tables.CAVEAT, "family": compiler.family, "least_ms": plans.least_ms(kernels)}
        print(json.dumps({**summary, "kernels": [kernel._asdict() for kernel in kernels]}, indent=2))
    else:
        print(f"{tables.CAVEAT}\n\n{tables.kernel_table(kernels)}")
    return plans.faults(kernels)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/bounds", description=__doc__)
    parser.add_argument("plan", nargs="?", type=Path, help="a plan, in its artifact")
    parser.add_argument("--family", choices=FAMILIES, help=f"the GPU to compile for [default: {FAMILIES[0]}]")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="write each kernel's assembly here")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")
    # The script `bounds` supplies these.
    parser.add_argument("--program", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--driver", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--diffc", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.plan and (not arguments.diffc or arguments.family or arguments.keep or arguments.json):
        parser.error("--family, --keep and --json need a plan")

    compiler = Compiler(arguments.program, arguments.driver, arguments.family or FAMILIES[0])
    try:
        if arguments.plan:
            faults = report_plan(compiler, arguments.plan, arguments.keep, arguments.json)
        else:
            faults = report_workloads(arguments.diffc, compiler)
    except (CompileError, plans.PlanError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    if faults:
        sys.stdout.flush()
        sys.exit("\n".join(faults))


# The processes that compile shaders may import this file.
if __name__ == "__main__":
    main()
