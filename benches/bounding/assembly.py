"""Reads the assembly that Mesa prints for a Radeon."""

import re
import struct
from typing import NamedTuple

# An operand is a constant's bits, or its 32-bit registers from the lowest up. None is anything else.
Operand = int | tuple[str, ...] | None

# RDNA 3 renamed these, and the rest of the tool knows them by RDNA 2's names.
RENAMED = {"and_not1": "andn2", "or_not1": "orn2", "ds_load": "ds_read", "ds_store": "ds_write"}
NAMED_REGISTERS = {
    "exec": ("exec_lo", "exec_hi"),
    "vcc": ("vcc_lo", "vcc_hi"),
    "src_scc": ("scc",),
    **{name: (name,) for name in ("exec_lo", "exec_hi", "vcc_lo", "vcc_hi", "m0")},
}


class Instruction(NamedTuple):
    name: str
    operands: tuple[Operand, ...] = ()
    # What follows the operands, such as `offset:16` or `clamp`.
    modifiers: tuple[str, ...] = ()
    # The label that a branch goes to.
    target: str = ""


class Program(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]


def float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def parse_operand(text: str) -> Operand:
    if text in NAMED_REGISTERS:
        return NAMED_REGISTERS[text]
    if text in ("null", "off"):
        return 0
    if re.fullmatch(r"[sv]\d+", text):
        return (text,)
    if span := re.fullmatch(r"([sv])\[(\d+):(\d+)\]", text):
        return tuple(f"{span[1]}{number}" for number in range(int(span[2]), int(span[3]) + 1))
    if re.fullmatch(r"-?\d+|0x[0-9a-f]+", text):
        return int(text, 0)
    if re.fullmatch(r"-?\d+\.\d+", text):
        return float_bits(float(text))
    return None


def parse_instruction(text: str) -> Instruction:
    name, *words = text.replace(", ", ",").split()
    name = name.removesuffix("_e32").removesuffix("_e64").replace("v_dual_", "v_")
    for new, old in RENAMED.items():
        name = name.replace(new, old)
    if not words:
        return Instruction(name)
    if name.startswith(("s_branch", "s_cbranch")):
        return Instruction(name, target=words[0])
    operands = tuple(parse_operand(operand) for operand in words[0].split(","))
    return Instruction(name, operands, tuple(words[1:]))


def parse(assembly: str) -> Program:
    instructions: list[Instruction] = []
    labels = {}
    for line in assembly.splitlines():
        text = line.partition(";")[0].strip()
        if label := re.fullmatch(r"(BB\d+):", text):
            labels[label[1]] = len(instructions)
        elif repeats := re.fullmatch(r"\(then repeated (\d+) times\)", text):
            instructions += [instructions[-1]] * int(repeats[1])
        elif text == "(invalid instruction)":
            # Debian 12's disassembler lacks some of RDNA 3's vector instructions on 16 bits.
            instructions.append(Instruction("v_unreadable"))
        elif re.match(r"[a-z]+_", text):
            # RDNA 3 may join two instructions in a line.
            instructions += [parse_instruction(half) for half in text.split(" :: ")]
    return Program(instructions, labels)
