"""Runs the benchmarks, and prints their tables as Markdown."""

import argparse
import sys
from pathlib import Path

import compiling
import growth
import int8
import scaling
import speed
import web
from measuring import measure

NAMES = [*speed.WORKLOADS, "scaling", "int8", "int4", "adapters", "web", "compile", "growth"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--diffc", required=True, help="the release binary")
parser.add_argument("--only", choices=NAMES, action="append", help="one benchmark; may repeat")
parser.add_argument("--rounds", type=int, default=3, help="rounds after the cold one")
parser.add_argument("--runs", type=int, default=3, help="timed runs in each turn")
arguments = parser.parse_args()

for name in arguments.only or NAMES:
    if name == "compile":
        compiling.run(arguments.diffc)
    elif name == "int4":
        # PyTorch would count in the peak memory of every process that this one starts.
        print(measure([sys.executable, str(Path(__file__).with_name("int4.py")), arguments.diffc]).output)
    elif name == "adapters":
        script = str(Path(__file__).with_name("adapters.py"))
        print(
            measure(
                [sys.executable, script, arguments.diffc, str(arguments.rounds), str(arguments.runs)]
            ).output
        )
    elif name in ("int8", "web"):
        print((int8 if name == "int8" else web).run(arguments.diffc, arguments.rounds, arguments.runs))
    elif name in ("scaling", "growth"):
        print((scaling if name == "scaling" else growth).run(arguments.diffc, arguments.rounds))
    else:
        print(speed.run(arguments.diffc, speed.WORKLOADS[name], arguments.rounds, arguments.runs))
    print(flush=True)
