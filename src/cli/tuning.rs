//! `--tune` and `--tuning`

use std::path::PathBuf;
use std::time::Duration;

use diffc_codegen::{Platform, Program, to_json_text};
use diffc_runtime::internal::Gpu;

use super::output;
use super::{cache, flags};
use crate::error::IoContext;
use crate::files::{Inputs, Place};
use crate::models::Model;
use crate::tune::{self, TuningFile};
use crate::{Options, Result};

#[derive(clap::Args)]
#[command(next_help_heading = "Tuning")]
pub(super) struct TuningFlags {
    /// Time the schedules of each convolution and linear layer on this machine's adapter, and use the fastest
    #[arg(long)]
    tune: bool,

    /// How long to tune for. The layers that take longest come first, and another run goes on from there
    #[arg(long, value_name = "N", default_value_t = 120, requires = "tune")]
    tune_seconds: u32,

    /// A file of tuned schedules to use, which --tune adds to [default with --tune: one in the cache]
    #[arg(long, value_name = "FILE.json")]
    tuning: Option<PathBuf>,
}

impl TuningFlags {
    pub(super) fn refuse_for_artifact(&self) -> Result<()> {
        flags::refuse_for_artifact(&[("--tune", self.tune), ("--tuning", self.tuning.is_some())])
    }

    pub(super) fn file(&self) -> Option<&PathBuf> {
        self.tuning.as_ref()
    }

    /// Gives the platform this adapter's winners, after finding more if that is asked for.
    pub(super) fn apply(
        &self,
        model: &Model,
        program: &Program,
        platform: &mut Platform,
        options: &Options,
    ) -> Result<()> {
        let path = match &self.tuning {
            Some(path) => path.clone(),
            None if self.tune => {
                let root = cache::root()?;
                std::fs::create_dir_all(&root).writing(&root)?;
                root.join("tuning.json")
            }
            None => return Ok(()),
        };
        let (mut file, mut is_ours) = (TuningFile::default(), true);
        if path.exists() || !self.tune {
            match TuningFile::read(&path)? {
                Ok(read) => file = read,
                Err(problem) => {
                    output::note(&format!("note: the tuning file {path:?} is set aside, since {problem}"));
                    is_ours = self.tuning.is_none();
                }
            }
        }

        let gpu = Gpu::open(true)?;
        if !self.tune && !file.devices.is_empty() && !file.devices.contains_key(&gpu.description) {
            let others = file.devices.keys().map(String::as_str).collect::<Vec<_>>().join("; ");
            output::note(&format!(
                "note: the tuning file {path:?} is set aside, since it is for another device ({others}), and this is {}",
                gpu.description
            ));
        }
        let (targets, target) = (file.devices.entry(gpu.description.clone()).or_default(), platform.target);
        if !self.tune && !targets.is_empty() && !targets.contains_key(target) {
            output::note(&format!(
                "note: the tuning file {path:?} is set aside, since it has nothing for --target {target}"
            ));
        }
        let mut winners = targets.remove(target).unwrap_or_default();
        let count = winners.len();
        winners.retain(|_, choice| platform.tunings.iter().any(|tuning| tuning.offers(choice)));
        if winners.len() < count {
            let count = count - winners.len();
            output::note(&format!(
                "note: {count} schedules of {path:?} are set aside, since each is no candidate for this target"
            ));
        }
        if self.tune {
            let destination = Place::new(&path)?.apart_from(&Inputs::of_files(&model.inputs))?;
            let budget = Duration::from_secs(self.tune_seconds.into());
            // What was found is kept, even if the search fails.
            let outcome = tune::search(program, platform, options.codegen(), &gpu, budget, &mut winners);
            targets.insert(target.into(), winners.clone());
            if is_ours {
                destination.write(to_json_text(&file)?)?;
                output::note(&format!("the winners are in {}", path.display()));
            } else {
                output::note(&format!(
                    "note: the winners are not saved; remove {path:?}, or name another file"
                ));
            }
            output::note(&outcome?.to_string());
        }
        platform.adopt(gpu.kind, &winners);
        Ok(())
    }
}
