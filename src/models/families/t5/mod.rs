//! T5's encoder alone. It runs, and does not paint.

use std::rc::Rc;

use super::{Family, Part, Pipeline};
use crate::Result;
use crate::models::networks::t5::{self, T5};
use crate::models::parts::Parts;
use crate::models::recipe::Painting;
use crate::models::tensors::Tensors;
use crate::models::{Choices, Stage};
use crate::source::Checkpoint;

const TEXT_ENCODER: &str = "text_encoder";
/// FLUX.1's.
const TEXT_TOKENS: usize = 512;

pub(super) const FAMILY: Family = Family {
    parts: &[Part { tokenizer: Some("tokenizer"), ..Part::new(TEXT_ENCODER, &t5::NETWORK) }],
    denoiser: None,
    pipelines: &[],
    inert_keys: &[],
    recognise,
    read,
};

fn recognise(file: &Rc<Checkpoint>) -> Result<Vec<(&'static str, Tensors)>> {
    Ok(Vec::from_iter(Tensors::find(file, &t5::NETWORK)?.map(|tensors| (TEXT_ENCODER, tensors))))
}

fn read(parts: &mut Parts, choices: &mut Choices, assumptions: &mut Vec<String>) -> Result<Box<dyn Pipeline>> {
    let encoder = T5::read(parts, TEXT_ENCODER, choices.max_tokens.unwrap_or(TEXT_TOKENS), assumptions)?;
    parts.note_inferred(assumptions);
    Ok(Box::new(encoder))
}

impl Pipeline for T5 {
    fn architecture(&self) -> &'static str {
        t5::NETWORK.class()
    }

    fn stages(&self) -> Result<Vec<(&'static str, Vec<Stage>)>> {
        Ok(vec![(TEXT_ENCODER, vec![self.stage()?])])
    }

    fn painting(&self, _: &Parts, _: &[Stage], _: &Choices, _: &mut Vec<String>) -> Result<Painting> {
        Ok(Painting::impossible(
            "it is T5's encoder, and has no transformer; give it to FLUX.1 as the option `text_encoder_2`, or to SD 3 \
             as the option `text_encoder_3`",
        ))
    }
}
