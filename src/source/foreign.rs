//! Files that people give as a model and are not one, so that a message can say what they are.

pub(super) fn is_pointer(start: &[u8]) -> bool {
    start.starts_with(b"version https://git-lfs")
}

/// What a file is, if its first bytes tell.
pub(super) fn by_start(start: &[u8]) -> Option<&'static str> {
    let text = String::from_utf8_lossy(start)
        .trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
        .to_lowercase();
    Some(match start {
        [] => "is empty; download it again",
        [0x80, 2..=5, ..] => {
            "is a pickle that `torch.save` did not write; save the model's `state_dict()` with that"
        }
        [0x1f, 0x8b, ..] | [b'7', b'z', 0xbc, ..] | [b'R', b'a', b'r', b'!', ..] => {
            "is a compressed archive; unpack it"
        }
        _ if is_pointer(start) => "is a Git LFS pointer; fetch the file with `git lfs pull`",
        _ if ["<!doctype html", "<html", "<head"]
            .iter()
            .any(|tag| text.starts_with('<') && text.contains(tag)) =>
        {
            "is an HTML page, saved in place of the file that it links to; download that file itself"
        }
        _ => return None,
    })
}
