//! Verdicts in a file: a mark, and then one line for each. A file that cannot be read or written costs a trial.

use std::fs;
use std::io::Read;
use std::path::Path;

use super::Verdict;

/// Starts the file, and shows that diffc wrote it however it ends.
const MARK: &str = "diffc trial\n";
const MAX_FILE_BYTES: u64 = 4096;

const WORDS: [(Verdict, &str); 3] =
    [(Verdict::Fast, "fast"), (Verdict::Slow, "slow"), (Verdict::Broken, "broken")];

/// Whether diffc wrote a file as the record of a trial.
pub fn is_trial_record(path: &Path) -> bool {
    after_mark(path).is_some()
}

fn after_mark(path: &Path) -> Option<String> {
    if !path.is_file() {
        return None;
    }
    let mut bytes = Vec::new();
    fs::File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    String::from_utf8_lossy(&bytes).strip_prefix(MARK).map(str::to_owned)
}

pub(super) fn read(path: &Path) -> Option<Vec<Verdict>> {
    let mut verdicts = Vec::new();
    for line in after_mark(path)?.lines() {
        let (verdict, _) = WORDS.iter().find(|(_, word)| *word == line)?;
        verdicts.push(*verdict);
    }
    Some(verdicts)
}

pub(super) fn write(path: &Path, verdicts: &[Verdict]) {
    let mut text = MARK.to_owned();
    for verdict in verdicts {
        for (_, word) in WORDS.iter().filter(|(own, _)| own == verdict) {
            text += &format!("{word}\n");
        }
    }
    // The file is written in place, since a draft would outlast a kill. A torn write lacks a verdict.
    if path.parent().is_some_and(|folder| fs::create_dir_all(folder).is_ok()) {
        let _ = fs::write(path, text);
    }
}
