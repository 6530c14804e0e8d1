"""The registers of one wave. A value that depends on a buffer's data is unknown, which is None here."""

from .arithmetic import WORD, ones
from .assembly import Operand

Lanes = list[int]


class Registers:
    def __init__(self, wave_size: int) -> None:
        self.wave_size = wave_size
        self.all_lanes = ones(wave_size)
        # `exec` has a bit for each lane that is active.
        self.exec = ("exec_lo", "exec_hi")[: wave_size // 32]
        self.vcc = ("vcc_lo", "vcc_hi")[: wave_size // 32]
        self.scalars: dict[str, int] = {}
        self.vectors: dict[str, Lanes] = {}

    def active(self) -> int:
        return (self.scalars["exec_lo"] | self.scalars.get("exec_hi", 0) << 32) & self.all_lanes

    def scalar(self, operand: Operand, width: int = 32) -> int | None:
        """An operand's value. `width` is the number of bits that a negative constant fills."""
        if operand is None:
            return None
        if isinstance(operand, int):
            return operand & ones(width)
        value = 0
        for name in reversed(operand):
            if name not in self.scalars:
                return None
            value = value << 32 | self.scalars[name]
        return value

    def set_scalar(self, operand: Operand, value: int | None) -> None:
        if value is None or not isinstance(operand, tuple):
            self.forget(operand)
            return
        for index, name in enumerate(operand):
            self.scalars[name] = value >> 32 * index & WORD

    def lanes(self, operand: Operand) -> Lanes | None:
        if not isinstance(operand, tuple) or not is_vector(operand[0]):
            value = self.scalar(operand)
            return None if value is None else [value] * self.wave_size
        low = self.vectors.get(operand[0])
        if low is None or len(operand) == 1:
            return low
        high = self.vectors.get(operand[1])
        return None if high is None else [a | b << 32 for a, b in zip(low, high, strict=True)]

    def mask_as_lanes(self, operand: Operand) -> Lanes | None:
        mask = self.scalar(operand, self.wave_size)
        return None if mask is None else [mask >> lane & 1 for lane in range(self.wave_size)]

    def set_lanes(self, operand: Operand, values: Lanes | None) -> None:
        """Writes the active lanes. A register is known or unknown as a whole."""
        if values is None or not isinstance(operand, tuple):
            self.forget(operand)
            return
        active = self.active()
        for index, name in enumerate(operand):
            shift = 32 * index
            words = [value >> shift & WORD for value in values]
            if active != self.all_lanes and name in self.vectors:
                for lane, old in enumerate(self.vectors[name]):
                    if not active >> lane & 1:
                        words[lane] = old
            self.vectors[name] = words

    def set_mask(self, operand: Operand, truths: Lanes | None) -> None:
        """Writes a bit for each lane. Those of inactive lanes are zero."""
        if isinstance(operand, tuple):
            # The disassembler may print a pair of registers for a wave of 32, which writes only one.
            operand = operand[: len(self.exec)]
        if truths is None:
            self.forget(operand)
            return
        mask = sum(1 << lane for lane, truth in enumerate(truths) if truth)
        self.set_scalar(operand, mask & self.active())

    def forget(self, operand: Operand) -> None:
        if not isinstance(operand, tuple):
            return
        for name in operand:
            self.vectors.pop(name, None)
            # `exec` stays as it was, so every active lane enters an `if` whose condition is unknown.
            if name not in self.exec:
                self.scalars.pop(name, None)


def is_vector(register: str) -> bool:
    return register.startswith("v") and not register.startswith("vcc")
