"""Runs the benchmarks, and prints their tables as Markdown."""

import argparse

import compiling
import speed

NAMES = [*speed.WORKLOADS, "compile"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--diffc", required=True, help="the release binary")
parser.add_argument("--only", choices=NAMES, action="append", help="one benchmark; may repeat")
parser.add_argument("--rounds", type=int, default=3, help="rounds after the cold one")
parser.add_argument("--runs", type=int, default=3, help="timed runs in each turn")
arguments = parser.parse_args()

for name in arguments.only or NAMES:
    if name == "compile":
        compiling.run(arguments.diffc)
    else:
        speed.run(arguments.diffc, speed.WORKLOADS[name], arguments.rounds, arguments.runs)
    print(flush=True)
