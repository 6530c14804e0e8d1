//! What a caller chooses about a picture.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// A way from noise to a picture. Each is the diffusers scheduler of the same name, built from the
/// model's scheduler config.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sampler {
    /// `DDPMScheduler`, which adds fresh noise at every step.
    Ddpm,
    /// `DDIMScheduler` with η = 0, which adds none.
    Ddim,
}

impl Sampler {
    const ALL: [Self; 2] = [Self::Ddpm, Self::Ddim];
}

impl fmt::Display for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ddpm => "ddpm",
            Self::Ddim => "ddim",
        })
    }
}

impl FromStr for Sampler {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL
            .into_iter()
            .find(|sampler| name.trim().eq_ignore_ascii_case(&sampler.to_string()))
            .ok_or_else(|| {
                let names = Self::ALL.map(|sampler| sampler.to_string()).join(", ");
                Error::Request(format!("there is no sampler {name:?}; choose one of: {names}"))
            })
    }
}

/// The settings of one picture. What is not set is the artifact's default.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Settings {
    pub(super) seed: u64,
    pub(super) steps: Option<u32>,
    pub(super) sampler: Option<Sampler>,
    pub(super) size: Option<(usize, usize)>,
}

impl Settings {
    /// The noise is that of `torch.Generator().manual_seed(seed)`. The default is 0.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How many steps to take.
    pub fn steps(self, steps: u32) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Which sampler to use.
    pub fn sampler(self, sampler: Sampler) -> Self {
        Self { sampler: Some(sampler), ..self }
    }

    /// One of the sizes that the artifact was compiled for.
    pub fn size(self, width: u32, height: u32) -> Self {
        Self { size: Some((width as usize, height as usize)), ..self }
    }
}
