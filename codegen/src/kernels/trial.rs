//! A trial is one product of fixed size, in a variant's usual schedule. A loader times the trials of the
//! variants that its device can run, since f16 and matrix units are faster on some GPUs and not on others.

use diffc_ir::DType;

use super::access::Bound;
use super::contraction::{self, Arithmetic, Loaders, Problem};
use super::epilogue::Epilogue;
use super::matrix::BlockedMatrix;
use super::shader::{Access, Launch, wgsl};
use super::view::{Memory, View};
use super::Tuning;

/// The product takes about 1 GFLOP, and has enough tiles to fill a mid-range GPU.
const ROWS: usize = 1024;
const COLUMNS: usize = 1024;
const TERMS: usize = 512;

/// Two f16 of the value 1.
const ONES: u32 = 0x3c00_3c00;

/// A trial's dispatch, and what a correct device makes of it.
pub(crate) struct Trial {
    pub(crate) launch: Launch,
    /// The word that each binding is filled with.
    pub(crate) fills: [u32; 3],
    /// Every element of the result.
    pub(crate) expected: f32,
}

pub(crate) fn trial(tuning: &Tuning) -> Trial {
    let problem = Problem {
        instances: 1,
        rows: ROWS,
        quads: COLUMNS / 4,
        taps: 1,
        depth: TERMS / 4,
        arithmetic: Arithmetic::Float,
        counted: None,
        is_one_sum: false,
    };
    let schedule = tuning.schedule(problem, true);
    let input = View::dense(Memory::Activation(0), &[ROWS, TERMS]).stored_as(DType::F16);
    let matrix = View::dense(Memory::Weight(0), &[COLUMNS, 1, 1, TERMS]).stored_as(DType::F16);
    let output = View::dense(Memory::Activation(1), &[ROWS, COLUMNS]);

    let mut shader = contraction::shader("trial".into(), "A product that is only timed.", schedule);
    let input = Bound::quads(&mut shader, "input", &input, Access::Read);
    let left = input.stored();
    wgsl!(
        shader,
        "
        fn locate(row: u32, tap: u32) -> u32 {{ return row; }}
        fn load_left(place: u32, quad: u32) -> {} {{ return {}; }}",
        left.ty(),
        input.stored_quad("place", "quad"),
    );
    let right = BlockedMatrix::new(&matrix.shape, false).write_loader(&mut shader, &matrix);
    Epilogue::default().write(&mut shader, &output);
    let launch = contraction::write(shader, problem, Loaders { left, right, is_padded: false }, schedule);
    Trial { launch, fills: [ONES, ONES, 0], expected: TERMS as f32 }
}
