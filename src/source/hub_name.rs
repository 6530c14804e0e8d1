//! Tells a model's name on Hugging Face from a path that is mistyped.

use std::path::Path;

/// The owner, name and any revision after an `@`, if a path that does not exist looks like a model on Hugging Face.
pub(super) fn hub_name(path: &Path) -> Option<(&str, &str, Option<&str>)> {
    let text = path.to_str()?;
    let (model, revision) =
        text.split_once('@').map_or((text, None), |(model, revision)| (model, Some(revision)));
    let (owner, name) = model.split_once('/')?;
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let extensions = [
        ".safetensors",
        ".npz",
        ".irpa",
        ".json",
        ".ir",
        ".mlir",
        ".txt",
        ".bin",
        ".ckpt",
        ".pt",
        ".pth",
        ".gguf",
    ];
    let mut words = [owner, name].into_iter().chain(revision.into_iter().flat_map(|own| own.split('/')));
    (words.all(is_word) && !extensions.iter().any(|end| name.ends_with(end)))
        .then_some((owner, name, revision))
}
