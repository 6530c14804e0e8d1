"""Follows the first wave of a dispatch through its assembly, and counts how often each instruction runs."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

from . import arithmetic
from .arithmetic import WORD, Function, ones
from .assembly import Instruction, Operand, Program, float_bits
from .registers import Lanes, Registers

# The only scalar of a buffer that steers a loop is the prompt's length, and this is the usual one.
PROMPT_LENGTH = float_bits(77)
# A wave that is still running after this many instructions is in a loop whose end is unknown.
MOST_INSTRUCTIONS = 20_000_000
DESCRIPTOR_BYTES = 16
SCC = ("scc",)


class Launch(NamedTuple):
    wave_size: int
    workgroup_size: list[int]
    # RDNA 3 has a thread's three coordinates in one register, and RDNA 2 in three.
    packs_coordinates: bool
    binding_bytes: list[int]
    # The contents of the uniform buffer, whose binding follows the others.
    numbers: list[int]


class Trace(NamedTuple):
    # How often each instruction ran.
    runs: list[int]
    # For each load, the sum of the lanes that were active when it ran.
    lanes: list[int]
    ended: bool


def follow(program: Program, launch: Launch, most_instructions: int = MOST_INSTRUCTIONS) -> Trace:
    wave = Wave(launch)
    actions = [wave.action(instruction) for instruction in program.instructions]
    runs, lanes = [0] * len(actions), [0] * len(actions)
    place = 0
    for _ in range(most_instructions):
        instruction = program.instructions[place]
        runs[place] += 1
        if "_load" in instruction.name:
            lanes[place] += wave.registers.active().bit_count()
        if instruction.name == "s_endpgm":
            return Trace(runs, lanes, ended=True)
        if instruction.target and wave.takes(instruction):
            place = program.labels[instruction.target]
        else:
            actions[place](instruction)
            place += 1
    return Trace(runs, lanes, ended=False)


class Wave:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.registers = registers = Registers(launch.wave_size)
        # A wave starts with the address of its descriptors, its workgroup's number and its own number in
        # that workgroup. All are zero for this one.
        registers.scalars = {f"s{number}": 0 for number in range(16)}
        registers.set_scalar(registers.exec, ones(min(launch.wave_size, math.prod(launch.workgroup_size))))
        width, height, _ = launch.workgroup_size
        threads = [(n % width, n // width % height, n // width // height) for n in range(launch.wave_size)]
        if launch.packs_coordinates:
            registers.vectors["v0"] = [x | y << 10 | z << 20 for x, y, z in threads]
        else:
            for axis in range(3):
                registers.vectors[f"v{axis}"] = [thread[axis] for thread in threads]

    def takes(self, branch: Instruction) -> bool:
        """A branch on an unknown value is not taken, so the wave enters an `if` and stays in a loop."""
        if branch.name == "s_branch":
            return True
        condition = branch.name.removeprefix("s_cbranch_")
        tested = {"scc": SCC, "vcc": self.registers.vcc, "exe": self.registers.exec}[condition[:3]]
        value = self.registers.scalar(tested)
        return value is not None and (value != 0) == condition.endswith(("1", "nz"))

    def action(self, instruction: Instruction) -> Callable[[Instruction], None]:
        """Chooses once how to run an instruction, since a loop may run it thousands of times."""
        name = instruction.name
        if not instruction.operands or re.search("_store|^ds_write|^s_waitcnt", name):
            return self.do_nothing
        if name.startswith("s_load"):
            return self.load_descriptors
        if name.startswith("s_buffer_load"):
            return self.load_scalars
        if name.startswith("buffer_load") and instruction.operands[1] == 0:
            return self.load_same_for_all_lanes
        if name.startswith(("s_cmp", "s_bitcmp")):
            return self.compare_scalars
        if name.startswith("v_cmp"):
            return self.compare_lanes
        if "_saveexec_" in name:
            return self.save_exec
        if name in arithmetic.SCALAR:
            return self.compute_scalar
        if name.startswith("s_"):
            return self.forget_scalar if isinstance(instruction.operands[0], tuple) else self.do_nothing
        if name in arithmetic.VECTOR_WITH_CARRY:
            return self.compute_with_carry
        if instruction.modifiers:
            return self.forget
        if name in arithmetic.VECTOR:
            return self.compute_lanes
        return {
            "v_cndmask_b32": self.select,
            "v_mbcnt_lo_u32_b32": self.count_lower_lanes,
            "v_mbcnt_hi_u32_b32": self.count_lower_lanes,
            "v_readfirstlane_b32": self.read_lane,
            "v_readlane_b32": self.read_lane,
            "v_writelane_b32": self.write_lane,
            "v_swap_b32": self.swap,
        }.get(name, self.forget)

    def do_nothing(self, instruction: Instruction) -> None:
        pass

    def forget(self, instruction: Instruction) -> None:
        self.registers.forget(instruction.operands[0])

    def forget_scalar(self, instruction: Instruction) -> None:
        self.registers.forget(instruction.operands[0])
        self.registers.forget(SCC)

    def load_descriptors(self, instruction: Instruction) -> None:
        """A real descriptor starts with its buffer's address. These have the binding's number there."""
        result, _, offset = instruction.operands
        start = self.registers.scalar(offset)
        if start is None or not isinstance(result, tuple):
            self.forget(instruction)
            return
        sizes = [*self.launch.binding_bytes, 4 * len(self.launch.numbers)]
        for index, name in enumerate(result):
            binding, byte = divmod(start + 4 * index, DESCRIPTOR_BYTES)
            size = sizes[binding] if binding < len(sizes) else 0
            self.registers.set_scalar((name,), (binding, 0, size, 0)[byte // 4])

    def buffer_word(self, instruction: Instruction, index: int) -> int | None:
        *_, descriptor, offset = instruction.operands
        if not isinstance(descriptor, tuple):
            return None
        if self.registers.scalar(descriptor[:1]) != len(self.launch.binding_bytes):
            return PROMPT_LENGTH
        start = self.registers.scalar(offset)
        if start is None:
            return None
        for modifier in instruction.modifiers:
            if modifier.startswith("offset:"):
                start += int(modifier.removeprefix("offset:"), 0)
        place = start // 4 + index
        return self.launch.numbers[place] if place < len(self.launch.numbers) else 0

    def load_scalars(self, instruction: Instruction) -> None:
        result = instruction.operands[0]
        assert isinstance(result, tuple)
        # The result may overwrite the descriptor, so every word is read first.
        words = [self.buffer_word(instruction, index) for index in range(len(result))]
        for name, word in zip(result, words, strict=True):
            self.registers.set_scalar((name,), word)

    def load_same_for_all_lanes(self, instruction: Instruction) -> None:
        result = instruction.operands[0]
        assert isinstance(result, tuple)
        for index, name in enumerate(result):
            self.registers.set_lanes((name,), self.registers.lanes(self.buffer_word(instruction, index)))

    def scalar_result(self, function: Function | None, name: str, sources: list[Operand]) -> int | None:
        width = 64 if name.endswith("64") else 32
        values = [self.registers.scalar(source, width) for source in sources]
        return None if function is None or None in values else function(*values)

    def compare_scalars(self, instruction: Instruction) -> None:
        test = arithmetic.comparison(instruction.name)
        self.registers.set_scalar(SCC, self.scalar_result(test, instruction.name, [*instruction.operands]))

    def compute_scalar(self, instruction: Instruction) -> None:
        name = instruction.name
        result, *sources = instruction.operands
        if name in ("s_addk_i32", "s_mulk_i32"):
            sources.insert(0, result)
        elif name.startswith(("s_cselect", "s_addc", "s_subb")):
            sources.append(SCC)
        value = self.scalar_result(arithmetic.SCALAR[name], name, sources)
        self.registers.set_scalar(result, value)
        if name in arithmetic.SCALAR_KEEPING_FLAG:
            return
        if value is None or name in arithmetic.SCALAR_LOSING_FLAG:
            self.registers.forget(SCC)
        elif name in arithmetic.SCALAR_FLAGGING_CARRY:
            self.registers.set_scalar(SCC, not 0 <= value <= WORD)
        else:
            self.registers.set_scalar(SCC, value & ones(64 if name.endswith("64") else 32) != 0)

    def save_exec(self, instruction: Instruction) -> None:
        registers = self.registers
        saved, condition = instruction.operands
        function = arithmetic.BITWISE.get(instruction.name.split("_")[1])
        mask = self.scalar_result(function, instruction.name, [condition, registers.exec])
        registers.set_scalar(saved, registers.active())
        registers.set_scalar(registers.exec, mask)
        registers.set_scalar(SCC, registers.active() != 0)

    def lane_results(self, function: Function | None, *sources: Lanes | None) -> Lanes | None:
        known = [source for source in sources if source is not None]
        if function is None or len(known) < len(sources):
            return None
        return list(map(function, *known))

    def compare_lanes(self, instruction: Instruction) -> None:
        registers = self.registers
        test = None if instruction.modifiers else arithmetic.comparison(instruction.name)
        truths = self.lane_results(test, *map(registers.lanes, instruction.operands[-2:]))
        result = registers.exec if instruction.name.startswith("v_cmpx") else instruction.operands[0]
        registers.set_mask(result, truths)

    def compute_lanes(self, instruction: Instruction) -> None:
        result, *sources = instruction.operands
        values = self.lane_results(arithmetic.VECTOR[instruction.name], *map(self.registers.lanes, sources))
        self.registers.set_lanes(result, values)

    def compute_with_carry(self, instruction: Instruction) -> None:
        registers = self.registers
        result, carries, left, right, *carry_in = instruction.operands
        sources = [registers.lanes(left), registers.lanes(right), *map(registers.mask_as_lanes, carry_in)]
        function = None if instruction.modifiers else arithmetic.VECTOR_WITH_CARRY[instruction.name]
        values = self.lane_results(function, *sources)
        registers.set_lanes(result, values)
        registers.set_mask(carries, self.lane_results(lambda value: not 0 <= value <= WORD, values))

    def select(self, instruction: Instruction) -> None:
        registers = self.registers
        result, if_clear, if_set, *mask = instruction.operands
        choices = registers.mask_as_lanes(mask[0] if mask else registers.vcc)
        sources = registers.lanes(if_clear), registers.lanes(if_set), choices
        registers.set_lanes(result, self.lane_results(lambda a, b, choice: b if choice else a, *sources))

    def count_lower_lanes(self, instruction: Instruction) -> None:
        """Adds the number of a mask's bits below each lane, which is how a lane learns its own number."""
        registers = self.registers
        result, mask, start = instruction.operands
        first = 32 if "_hi_" in instruction.name else 0
        below = [ones(max(lane - first, 0)) for lane in range(registers.wave_size)]
        sources = registers.lanes(mask), below, registers.lanes(start)
        registers.set_lanes(result, self.lane_results(lambda a, b, c: (a & b).bit_count() + c, *sources))

    def read_lane(self, instruction: Instruction) -> None:
        registers = self.registers
        result, source, *chosen = instruction.operands
        lowest_active = registers.active() & -registers.active()
        lane = registers.scalar(chosen[0]) if chosen else max(lowest_active.bit_length() - 1, 0)
        values = registers.lanes(source)
        registers.set_scalar(result, None if values is None or lane is None else values[lane % len(values)])

    def write_lane(self, instruction: Instruction) -> None:
        """The compiler parks scalars in lanes when it runs out of scalar registers."""
        registers = self.registers
        result, source, chosen = instruction.operands
        value, lane = registers.scalar(source), registers.scalar(chosen)
        if value is None or lane is None or not isinstance(result, tuple):
            self.forget(instruction)
            return
        values = registers.vectors.setdefault(result[0], [0] * registers.wave_size)
        values[lane % len(values)] = value

    def swap(self, instruction: Instruction) -> None:
        first, second = instruction.operands
        first_values, second_values = self.registers.lanes(first), self.registers.lanes(second)
        self.registers.set_lanes(first, second_values)
        self.registers.set_lanes(second, first_values)
