//! Which timesteps a run visits, from the noisiest down, rounded as NumPy rounds them.

use super::Course;
use crate::Failure;
use crate::format::Spacing;

impl Course<'_> {
    /// The first `count` of `points` timesteps. Those of `linspace` may lie between trained ones, and
    /// `steps_offset` may put the first of `leading` past them.
    pub(super) fn spaced(&self, points: usize) -> Vec<f64> {
        let (trained, offset) = (self.alphas.len(), self.schedule.steps_offset);
        let timestep = |index: usize| match self.schedule.spacing {
            Spacing::Leading => ((points - 1 - index) * (trained / points)) as f64 + f64::from(offset),
            Spacing::Linspace => {
                let last = (trained - 1) as f64;
                last.min((points - 1 - index) as f64 * (last / (points - 1).max(1) as f64))
            }
            Spacing::Trailing => {
                // `arange` takes its increment from the difference of its first two values.
                let first = trained as f64;
                let increment = (first - first / self.count as f64) - first;
                (first + index as f64 * increment).round_ties_even() - 1.0
            }
        };
        (0..self.count).map(timestep).collect()
    }

    /// A whole timestep for each step, the skipped ones included. Those that are run are trained ones.
    pub(super) fn timesteps(&self) -> Result<Vec<usize>, Failure> {
        let timesteps: Vec<usize> =
            self.spaced(self.count).iter().map(|timestep| timestep.round_ties_even() as usize).collect();
        self.check_start(timesteps[self.skipped])?;
        Ok(timesteps)
    }

    /// Refuses to start at a timestep that has no ᾱ.
    pub(super) fn check_start(&self, timestep: usize) -> Result<(), Failure> {
        if timestep >= self.alphas.len() {
            return Err(Failure::of_setting(
                "steps",
                format!(
                    "with steps_offset {}, {} steps start past the model's last timestep; take fewer",
                    self.schedule.steps_offset, self.count
                ),
            ));
        }
        Ok(())
    }

    /// How far DDIM and PNDM step back, wherever the next timestep is.
    pub(super) fn stride(&self) -> usize {
        self.alphas.len() / self.count
    }

    /// ᾱ at a timestep, where `None` is before the first.
    pub(super) fn alpha_or_final(&self, timestep: Option<usize>) -> f32 {
        let last = if self.schedule.set_alpha_to_one { 1.0 } else { self.alphas[0] };
        timestep.map_or(last, |timestep| self.alphas[timestep])
    }
}
