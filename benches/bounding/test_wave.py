"""Follows small programs whose counts are worked out in the comments. scripts/test runs these."""

import unittest

from . import assembly, costs, plans, wave

LAUNCH = wave.Launch(64, [64, 1, 1], packs_coordinates=False, binding_bytes=[1024], numbers=[3, 5])


def work_of(text: str, launch: wave.Launch = LAUNCH) -> costs.Work:
    program = assembly.parse(text)
    trace = wave.follow(program, launch, most_instructions=10_000)
    assert trace.ended
    return costs.work_of(program, trace, launch.wave_size)


def turns_up_to_s8(start: str) -> int:
    """How often a loop runs whose count `start` leaves in s8."""
    work = work_of(f"""
        {start}
        s_mov_b32 s9, 0
    BB1:
        s_cmp_ge_u32 s9, s8
        s_cbranch_scc1 BB2
        v_fmac_f32_e32 v8, v9, v10
        s_add_u32 s9, s9, 1
        s_branch BB1
    BB2:
        s_endpgm
    """)
    return work.products // 64


class Loops(unittest.TestCase):
    def test_a_scalar_counter_beside_the_guard_of_wgpu(self) -> None:
        work = work_of("""
            s_mov_b64 s[4:5], -1
            s_mov_b32 s6, 0
        BB1:
            s_max_u32 s7, s4, s5
            s_cmp_eq_i32 s4, 0
            s_sub_i32 s5, s5, src_scc
            s_add_u32 s4, s4, -1
            s_cmp_eq_i32 s7, 0
            s_mov_b32 s7, src_scc
            s_cmpk_ge_u32 s6, 0xa0                  ; b58600a0
            s_or_b32 s7, s7, src_scc
            s_cbranch_scc1 BB2
            ds_read_b128 v[4:7], v1 offset:16
            v_fmac_f32_e32 v8, v4, v5
            (then repeated 2 times)
            s_addk_i32 s6, 0x10
            s_branch BB1
        BB2:
            s_endpgm
        """)
        # There are 160 / 16 = 10 turns. Each has 3 products of 2 cycles, and reads 1,024 bytes in 8 cycles.
        assert work == costs.Work(vector_cycles=60, shared_cycles=80, products=30 * 64)

    def test_lanes_leave_a_loop_at_different_times(self) -> None:
        work = work_of("""
            s_mov_b64 s[0:1], exec
        BB1:
            v_cmpx_le_u32_e32 0x50, v0
            s_and_not1_b64 s[0:1], s[0:1], exec
            s_cbranch_scc0 BB2
            s_mov_b64 exec, s[0:1]
            buffer_load_b128 v[4:7], v0, s[4:7], 0 offen
            v_add_nc_u32_e32 v0, 64, v0
            s_branch BB1
        BB2:
            s_endpgm
        """)
        # All 64 lanes load, and then 16 do. That takes 3 comparisons and 2 additions.
        assert work == costs.Work(vector_cycles=10, loaded_bytes=80 * 16)

    def test_a_count_from_the_uniform_buffer(self) -> None:
        start = """
            s_load_dwordx4 s[8:11], s[2:3], 0x10
            s_buffer_load_dwordx2 s[8:9], s[8:11], null
            s_mul_i32 s8, s8, s9
        """
        assert turns_up_to_s8(start) == 3 * 5

    def test_a_count_from_the_length_of_the_prompt(self) -> None:
        start = """
            s_load_dwordx4 s[4:7], s[2:3], null
            s_buffer_load_dword s10, s[4:7], null
            v_med3_f32 v3, 0x43670000, s10, 1.0
            v_cvt_u32_f32_e32 v3, v3
            v_readfirstlane_b32 s8, v3
        """
        assert turns_up_to_s8(start) == 77

    def test_a_count_by_a_carry_and_a_selection(self) -> None:
        start = """
            v_sub_co_u32 v1, vcc, v0, 40
            v_cndmask_b32_e32 v1, 2, v0, vcc
            v_readlane_b32 s8, v1, 39
            v_readlane_b32 s9, v1, 40
            s_add_u32 s8, s8, s9
        """
        # Lane 39 borrows, so it takes its own number. Lane 40 does not, so it takes 2.
        assert turns_up_to_s8(start) == 39 + 2

    def test_a_loop_that_ends_on_data_is_given_up(self) -> None:
        program = assembly.parse("""
        BB1:
            buffer_load_dword v1, v0, s[4:7], 0 offen
            v_readfirstlane_b32 s8, v1
            s_cmp_eq_i32 s8, 0
            s_cbranch_scc1 BB2
            s_branch BB1
        BB2:
            s_endpgm
        """)
        assert not wave.follow(program, LAUNCH, most_instructions=100).ended


class Branches(unittest.TestCase):
    def test_an_if_is_skipped_only_when_no_lane_can_enter(self) -> None:
        # The comparison takes 2 cycles, and the body 8.
        for comparison, cycles in [("lt_u32 vcc, 63", 2), ("lt_u32 vcc, 62", 10), ("lt_f32 vcc, 1.0", 10)]:
            work = work_of(f"""
                v_cmp_{comparison}, v0
                s_and_saveexec_b64 s[0:1], vcc
                s_cbranch_execz BB1
                v_exp_f32_e32 v1, v1
            BB1:
                s_endpgm
            """)
            assert work.vector_cycles == cycles


class Costs(unittest.TestCase):
    def test_halves_and_matrices_in_a_wave_of_32(self) -> None:
        text = """
            v_pk_fma_f16 v1, v2, v3, v1 op_sel_hi:[0,1,1]
            v_fma_mix_f32 v4, v1, 1.0, v4 op_sel_hi:[1,0,0]
            v_dual_mov_b32 v5, 0 :: v_dual_fmac_f32 v6, v7, v8
        (invalid instruction)                        ; 7f603929
            v_wmma_f32_16x16x16_f16 v[16:23], v[24:31], v[32:39], v[16:23]
            ds_load_2addr_b64 v[24:27], v9 offset1:1
            ds_store_b16 v9, v1
            s_endpgm
        """
        work = work_of(text, LAUNCH._replace(wave_size=32))
        assert work == costs.Work(vector_cycles=5 + 32, shared_cycles=4 + 1, products=(2 + 1 + 1) * 32 + 4096)

    def test_a_last_round_of_waves_counts_in_full(self) -> None:
        busy = costs.busy_seconds(costs.Work(vector_cycles=2400, shared_cycles=2400), 81, 384_000)
        # 81 waves are 2 rounds on 80 SIMDs, and 3 on 40 compute units.
        assert busy == {"vector": 2e-6, "shared": 3e-6, "memory": 1e-6}


class Faults(unittest.TestCase):
    def test_only_spills_and_missed_flops_count_against_a_small_kernel(self) -> None:
        large = plans.Kernel("large", 100.0, 1, "vector", 1000, 0, 0, 168, 6, 0, followed=True)
        small = large._replace(name="small", least_ms=1.0, flops=1)
        assert not plans.faults([large, small._replace(registers=256, followed=False)])
        assert plans.faults([large._replace(registers=176), small])
        assert plans.faults([large._replace(followed=False), small])
        assert plans.faults([large, small._replace(spilled_bytes=1024)])
        assert plans.faults([large, small._replace(flops=1000, followed=False)])
