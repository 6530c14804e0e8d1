//! Which timesteps a run visits, from the noisiest down, rounded as NumPy rounds them.

use super::Course;
use crate::Error;
use crate::format::Spacing;

impl Course<'_> {
    /// The first `count` of `points` timesteps. Those of `linspace` may lie between trained ones.
    pub(super) fn spaced(&self, points: usize) -> Result<Vec<f64>, Error> {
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
        if timestep(0) >= trained as f64 {
            return Err(Error::Request(format!(
                "with steps_offset {offset}, {} steps start past the model's last timestep; take fewer",
                self.count
            )));
        }
        Ok((0..self.count).map(timestep).collect())
    }

    /// A trained timestep for each step, the skipped ones included.
    pub(super) fn timesteps(&self) -> Result<Vec<usize>, Error> {
        Ok(self.spaced(self.count)?.iter().map(|timestep| timestep.round_ties_even() as usize).collect())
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
