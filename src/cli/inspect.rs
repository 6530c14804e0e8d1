//! `diffc inspect`

use std::path::{Path, PathBuf};

use diffc_runtime::internal::{Artifact, INDEX_FILE, Stage, StageSize};
use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;

use super::flags::{CompileFlags, MODEL_HELP};
use super::output;
use crate::models::{self, Model};
use crate::{Error, Options, Result, Target};

/// Describe a model or an artifact: its stages, their sizes, and what diffc had to assume
#[derive(clap::Args)]
pub(super) struct Arguments {
    #[arg(value_name = "MODEL|DIR", help = format!("{MODEL_HELP}; or a folder from `diffc compile`"))]
    model: PathBuf,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    flags: CompileFlags,
}

#[derive(Serialize)]
struct Summary {
    architecture: String,
    #[serde(flatten)]
    compiled: Option<CompileSettings>,
    stages: Vec<StageSummary>,
    assumptions: Vec<String>,
    unused: Vec<String>,
}

#[derive(Serialize)]
struct CompileSettings {
    target: String,
    precision: String,
}

#[derive(Serialize)]
struct StageSummary {
    name: String,
    tensors: u64,
    parameters: u64,
    inferred: u64,
    sizes: Vec<String>,
    #[serde(flatten)]
    plan: Option<PlanSummary>,
}

/// The figures are those of the first variant at the size asked for, or the first.
#[derive(Serialize)]
struct PlanSummary {
    variants: Vec<String>,
    dispatches: usize,
    pipelines: usize,
    weight_bytes: u64,
    activation_bytes: u64,
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    let summary = if arguments.model.join(INDEX_FILE).exists() {
        arguments.flags.refuse_for_artifact()?;
        of_artifact(&arguments.model, &arguments.flags.options(Target::Portable))?
    } else {
        of_model(&arguments.model, &arguments.flags.options(Target::Portable))?
    };
    if arguments.json {
        output::print(
            &serde_json::to_string_pretty(&summary).map_err(|error| Error::Internal(error.to_string()))?,
        )
    } else {
        output::print(&summary.lines().join("\n"))
    }
}

fn of_model(path: &Path, options: &Options) -> Result<Summary> {
    let model = Model::load(path, options)?;
    let stage = |stage: &models::Stage| {
        let (tensors, parameters) = stage.counts();
        let sizes =
            stage.graphs.iter().filter_map(models::picture_size).map(|size| size.to_string()).collect();
        StageSummary { name: stage.name().into(), tensors, parameters, inferred: 0, sizes, plan: None }
    };
    Ok(Summary {
        architecture: model.architecture.into(),
        compiled: None,
        stages: model.stages.iter().map(stage).collect(),
        assumptions: model.report.assumptions,
        unused: model.report.unused,
    })
}

fn of_artifact(path: &Path, options: &Options) -> Result<Summary> {
    let artifact = Artifact::open(path)?;
    let stage = |stage: &Stage| {
        let size =
            stage.size(options.sizes.first().map(|size| (size.width as usize, size.height as usize)))?;
        let plan = artifact.plan(&size.variants[0])?;
        let plan = Some(PlanSummary {
            variants: size.variants.iter().map(|variant| variant.name.clone()).collect(),
            dispatches: plan.setup.len() + plan.step.len(),
            pipelines: plan.pipelines.len(),
            weight_bytes: artifact.manifest(stage)?.weight_bytes(),
            activation_bytes: plan.activation_bytes(),
        });
        let sizes = stage
            .sizes
            .iter()
            .filter_map(StageSize::picture_size)
            .map(|(width, height)| format!("{width}x{height}"))
            .collect();
        let &Stage { tensors, parameters, inferred, .. } = stage;
        Ok(StageSummary { name: stage.name.clone(), tensors, parameters, inferred, sizes, plan })
    };
    let stages = artifact.index.stages.iter().map(stage).collect::<Result<_>>()?;
    let index = artifact.index;
    Ok(Summary {
        architecture: index.architecture,
        compiled: Some(CompileSettings { target: index.target, precision: index.precision }),
        stages,
        assumptions: index.assumptions,
        unused: index.unused,
    })
}

impl Summary {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![match &self.compiled {
            Some(CompileSettings { target, precision }) => {
                format!("{}, compiled for {target} at {precision}", self.architecture)
            }
            None => self.architecture.clone(),
        }];
        for stage in &self.stages {
            let mut rows = vec![
                ("sizes", stage.sizes.join(", ")),
                ("tensors", HumanCount(stage.tensors).to_string()),
                ("parameters", HumanCount(stage.parameters).to_string()),
            ];
            if let Some(plan) = &stage.plan {
                rows.extend([
                    ("variants", plan.variants.join(", ")),
                    ("dispatches", plan.dispatches.to_string()),
                    ("pipelines", plan.pipelines.to_string()),
                    ("weights", HumanBytes(plan.weight_bytes).to_string()),
                    ("activations", HumanBytes(plan.activation_bytes).to_string()),
                ]);
            }
            lines.push(format!("\nstage {}", stage.name));
            lines.extend(
                rows.iter()
                    .filter(|(_, value)| !value.is_empty())
                    .map(|(label, value)| format!("  {label:<13}{value}")),
            );
        }
        for (title, items) in [("assumptions", &self.assumptions), ("unused tensors", &self.unused)] {
            if !items.is_empty() {
                lines.push(format!("\n{title}"));
                lines.extend(items.iter().map(|item| format!("  {item}")));
            }
        }
        lines
    }
}
