//! Which parts a file holds, and of which architectures. Structure tells, never width.

use std::rc::Rc;

use super::naming::Naming;
use super::tensors::{OTHER_ARCHITECTURES, Tensors};
use crate::error::{Error, Result};
use crate::source::{Checkpoint, Family, Part};

/// Which Stable Diffusion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lineage {
    Sd1,
    Sd2,
    Xl,
}

impl Lineage {
    /// The family, and what in a UNet tells it.
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Sd1 => "SD 1, whose UNet has convolutional projections",
            Self::Sd2 => "SD 2, whose UNet has linear projections",
            Self::Xl => "SDXL, whose UNet has an added embedding",
        }
    }
}

fn has_transformers(file: &Checkpoint) -> bool {
    const BLOCKS: [&str; 6] =
        ["down_blocks", "mid_block", "up_blocks", "input_blocks", "middle_block", "output_blocks"];
    let is_inside = |before: &str| before.split('.').any(|segment| BLOCKS.contains(&segment));
    file.names()
        .filter_map(|name| name.split_once(".transformer_blocks."))
        .any(|(before, _)| is_inside(before))
}

/// Each part that a file's names show. A plain UNet beside any other is not one: what it denoises
/// is not a picture, and diffc has no pipeline for it.
pub(super) fn recognise(file: &Rc<Checkpoint>) -> Result<Vec<(Part, Family, Tensors)>> {
    let find = |part, family| {
        Ok::<_, Error>(
            Naming::find(file, family)?
                .map(|naming| (part, family, Tensors::under(file, naming, Some(family)))),
        )
    };
    let unet = if has_transformers(file) { find(Part::Unet, Family::ConditionalUnet)? } else { None };
    let is_xl = unet.as_ref().map(|(_, _, unet)| unet.has("add_embedding"));
    let text = text_encoders(file, is_xl)?.map(|(part, tensors)| (part, Family::TextEncoder, tensors));
    let parts: Vec<_> = text.chain(unet).chain(find(Part::Vae, Family::Autoencoder)?).collect();
    Ok(if parts.is_empty() { find(Part::Unet, Family::Unet)?.into_iter().collect() } else { parts })
}

/// SDXL's second encoder is the one with a projection, or of two such the wider.
fn text_encoders(
    file: &Rc<Checkpoint>,
    is_xl: Option<bool>,
) -> Result<impl Iterator<Item = (Part, Tensors)>> {
    let namings = Naming::of_text_encoders(file).into_iter();
    let mut found: Vec<Tensors> =
        namings.map(|naming| Tensors::under(file, naming, Some(Family::TextEncoder))).collect();
    let projects = |tensors: &Tensors| tensors.has_tensor("text_projection.weight");
    found.sort_by_key(|tensors| (projects(tensors), tensors.shape("final_layer_norm.weight")));
    let first = match &found[..] {
        [_, _, _, ..] => {
            return Err(Error::Model(format!(
                "{:?} holds {} text encoders, and no model has more than two; remove the spare ones",
                file.path,
                found.len()
            )));
        }
        // OpenCLIP's files have a projection whether or not it is used, so there only the place tells.
        [only] if projects(only) => is_xl
            .unwrap_or(!only.naming.is_open_clip() || only.naming.prefix().contains("embedders.1."))
            .into(),
        _ => 0,
    };
    Ok([Part::TextEncoder, Part::TextEncoder2].into_iter().skip(first).zip(found))
}

pub(super) fn unknown(file: &Checkpoint) -> Error {
    Error::Model(format!(
        "{:?} is of no architecture that diffc knows: none of its {} tensors has a name from one. It comes closest to neither \
         UNet2DModel or UNet2DConditionModel (\"conv_in.weight\" is missing), nor AutoencoderKL (\"encoder.conv_in.weight\" \
         and \"decoder.conv_in.weight\" are), nor CLIPTextModel (\"token_embedding.weight\" is). {OTHER_ARCHITECTURES}",
        file.path,
        file.names().len()
    ))
}
