//! These kernels compute convolutions and linear layers. A linear layer is a 1×1 convolution.
//!
//! Every algorithm turns a convolution into matrix products, and writes the loaders that `contraction` needs
//! for those. `choice` picks the algorithm and the schedule with the least estimated time. For a 3×3
//! convolution from 320 to 640 channels with a result of 64×64 pixels, the products are:
//!
//! ```text
//! direct      1 product  of 4096 × 2880 by 2880 × 640    a row for each pixel
//! winograd   36 products of  256 ×  320 by  320 × 640    a row for each tile of 4×4 pixels
//! phases      4 products of 1024 × 1280 by 1280 × 640    only where the input is first upsampled by 2
//! ```
//!
//! The last two multiply by transformed weights, which a kernel of `transform` makes. On a GPU it does so
//! just before each use, and on a software adapter once, when the stage is loaded.

mod choice;
mod direct;
mod phases;
mod transform;
mod winograd;

use diffc_ir::Window;

pub(crate) use self::choice::Algorithm;
pub use self::choice::{Choice, Shape};
use super::epilogue::Epilogue;
use super::shader::extents;
use super::view::View;
use super::{Queue, Tuning};
use crate::Result;

/// One convolution, with views of everything that it reads and writes.
pub(super) struct Convolution<'a> {
    /// The input is these views, joined along their channels.
    pub(super) sources: &'a [View],
    /// A norm's coefficients and the steps after that norm, if Winograd's input transform applies them.
    pub(super) norm: Option<(&'a View, Epilogue)>,
    /// The zero points, if the sums are integers, and then the matrix under its unblocked shape.
    pub(super) weights: &'a [View],
    /// If the only source may be given short along axis 1, this holds its length. The rest is zeros.
    pub(super) length: Option<&'a View>,
    pub(super) window: Window,
    pub(super) epilogue: Epilogue,
    pub(super) output: &'a View,
    pub(super) tuning: &'a Tuning,
}

impl Convolution<'_> {
    pub(super) fn compute(&self, queue: &mut dyn Queue) -> Result<()> {
        let tuning = self.tuning;
        let matrix = self.matrix();
        let is_integer = self.zero_points().is_some();
        let shape = Shape::new(&matrix.shape, matrix.dtype, is_integer, self.window, &self.output.shape);
        let Choice { algorithm, schedule } = tuning.choose(&shape);
        let problem = shape.problem(algorithm, tuning);
        match algorithm {
            Algorithm::Direct { .. } => self.directly(problem, schedule, queue),
            Algorithm::Phases => self.by_phases(problem, schedule, queue),
            Algorithm::Winograd { side } => self.by_winograd(side, problem, schedule, queue),
        }
    }

    fn matrix(&self) -> &View {
        &self.weights[self.weights.len() - 1]
    }

    /// The weights' zero points, which only integer sums have.
    fn zero_points(&self) -> Option<&View> {
        if self.weights.len() > 1 { Some(&self.weights[0]) } else { None }
    }

    /// A kernel's name, such as `conv3x3_8_to_1x64x64x8_bias` for the kind `conv3x3`.
    fn name(&self, kind: &str, epilogue: &Epilogue) -> String {
        format!(
            "{kind}_{}_to_{}{}",
            self.matrix().columns(),
            extents(&self.output.shape),
            epilogue.suffix(self.output)
        )
    }
}
