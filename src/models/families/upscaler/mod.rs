//! An upscaler: one network from a picture to a larger one. It is compiled for one tile, and takes a picture of any size.

mod reach;
pub(super) mod tiling;

use std::rc::Rc;

use super::{Family, Part, Pipeline};
use crate::models::networks::settings::sample_size;
use crate::models::networks::upscaler::{self, UPSCALER, Upscaler};
use crate::models::parts::Parts;
use crate::models::recipe::Painting;
use crate::models::sizes::{self, Sizing};
use crate::models::tensors::Tensors;
use crate::models::{Choices, Stage};
use crate::source::Checkpoint;
use crate::{Failure, Result, Size};

const TILE_SIDE: u32 = 256;

pub(super) const FAMILY: Family = Family {
    parts: &[Part::new(UPSCALER, &upscaler::NETWORK)],
    denoiser: None,
    pipelines: &[],
    inert_keys: &[],
    recognise,
    read,
};

fn recognise(file: &Rc<Checkpoint>) -> Result<Vec<(&'static str, Tensors)>> {
    Ok(Vec::from_iter(Tensors::find(file, &upscaler::NETWORK)?.map(|tensors| (UPSCALER, tensors))))
}

struct Tiled {
    network: Upscaler,
    tile: Size,
}

impl Sizing for Tiled {
    fn factor(&self) -> u32 {
        self.network.factor() as u32
    }

    fn stated_size(&self) -> Option<Size> {
        Some(self.tile)
    }

    fn usual_side(&self) -> u32 {
        TILE_SIDE
    }

    fn pixels_per_element(&self, _: usize) -> Option<u32> {
        None
    }
}

fn read(parts: &mut Parts, choices: &mut Choices, assumptions: &mut Vec<String>) -> Result<Box<dyn Pipeline>> {
    if choices.sizes.len() > 1 {
        let message = "an upscaler takes pictures of any size, and its one size is that of a tile; give the option `size` once";
        return Err(Failure::options(message).with_setting("size"));
    }
    let mut config = parts.config(UPSCALER, assumptions, upscaler::infer)?.clone();
    let mut tile = sample_size(&mut config)?.unwrap_or(Size { width: TILE_SIDE, height: TILE_SIDE });
    let network = Upscaler::from_config(config)?;
    // A tile need be no larger than the picture that is about to be taken.
    if let Some(picture) = choices.picture_size {
        let side = |tile: u32, picture: u32| tile.min(picture.next_multiple_of(network.factor() as u32));
        tile = Size { width: side(tile.width, picture.width), height: side(tile.height, picture.height) };
    }
    let mut model = Tiled { network, tile };
    model.tile = sizes::choose(parts, UPSCALER, &model, &choices.sizes, None, assumptions)?[0];
    Ok(Box::new(model))
}

impl Pipeline for Tiled {
    fn architecture(&self) -> &'static str {
        self.network.class()
    }

    fn stages(&self) -> Result<Vec<(&'static str, Vec<Stage>)>> {
        let stage = Stage::build(&upscaler::MODULES, &[self.tile], |tile| tiling::masked(&self.network.build(tile)?))?;
        Ok(vec![(UPSCALER, vec![Stage { traits: upscaler::TRAITS, ..stage }])])
    }

    fn painting(&self, _: &Parts, stages: &[Stage], choices: &Choices, assumptions: &mut Vec<String>) -> Result<Painting> {
        Ok(tiling::painting(&stages[0].instances[0].graph, choices.picture_size, assumptions))
    }
}
