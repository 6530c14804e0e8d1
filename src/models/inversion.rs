//! Textual inversions: a few vectors that stand for a word's token embeddings.

use std::path::{Path, PathBuf};

use crate::source::{self, Checkpoint, Downloads};
use crate::{Failure, Result};

/// A1111's names for the only tensor, in a pickle and in safetensors.
const A1111_NAMES: [&str; 2] = ["string_to_param.*", "emb_params"];
/// The tensors of an inversion for SDXL, by their text encoders' keys.
const SDXL_NAMES: [(&str, &str); 2] = [("text_encoder", "clip_l"), ("text_encoder_2", "clip_g")];
/// As many as one chunk of a prompt holds.
const MOST_VECTORS: usize = 75;

#[derive(Clone)]
pub(crate) struct Inversion {
    path: PathBuf,
    /// What prompts call it: its file's stem, ComfyUI's spelling of that, and any token that diffusers stored.
    pub(crate) words: Vec<String>,
    /// Each is for the text encoder of that key, or for a model's only one.
    vectors: Vec<(Option<&'static str>, Vectors)>,
}

#[derive(Clone)]
pub(crate) struct Vectors {
    pub(crate) count: u16,
    width: usize,
    pub(crate) values: Vec<f32>,
}

fn refusal(path: &Path, problem: &str) -> Failure {
    Failure::options(format!("the embedding {path:?} {problem}")).with_setting("embedding")
}

/// Fails if two of them would be called by one word.
pub(super) fn read_all(paths: &[PathBuf], downloads: Downloads) -> Result<Vec<Inversion>> {
    let mut inversions: Vec<Inversion> = Vec::new();
    for path in paths {
        let inversion = Inversion::read(path, downloads)?;
        for earlier in &inversions {
            if let Some(word) = inversion.words.iter().find(|word| earlier.words.contains(word)) {
                let problem =
                    format!("is called {word:?}, and so is {:?}; rename one, or leave it out", earlier.path);
                return Err(refusal(path, &problem));
            }
        }
        inversions.push(inversion);
    }
    Ok(inversions)
}

impl Inversion {
    fn read(path: &Path, downloads: Downloads) -> Result<Self> {
        let file = source::open_weights_file(&source::local_file(path, downloads)?)?;
        let stem = file.path.file_stem().unwrap_or_default().to_string_lossy().trim().to_lowercase();
        let mut words = vec![stem.clone(), format!("embedding:{stem}")];

        let mut names: Vec<(Option<&'static str>, &str)> = Vec::new();
        names.extend(
            SDXL_NAMES.iter().filter(|(_, name)| file.has(name)).map(|&(key, name)| (Some(key), name)),
        );
        if names.is_empty() {
            let all: Vec<&str> = file.names().collect();
            let name = match (A1111_NAMES.into_iter().find(|name| file.has(name)), &all[..]) {
                (Some(name), _) => name,
                (None, &[token]) => {
                    words.extend(Some(token.to_lowercase()).filter(|token| !words.contains(token)));
                    token
                }
                _ => {
                    let problem = format!(
                        "has {} tensors, and none is named as a textual inversion's; a LoRA goes with the option `lora`",
                        all.len()
                    );
                    return Err(refusal(path, &problem));
                }
            };
            names.push((None, name));
        }

        let mut vectors = Vec::new();
        for (key, name) in names {
            vectors.push((key, Vectors::read(path, &file, name)?));
        }
        Ok(Self { path: path.into(), words, vectors })
    }

    /// Its vectors for the text encoder of this key and width.
    pub(crate) fn vectors_for(&self, encoder: &str, width: usize) -> Result<&Vectors> {
        let Some((_, vectors)) = self.vectors.iter().find(|(key, _)| key.is_none_or(|key| key == encoder))
        else {
            let problem = format!("has no vectors for `{encoder}`, which takes those of width {width}");
            return Err(refusal(&self.path, &problem));
        };
        if vectors.width != width {
            let problem = format!(
                "has vectors of width {}, but `{encoder}` takes those of width {width}, so it is for another family \
                 of model",
                vectors.width
            );
            return Err(refusal(&self.path, &problem));
        }
        Ok(vectors)
    }

    /// Fails if it has vectors for SDXL's second encoder, whose model's first would give them another meaning.
    pub(crate) fn refuse_second_encoder(&self, width: usize) -> Result<()> {
        let Some((_, vectors)) = self.vectors.iter().find(|(key, _)| *key == Some(SDXL_NAMES[1].0)) else {
            return Ok(());
        };
        let problem = format!(
            "is for SDXL, with vectors of width {} for its second text encoder; this model has only one, of width {width}",
            vectors.width
        );
        Err(refusal(&self.path, &problem))
    }

    pub(super) fn note(&self) -> String {
        let words: Vec<String> = self.words.iter().map(|word| format!("{word:?}")).collect();
        let count = self.vectors[0].1.count;
        format!(
            "the embedding {:?} takes {count} tokens; a prompt calls it as {}",
            self.path,
            words.join(" or ")
        )
    }
}

impl Vectors {
    fn read(path: &Path, file: &Checkpoint, name: &str) -> Result<Self> {
        let (count, width) = match file.shape(name).unwrap_or_default() {
            &[width] => (1, width),
            &[count @ 1..=MOST_VECTORS, width] => (count, width),
            shape => {
                let problem =
                    format!("has {name:?} of shape {shape:?}, which is not 1 to {MOST_VECTORS} vectors");
                return Err(refusal(path, &problem).with_tensor(name));
            }
        };
        Ok(Self { count: count as u16, width, values: file.weight(name, count * width)? })
    }
}
