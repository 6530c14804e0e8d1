//! The pictures that a model edits or draws on. Unlike an `image`, each has a size of its own.

use super::{Settings, inconsistent};
use crate::Failure;
use crate::format::recipe::{ControlKind, REFERENCE, Recipe};
use crate::format::spell_size;

/// RGB bytes, in rows from the top.
#[derive(Clone, Debug)]
pub(super) struct Reference {
    pub(super) width: u32,
    pub(super) height: u32,
    pub(super) pixels: Vec<u8>,
}

/// Fails if the settings have more references than the recipe takes.
pub(super) fn check_count(recipe: &Recipe, settings: &Settings) -> Result<(), Failure> {
    let count = settings.references.len();
    let Some(ControlKind::References { most, .. }) = recipe.controls.get(REFERENCE).map(|own| &own.kind)
    else {
        return Ok(());
    };
    if count <= *most {
        return Ok(());
    }
    let problem = format!(
        "the artifact takes {most} reference pictures, not {count}; compile it with the option `max_references` {count}"
    );
    Err(Failure {
        limit: Some(*most as u64),
        needed: Some(count as u64),
        ..Failure::of_setting(REFERENCE, problem)
    })
}

impl Reference {
    /// Its width and height once it is cropped to whole tokens. The recipe must take that size.
    pub(super) fn size(&self, recipe: &Recipe) -> Result<(u32, u32), Failure> {
        let Some(ControlKind::References { sizes, multiple: multiple @ 1.., .. }) =
            recipe.controls.get(REFERENCE).map(|own| &own.kind)
        else {
            return Err(inconsistent("reads a reference, and takes none"));
        };
        let own = spell_size((self.width, self.height));
        let needed = 3 * u128::from(self.width) * u128::from(self.height);
        if self.pixels.len() as u128 != needed {
            let problem =
                format!("a reference of {own} needs {needed} bytes of RGB, but has {}", self.pixels.len());
            return Err(Failure {
                needed: needed.try_into().ok(),
                ..Failure::of_setting(REFERENCE, problem)
            });
        }
        let size = (self.width / multiple * multiple, self.height / multiple * multiple);
        if sizes.contains(&size) {
            return Ok(size);
        }
        let sizes: Vec<String> = sizes.iter().copied().map(spell_size).collect();
        let problem = format!(
            "a reference is {own}, but the artifact takes them at {}; resize it to that",
            sizes.join(" or ")
        );
        Err(Failure::of_setting(REFERENCE, problem))
    }

    /// The pixels of its middle, at a size that is no larger than its own.
    pub(super) fn cropped(&self, width: usize, height: usize) -> Vec<u8> {
        let left = (self.width as usize - width) / 2;
        let top = (self.height as usize - height) / 2;
        let mut pixels = Vec::new();
        for row in self.pixels.chunks(3 * self.width as usize).skip(top).take(height) {
            pixels.extend(&row[3 * left..][..3 * width]);
        }
        pixels
    }
}
