//! Convolutions and linear layers. Each algorithm is loaders for the contraction generator.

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

pub(super) struct Convolution<'a> {
    pub(super) sources: &'a [View],
    /// A norm's coefficients and the steps after it, where Winograd's input transform applies them.
    pub(super) norm: Option<(&'a View, Epilogue)>,
    /// They end with the matrix, under its unblocked shape. For integer sums its zero points come first.
    pub(super) weights: &'a [View],
    /// How much of its one source's axis 1 is given. The rest is zeros.
    pub(super) length: Option<&'a View>,
    pub(super) window: Window,
    pub(super) epilogue: Epilogue,
    pub(super) output: &'a View,
}

impl Convolution<'_> {
    pub(super) fn compute(&self, tuning: &Tuning, queue: &mut dyn Queue) -> Result<()> {
        let (matrix, is_integer) = (self.matrix(), self.weights.len() > 1);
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

    /// A kernel's name, from what it is.
    fn name(&self, kind: &str, epilogue: &Epilogue) -> String {
        format!(
            "{kind}_{}_to_{}{}",
            self.matrix().columns(),
            extents(&self.output.shape),
            epilogue.suffix(self.output)
        )
    }
}
