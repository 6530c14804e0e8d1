"""What the instructions compute, as far as a loop's count can depend on them.

Values are unsigned bits. Whoever stores a result cuts it to the width of its registers.
"""

import functools
import operator
import re
import struct
from collections.abc import Callable

from .assembly import float_bits

WORD = 0xFFFFFFFF
Function = Callable[..., int]


def signed(bits: int, width: int = 32) -> int:
    sign = 1 << (width - 1)
    return (bits & (sign - 1)) - (bits & sign)


def as_float(bits: int) -> float:
    return float(struct.unpack("<f", bits.to_bytes(4, "little"))[0])


def ones(count: int) -> int:
    return (1 << count) - 1


def float_to_unsigned(bits: int) -> int:
    value = as_float(bits)
    return int(min(value, WORD)) if value > 0 else 0


def scalar_field(value: int, place: int) -> int:
    return value >> (place & 31) & ones(place >> 16 & 127)


def shift_and_add(shift: int) -> Function:
    return lambda a, b: (a << shift) + b


BITWISE: dict[str, Function] = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}

# Scalar instructions may also set `scc`, the flag that most branches test. These leave it alone.
SCALAR_KEEPING_FLAG: dict[str, Function] = {
    "s_mov_b32": lambda a: a,
    "s_mov_b64": lambda a: a,
    "s_movk_i32": lambda a: signed(a, 16),
    "s_mul_i32": operator.mul,
    "s_mulk_i32": lambda a, b: a * signed(b, 16),
    "s_mul_hi_u32": lambda a, b: a * b >> 32,
    "s_bfm_b32": lambda count, start: ones(count & 31) << (start & 31),
    "s_bfm_b64": lambda count, start: ones(count & 63) << (start & 63),
    "s_brev_b32": lambda a: int(f"{a:032b}"[::-1], 2),
    "s_cselect_b32": lambda a, b, flag: a if flag else b,
    "s_cselect_b64": lambda a, b, flag: a if flag else b,
}

# These set the flag if the result is not zero.
SCALAR_FLAGGING_NONZERO: dict[str, Function] = {
    **{f"s_{name}_b{width}": function for name, function in BITWISE.items() for width in (32, 64)},
    "s_lshl_b32": lambda a, b: a << (b & 31),
    "s_lshl_b64": lambda a, b: a << (b & 63),
    "s_lshr_b32": lambda a, b: a >> (b & 31),
    "s_lshr_b64": lambda a, b: a >> (b & 63),
    "s_ashr_i32": lambda a, b: signed(a) >> (b & 31),
    "s_bfe_u32": scalar_field,
}

# These set the flag to their carry or borrow.
SCALAR_FLAGGING_CARRY: dict[str, Function] = {
    "s_add_u32": operator.add,
    "s_sub_u32": operator.sub,
    "s_addc_u32": lambda a, b, carry: a + b + carry,
    "s_subb_u32": lambda a, b, borrow: a - b - borrow,
    **{f"s_lshl{shift}_add_u32": shift_and_add(shift) for shift in (1, 2, 3, 4)},
}

# No branch tests the flag that these set, so it is not worked out.
SCALAR_LOSING_FLAG: dict[str, Function] = {
    "s_add_i32": operator.add,
    "s_sub_i32": operator.sub,
    "s_addk_i32": lambda a, b: a + signed(b, 16),
    "s_min_u32": min,
    "s_max_u32": max,
    "s_min_i32": lambda a, b: min(a, b, key=signed),
    "s_max_i32": lambda a, b: max(a, b, key=signed),
}

SCALAR = SCALAR_KEEPING_FLAG | SCALAR_FLAGGING_NONZERO | SCALAR_FLAGGING_CARRY | SCALAR_LOSING_FLAG

VECTOR: dict[str, Function] = {
    **{f"v_{name}_b32": function for name, function in BITWISE.items()},
    "v_mov_b32": lambda a: a,
    "v_add_nc_u32": operator.add,
    "v_sub_nc_u32": operator.sub,
    "v_subrev_nc_u32": lambda a, b: b - a,
    "v_add3_u32": lambda a, b, c: a + b + c,
    "v_mul_lo_u32": operator.mul,
    "v_mul_hi_u32": lambda a, b: a * b >> 32,
    "v_mul_u32_u24": lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF),
    "v_mad_u32_u24": lambda a, b, c: (a & 0xFFFFFF) * (b & 0xFFFFFF) + c,
    "v_mad_u32_u16": lambda a, b, c: (a & 0xFFFF) * (b & 0xFFFF) + c,
    "v_lshlrev_b32": lambda shift, a: a << (shift & 31),
    "v_lshrrev_b32": lambda shift, a: a >> (shift & 31),
    "v_lshrrev_b64": lambda shift, a: a >> (shift & 63),
    "v_ashrrev_i32": lambda shift, a: signed(a) >> (shift & 31),
    "v_lshl_add_u32": lambda a, shift, b: (a << (shift & 31)) + b,
    "v_add_lshl_u32": lambda a, b, shift: (a + b) << (shift & 31),
    "v_lshl_or_b32": lambda a, shift, b: a << (shift & 31) | b,
    "v_and_or_b32": lambda a, b, c: a & b | c,
    "v_or3_b32": lambda a, b, c: a | b | c,
    "v_bfe_u32": lambda a, start, count: a >> (start & 31) & ones(count & 31),
    "v_min_u32": min,
    "v_max_u32": max,
    "v_min3_u32": min,
    "v_max3_u32": max,
    "v_min_i32": lambda a, b: min(a, b, key=signed),
    "v_max_i32": lambda a, b: max(a, b, key=signed),
    # A prompt's length is stored as a float, which a kernel clamps and converts.
    "v_min_f32": lambda a, b: min(a, b, key=as_float),
    "v_max_f32": lambda a, b: max(a, b, key=as_float),
    "v_med3_f32": lambda *three: sorted(three, key=as_float)[1],
    "v_minmax_f32": lambda a, b, c: max(min(a, b, key=as_float), c, key=as_float),
    "v_maxmin_f32": lambda a, b, c: min(max(a, b, key=as_float), c, key=as_float),
    "v_cvt_u32_f32": float_to_unsigned,
    "v_cvt_f32_u32": float_bits,
}

# These write a mask of their carries too, and those of three operands read one.
VECTOR_WITH_CARRY: dict[str, Function] = {
    "v_add_co_u32": operator.add,
    "v_sub_co_u32": operator.sub,
    "v_subrev_co_u32": lambda a, b: b - a,
    "v_add_co_ci_u32": lambda a, b, carry: a + b + carry,
    "v_sub_co_ci_u32": lambda a, b, borrow: a - b - borrow,
    "v_subrev_co_ci_u32": lambda a, b, borrow: b - a - borrow,
}

RELATIONS: dict[str, Function] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lg": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


@functools.cache
def comparison(name: str) -> Function | None:
    """The test that an instruction such as `s_cmp_lt_u32` makes, unless it is of floats."""
    parts = re.fullmatch(r"[sv]_cmp([kx]?)_(\w\w)_([iu])(32|64)", name)
    if not parts or parts[2] not in RELATIONS:
        return None
    relation = RELATIONS[parts[2]]
    if parts[3] == "u":
        return relation
    width = int(parts[4])
    right_width = 16 if parts[1] == "k" else width
    return lambda a, b: relation(signed(a, width), signed(b, right_width))
