//! `diffc completions`

use clap::CommandFactory;
use clap_complete::Shell;

use super::{Cli, output};
use crate::Result;

/// Print a shell's completions, as in: source <(diffc completions bash)
#[derive(clap::Args)]
pub(super) struct Arguments {
    shell: Shell,
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut Cli::command(), "diffc", &mut script);
    output::print(&String::from_utf8_lossy(&script))
}
