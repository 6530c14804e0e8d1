//! The look of progress bars. They are drawn only where standard error is a terminal.

use indicatif::ProgressStyle;

/// A bar with a message before it, and `counts` (an indicatif template) after.
pub(crate) fn bar_style(counts: &str) -> ProgressStyle {
    let style = ProgressStyle::with_template(&format!("{{msg}} [{{wide_bar}}] {counts}, {{eta}} left"));
    style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ")
}
