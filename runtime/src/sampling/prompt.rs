//! From prompts to the denoiser's context.
//!
//! A long prompt is encoded in chunks, each between its own start and end token, and their states
//! are joined. The shorter of the two prompts gets empty chunks. The first chunk gives the pooled state.

use super::{Job, Settings};
use crate::format::{CONTEXT, HIDDEN_STATES, INDEX_FILE, INPUT_IDS, POOLED, Text, Tokenizer};
use crate::inputs::Tensors;
use crate::tokenizer::Encoder;
use crate::{Error, Progress, Tensor};

/// Longer text is refused without being tokenized.
const MAX_PROMPT_BYTES: usize = 1 << 20;

pub(super) struct Prompts<'a> {
    text: &'a Text,
    pub(super) guidance: f32,
    /// For each encoder, the ids of the negative prompt and of the prompt. `None` stands for zeros.
    ids: Vec<[Option<Vec<u32>>; 2]>,
}

impl<'a> Prompts<'a> {
    pub(super) fn new(
        text: &'a Text,
        settings: &Settings,
        tables: &dyn Fn(&Tokenizer) -> Result<Vec<u8>, Error>,
    ) -> Result<Self, Error> {
        let guidance = settings.guidance.unwrap_or(text.default_guidance);
        if !guidance.is_finite() {
            return Err(Error::Request(format!(
                "the guidance is {guidance}; give --guidance a finite number"
            )));
        }
        if text.chunk < 3 || text.encoders.is_empty() {
            return Err(Error::damaged(INDEX_FILE, "has no room for a prompt"));
        }
        let negative = settings.negative.as_deref().or((!text.zero_negative).then_some(""));
        let prompt = Some(settings.prompt.as_deref().unwrap_or_default());

        let mut ids = Vec::new();
        for encoder in &text.encoders {
            let encoder = Encoder::new(&encoder.tokenizer, &tables(&encoder.tokenizer)?)?;
            let encode = |which: &str, prompt: Option<&str>| {
                let too_long = |length: String| {
                    Error::Request(format!(
                        "the {which} is {length} long, but the model is compiled for {} tokens; shorten it, or \
                         compile with a larger --max-tokens",
                        text.max_tokens
                    ))
                };
                match prompt {
                    Some(prompt) if prompt.len() > MAX_PROMPT_BYTES => {
                        Err(too_long(format!("{} bytes", prompt.len())))
                    }
                    _ => match prompt.map(|prompt| encoder.encode(prompt)) {
                        Some(ids) if ids.len() > text.max_tokens => {
                            Err(too_long(format!("{} tokens", ids.len())))
                        }
                        ids => Ok(ids),
                    },
                }
            };
            ids.push([encode("negative prompt", negative)?, encode("prompt", prompt)?]);
        }
        Ok(Self { text, guidance, ids })
    }

    /// The denoiser's inputs: of the prompt alone at batch 1, and of both prompts at batch 2.
    pub(super) fn encode(&self, job: &mut Job<'_, '_>, batch: usize) -> Result<Tensors, Error> {
        let (length, room) = (self.text.chunk, self.text.chunk - 2);
        let longest = self.ids.iter().flat_map(|ids| &ids[2 - batch..]).flatten().map(Vec::len).max();
        let chunks = longest.unwrap_or(0).div_ceil(room).max(1);

        // Each token's state, which every encoder adds its channels to.
        let (mut rows, mut inputs) = (vec![Vec::new(); batch * chunks * length], Tensors::new());
        for (encoder, ids) in self.text.encoders.iter().zip(&self.ids) {
            let mut runs: Vec<Option<Tensors>> = Vec::new();
            for (ids, chunk) in
                ids[2 - batch..].iter().flat_map(|ids| (0..chunks).map(move |chunk| (ids, chunk)))
            {
                let run = ids.as_ref().map(|ids| {
                    let own = ids.chunks(room).nth(chunk).unwrap_or_default();
                    let ids = Tensor::new([1, length], frame(&encoder.tokenizer, own, length))?;
                    job.run(Progress::Encoding {}, &encoder.stage, [(INPUT_IDS.into(), ids)].into())
                });
                runs.push(run.transpose()?);
            }

            let states = joined(runs.iter(), HIDDEN_STATES).filter(|states| states.len() >= rows.len());
            let states =
                states.ok_or_else(|| Error::damaged(INDEX_FILE, "has a text encoder without states"))?;
            let width = states.len() / rows.len();
            rows.iter_mut().zip(states.chunks(width)).for_each(|(row, own)| row.extend_from_slice(own));
            if let Some(pooled) = joined(runs.iter().step_by(chunks), POOLED) {
                inputs.insert(POOLED.into(), Tensor::new([batch, pooled.len() / batch], pooled)?);
            }
        }
        inputs.insert(CONTEXT.into(), Tensor::new([batch, chunks * length, rows[0].len()], rows.concat())?);
        Ok(inputs)
    }
}

/// One chunk's ids, as the encoder takes them.
fn frame(tokenizer: &Tokenizer, ids: &[u32], length: usize) -> Vec<f32> {
    let framed = [&tokenizer.start].into_iter().chain(ids).chain([&tokenizer.end]);
    framed.chain(std::iter::repeat(&tokenizer.pad)).take(length).map(|&id| id as f32).collect()
}

/// One output of several runs end to end, with zeros for each run that was not made.
fn joined<'a>(runs: impl Iterator<Item = &'a Option<Tensors>>, output: &str) -> Option<Vec<f32>> {
    let parts: Vec<Option<&[f32]>> = runs.map(|run| Some(&run.as_ref()?.get(output)?.data[..])).collect();
    let zeros = vec![0.0; parts.iter().flatten().next()?.len()];
    Some(parts.iter().flat_map(|part| part.unwrap_or(&zeros)).copied().collect())
}
