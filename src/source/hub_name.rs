//! Tells a model or a file on Hugging Face from a path that is mistyped.

use std::path::Path;

use percent_encoding::percent_decode_str;

/// What the names of files end with, and those of repositories do not.
const EXTENSIONS: [&str; 12] = [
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
const SITES: [&str; 3] = ["https://huggingface.co/", "https://www.huggingface.co/", "https://hf.co/"];

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct HubName {
    /// `owner/name`
    pub(super) repository: String,
    /// A branch, a tag or a commit. The default is `main`.
    pub(super) revision: Option<String>,
    /// One of its files, by its path there.
    pub(super) file: Option<String>,
}

impl std::fmt::Display for HubName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.repository)?;
        if let Some(file) = &self.file {
            write!(f, "/{file}")?;
        }
        self.revision.iter().try_for_each(|revision| write!(f, "@{revision}"))
    }
}

impl HubName {
    /// Reads `owner/name`, with any `/file` and `@revision`, or the address of either on the hub's site.
    pub(super) fn of(path: &Path) -> Option<Self> {
        let text = path.to_str()?;
        let mirror = std::env::var("HF_ENDPOINT").ok().filter(|address| !address.is_empty());
        let mirror = mirror.map(|address| format!("{}/", address.trim_end_matches('/')));
        let name = match SITES.into_iter().chain(mirror.as_deref()).find_map(|site| text.strip_prefix(site)) {
            Some(address) => Self::of_address(address)?,
            None => Self::of_words(text)?,
        };
        let revision = name.revision.iter().flat_map(|revision| revision.split('/'));
        let is_sound = name.repository.split('/').chain(revision).all(is_word)
            && !is_file(&name.repository)
            && name.file.as_deref().is_none_or(is_inside);
        is_sound.then_some(name)
    }

    fn of_words(text: &str) -> Option<Self> {
        let (path, revision) =
            text.split_once('@').map_or((text, None), |(path, revision)| (path, Some(revision)));
        let (owner, rest) = path.split_once('/')?;
        let (name, file) = rest.split_once('/').map_or((rest, None), |(name, file)| (name, Some(file)));
        // The revision may also stand between the repository and the file.
        let (revision, file) = match revision.filter(|_| file.is_none()).and_then(|own| own.split_once('/')) {
            Some((revision, file)) if is_file(file) => (Some(revision), Some(file)),
            _ => (revision, file),
        };
        // A file under a folder that is here was meant to be here too.
        if file.is_some_and(|file| !is_file(file) || Path::new(owner).exists()) {
            return None;
        }
        Some(Self {
            repository: format!("{owner}/{name}"),
            revision: revision.map(Into::into),
            file: file.map(Into::into),
        })
    }

    fn of_address(address: &str) -> Option<Self> {
        let path = address.split(['?', '#']).next()?.trim_end_matches('/');
        let decode = |segment| percent_decode_str(segment).decode_utf8_lossy().into_owned();
        let segments: Vec<String> = path.split('/').map(decode).collect();
        let (revision, file) = match segments.get(2..)? {
            [] => (None, None),
            [kind, revision] if kind == "tree" => (Some(revision), None),
            [kind, revision, file @ ..] if kind == "blob" || kind == "resolve" => {
                (Some(revision), Some(file.join("/")))
            }
            _ => return None,
        };
        Some(Self { repository: segments[..2].join("/"), revision: revision.cloned(), file })
    }
}

fn is_word(word: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphanumeric())
        && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn is_file(name: &str) -> bool {
    EXTENSIONS.iter().any(|end| name.ends_with(end))
}

/// Whether a path stays inside the folder that it is joined to, on every system.
pub(super) fn is_inside(path: &str) -> bool {
    path.split('/').all(|segment| !["", ".", ".."].contains(&segment) && !segment.contains(['\\', ':', '\0']))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_addresses() {
        for (text, expected) in [
            ("a/b", Some("a/b")),
            ("a/b@refs/pr/1", Some("a/b@refs/pr/1")),
            ("a/b/c/d e.safetensors", Some("a/b/c/d e.safetensors")),
            ("a/b/c.ckpt@v2", Some("a/b/c.ckpt@v2")),
            ("a/b@v2/c/d.ckpt", Some("a/b/c/d.ckpt@v2")),
            ("https://huggingface.co/a/b/", Some("a/b")),
            ("https://huggingface.co/a/b/tree/v2", Some("a/b@v2")),
            ("https://huggingface.co/a/b/blob/main/c/d%20e.bin", Some("a/b/c/d e.bin@main")),
            ("https://hf.co/a/b/resolve/refs%2Fpr%2F1/c.bin?download=true", Some("a/b/c.bin@refs/pr/1")),
            ("a/b.safetensors", None),
            ("a/b/c", None),
            ("src/b/c.safetensors", None),
            ("a/b/../c.bin", None),
            ("https://huggingface.co/a/b/blob/main/%2E%2E/c.bin", None),
            ("https://example.com/a/b/blob/main/c.bin", None),
        ] {
            assert_eq!(
                HubName::of(Path::new(text)).map(|name| name.to_string()).as_deref(),
                expected,
                "{text}"
            );
        }
    }
}
