//! Which reference pictures an artifact takes. Shapes are static, so the autoencoder is compiled for each size of
//! reference, and the transformer for a few amounts of room, which references of any sizes may share.

use crate::models::networks::flux2::Flux2;
use crate::models::sizes::{self, Sizing};
use crate::models::Choices;
use crate::{Failure, Result, Size};

const MOST_REFERENCES: usize = 16;

#[derive(Default)]
pub(super) struct References {
    pub(super) most: usize,
    pub(super) sizes: Vec<Size>,
    /// The tokens that each instance of the transformer has room for, from the least up.
    pub(super) rooms: Vec<usize>,
}

/// The size of the first reference that is about to be painted with, which is the picture's default.
pub(super) fn first_size(choices: &Choices, transformer: &Flux2) -> Result<Option<Size>> {
    for &size in &choices.reference_sizes {
        sizes::check_reference(size)?;
    }
    Ok(choices.reference_sizes.first().map(|&size| as_encoded(size, transformer)))
}

fn as_encoded(size: Size, transformer: &Flux2) -> Size {
    sizes::cropped(sizes::within_reference_area(size), transformer.factor())
}

impl References {
    /// References that are at hand get exactly their sizes. Otherwise they may have any size that is `painted`.
    pub(super) fn take(choices: &mut Choices, transformer: &Flux2, painted: &[Size]) -> Result<Self> {
        let given = std::mem::take(&mut choices.reference_sizes);
        let most = choices.max_references.take().map_or(given.len(), |most| most as usize);
        if most > MOST_REFERENCES {
            let message = format!("a picture may have at most {MOST_REFERENCES} references, not {most}");
            return Err(Failure::options(message).with_setting("max_references").with_limit(MOST_REFERENCES as u64));
        }
        if most == 0 {
            return Ok(Self::default());
        }

        let mut sizes = Vec::new();
        let mut tokens = Vec::new();
        for &size in if given.is_empty() { painted } else { &given } {
            let size = as_encoded(size, transformer);
            let (rows, columns) = transformer.grid(size);
            tokens.push(rows * columns);
            if !sizes.contains(&size) {
                sizes.push(size);
            }
        }
        if !given.is_empty() {
            return Ok(Self { most: most.min(given.len()), sizes, rooms: vec![tokens.iter().take(most).sum()] });
        }
        let largest = tokens.into_iter().max().unwrap_or(0);
        Ok(Self { most, sizes, rooms: (1..=most).map(|count| count * largest).collect() })
    }
}
