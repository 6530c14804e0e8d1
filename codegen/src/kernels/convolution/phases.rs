//! Upsampling by 2, then a 3×3 convolution. Under each of the four positions of an output pixel in
//! its 2×2 block, the nine taps fall on only four input pixels, so their weights are added up first.

use super::Convolution;
use super::direct::{write_left, write_locate};
use super::transform::{Matrix, write_derived_loader};
use crate::Result;
use crate::kernels::Queue;
use crate::kernels::access::write_joined_input;
use crate::kernels::contraction::{self, Problem, Schedule};
use crate::kernels::shader::Shader;
use crate::kernels::view::View;

/// The two taps of an even pixel, then those of an odd one.
const TAPS: Matrix = &[&[1.0, 0.0, 0.0], &[0.0, 1.0, 1.0], &[1.0, 1.0, 0.0], &[0.0, 0.0, 1.0]];

impl Convolution<'_> {
    pub(super) fn by_phases(
        &self,
        problem: Problem,
        schedule: Schedule,
        queue: &mut dyn Queue,
    ) -> Result<()> {
        let (derived, small) = (self.derive("phases", TAPS, 2, queue)?, &self.sources[0].shape);
        let summary = "Upsampling by 2 and a 3×3 convolution, as four 2×2 convolutions of the small picture.";
        let mut shader = Shader::new(self.name("conv2x2_phases", &self.epilogue), summary);
        write_joined_input(&mut shader, self.sources);
        write_locate(&mut shader, small, small, 2, 1, |y, x| {
            [(format!("{y} + instance / 2u"), 1), (format!("{x} + instance % 2u"), 1)]
        });
        write_left(&mut shader, "vec4f", "quad", true);
        write_derived_loader(&mut shader, &derived);
        self.epilogue.for_part(&self.output.shape, View::phases).write_instanced(
            &mut shader,
            &self.output.phases(),
            2,
        );
        queue.launch(contraction::write(shader, problem, schedule))
    }
}
