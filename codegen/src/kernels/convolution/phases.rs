//! This algorithm computes upsampling by 2 and then a 3×3 convolution, without upsampling anything.
//!
//! An output pixel's phase is its position in its 2×2 block. In each phase, the nine taps fall on only four
//! pixels of the small input. So their weights are added up beforehand, and each phase is a 2×2 convolution.

use super::Convolution;
use super::direct::{FirstTap, pixel_of_row, write_locate};
use super::transform::{Matrix, write_derived_loader};
use crate::Result;
use crate::kernels::Queue;
use crate::kernels::access::write_left_loader;
use crate::kernels::contraction::{self, Loaders, Problem, Schedule};
use crate::kernels::view::View;

/// Along one axis, this makes the two taps of an even pixel and the two of an odd pixel from the three taps.
const TAPS: Matrix = &[&[1.0, 0.0, 0.0], &[0.0, 1.0, 1.0], &[1.0, 1.0, 0.0], &[0.0, 0.0, 1.0]];

impl Convolution<'_> {
    pub(super) fn by_phases(
        &self,
        problem: Problem,
        schedule: Schedule,
        queue: &mut dyn Queue,
    ) -> Result<()> {
        let derived = self.derive("phases", TAPS, 2, schedule, queue)?;
        let summary = "Upsampling by 2 and a 3×3 convolution, as four 2×2 convolutions of the small picture.";
        let mut shader = contraction::shader(self.name("conv2x2_phases", &self.epilogue), summary, schedule);
        let left = write_left_loader(&mut shader, self.sources);

        // Each instance is one phase. The taps of an odd pixel start one input pixel later.
        let small = &self.sources[0].shape;
        let [y, x] = pixel_of_row(small);
        let first_tap = FirstTap {
            y: format!("{y} + instance / 2u"),
            x: format!("{x} + instance % 2u"),
            top: 1,
            left: 1,
        };
        write_locate(&mut shader, small, small, 2, 1, &first_tap);
        let right = write_derived_loader(&mut shader, &derived);

        let epilogue = self.epilogue.for_part(&self.output.shape, View::phases);
        epilogue.write_instanced(&mut shader, &self.output.phases(), 2);
        queue.launch(contraction::write(shader, problem, Loaders { left, right, is_padded: true }, schedule))
    }
}
