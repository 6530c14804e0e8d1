//! `diffc inspect`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use diffc_runtime::internal::{Artifact, Stage};
use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;

use super::flags::{CompileFlags, MODEL_HELP};
use super::profile::{self, Kernel};
use super::{output, picture_file, report};
use crate::files::{Inputs, Place};
use crate::models::{self, Model};
use crate::{Failure, Result, Size, Target};

/// Describe a model or an artifact: its family, its stages, and what diffc had to assume
///
/// Given a picture, it shows the settings that are stored in that.
#[derive(clap::Args)]
#[command(mut_arg("sizes", |size| size.help("The size to give figures for; for a model, it may repeat [default: the first]")))]
#[command(mut_args(|flag| super::flags::arrange(flag, &["json", "html", "profile", "size"])))]
pub(super) struct Arguments {
    #[arg(value_name = "MODEL|DIR", help = format!("{MODEL_HELP}; or a folder from `diffc compile`"))]
    model: PathBuf,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Also list an artifact's kernels, with an estimate of their least time on a GPU
    #[arg(long)]
    kernels: bool,

    /// Write a report of an artifact, with charts of its download, memory and arithmetic, as one web page
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "kernels", "write_description"])]
    html: Option<PathBuf>,

    /// What `diffc bench --profile --json` printed, to chart time in the report too; may repeat, for other stages
    #[arg(long = "profile", value_name = "FILE.json", requires = "html")]
    profiles: Vec<PathBuf>,

    /// Also write the model's description, which can be edited and then compiled with --weights
    #[arg(long, value_name = "FILE.json")]
    write_description: Option<PathBuf>,

    #[command(flatten)]
    flags: CompileFlags,
}

#[derive(Serialize)]
struct Summary {
    architecture: String,
    /// Why a model is taken for that architecture. An artifact does not record it.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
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
    /// Of all stages together.
    download_bytes: u64,
    /// What all stages hold together, and what the largest holds, in the variants that are shown.
    memory_bytes: u64,
    least_memory_bytes: u64,
    /// The bytes that each downloads, beside the stages' own.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    adapters: BTreeMap<String, u64>,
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

/// The figures are those of one variant at the size asked for, or the first, and with guidance and
/// ControlNets where there are any.
#[derive(Serialize)]
struct PlanSummary {
    variants: Vec<String>,
    /// The variant that the figures are of.
    variant: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    controlnets: bool,
    dispatches: usize,
    pipelines: usize,
    download_bytes: u64,
    weight_bytes: u64,
    activation_bytes: u64,
    memory_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    streamed_memory_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kernels: Option<Vec<Kernel>>,
}

impl PlanSummary {
    fn spell_memory(&self) -> String {
        let whole = HumanBytes(self.memory_bytes);
        match self.streamed_memory_bytes {
            Some(least) => format!("{whole}, or down to {} with its weights streamed", HumanBytes(least)),
            None => whole.to_string(),
        }
    }
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    if let Some(path) = &arguments.html {
        return write_report(&arguments, path);
    }
    if picture_file::is_picture(&arguments.model) {
        let record = picture_file::record(&arguments.model)?;
        return output::print(&if arguments.json {
            format!("{:#}", record.to_json())
        } else {
            record.to_table()
        });
    }
    let options = arguments.flags.options(Target::Portable);
    let place = arguments.write_description.as_deref().map(Place::new).transpose()?;
    let (mut summary, description) = if super::artifact::is_meant(&arguments.model) {
        arguments.flags.refuse_for_artifact()?;
        (of_artifact(&arguments.model, arguments.flags.size()?, arguments.kernels)?, None)
    } else if arguments.kernels {
        return Err(Failure::options(
            "only an artifact has kernels; compile the model, and give --kernels that",
        ));
    } else {
        let mut model = Model::load(&arguments.model, options.request())?;
        model.report.notes.iter().for_each(|text| output::note(&format!("note: {text}")));
        if options.target == Target::Portable
            && let Err(error) =
                diffc_codegen::Platform::portable().admit(&model.program()).map_err(Failure::from)
        {
            output::note(&format!("note: a compile would be refused, since {error}"));
        }
        let description = model.description.take().map(|text| (text, Inputs::of_files(&model.inputs)));
        (of_model(model), description)
    };
    if let Some(place) = place {
        let (description, inputs) = description.ok_or_else(|| {
            Failure::options(format!("{:?} has no description; only a model's own files do", arguments.model))
        })?;
        place.apart_from(&inputs)?.write(diffc_codegen::to_json_text(&description)?)?;
    }
    for assumption in &mut summary.assumptions {
        *assumption = output::with_flags(assumption);
    }
    if arguments.json {
        output::print(
            &serde_json::to_string_pretty(&summary).map_err(|error| Failure::internal(error.to_string()))?,
        )
    } else {
        output::print(&summary.lines().join("\n"))
    }
}

fn write_report(arguments: &Arguments, path: &Path) -> Result<()> {
    if !super::artifact::is_meant(&arguments.model) {
        return Err(Failure::options(
            "only an artifact has a report; compile the model, and give --html that",
        ));
    }
    arguments.flags.refuse_for_artifact()?;
    let read = Inputs::of_files(&arguments.profiles).and_artifact(&arguments.model);
    let file = Place::new(path)?.apart_from(&read)?;
    let artifact = Artifact::open(&arguments.model)?;
    file.write(report::page(&artifact, arguments.flags.size()?, &arguments.profiles)?)?;
    output::print_saved("", &file)
}

fn of_model(model: Model) -> Summary {
    let stage = |stage: &models::Stage| {
        let (tensors, parameters) = stage.counts();
        let sizes = stage.sizes().iter().map(Size::to_string).collect();
        StageSummary {
            name: stage.name().into(),
            tensors,
            parameters,
            inferred: stage.inferred,
            sizes,
            plan: None,
        }
    };
    Summary {
        architecture: model.architecture.into(),
        reason: Some(model.reason),
        compiled: None,
        stages: model.stages.iter().filter(|stage| !stage.is_internal).map(stage).collect(),
        assumptions: model.report.assumptions,
        unused: model.report.unused,
    }
}

fn of_artifact(path: &Path, size: Option<Size>, with_kernels: bool) -> Result<Summary> {
    let artifact = Artifact::open(path)?;
    let stage = |stage: &Stage| {
        let (size, variant) = report::usual_variant(stage, size)?;
        let plan = artifact.plan(variant)?;
        let manifest = artifact.manifest(stage)?;
        let plan = Some(PlanSummary {
            variants: size.variants.iter().map(|variant| variant.name.clone()).collect(),
            variant: variant.name.clone(),
            controlnets: size.is_steered(),
            dispatches: plan.run().count(),
            pipelines: plan.pipelines.len(),
            download_bytes: manifest.shard_bytes(),
            weight_bytes: plan.weight_bytes(&manifest),
            // The release of format 1 left out a few small buffers, and its artifacts keep their figures.
            activation_bytes: if variant.memory.is_some() {
                plan.working_bytes()
            } else {
                plan.activation_bytes()
            },
            memory_bytes: plan.peak_bytes(&manifest),
            streamed_memory_bytes: variant.streamed_memory,
            kernels: with_kernels.then(|| profile::modelled(&plan)),
        });
        let sizes = stage.pictures();
        let &Stage { tensors, parameters, inferred, .. } = stage;
        Ok(StageSummary { name: stage.name.clone(), tensors, parameters, inferred, sizes, plan })
    };
    let mut stages = Vec::new();
    let (mut download_bytes, mut memory_bytes, mut least_memory_bytes) = (0u64, 0u64, 0);
    for own in &artifact.index.stages {
        let summary: Result<StageSummary> = stage(own);
        let summary = summary?;
        if let Some(plan) = &summary.plan {
            download_bytes = download_bytes.saturating_add(plan.download_bytes);
            memory_bytes = memory_bytes.saturating_add(plan.memory_bytes);
            least_memory_bytes = least_memory_bytes.max(plan.memory_bytes);
        }
        if !own.internal {
            stages.push(summary);
        }
    }
    let adapters = artifact.index.adapter_bytes();
    let index = artifact.index;
    Ok(Summary {
        architecture: index.architecture,
        reason: None,
        compiled: Some(CompileSettings {
            target: index.target,
            precision: index.precision,
            download_bytes,
            memory_bytes,
            least_memory_bytes,
            adapters,
        }),
        stages,
        assumptions: index.assumptions,
        unused: index.unused,
    })
}

impl Summary {
    fn lines(&self) -> Vec<String> {
        let mut lines = vec![match &self.compiled {
            Some(CompileSettings { target, precision, .. }) => {
                format!("{}, compiled for {target} at {precision}", self.architecture)
            }
            None => self.architecture.clone(),
        }];
        lines.extend(self.reason.iter().map(|reason| format!("  because {reason}")));
        if let Some(compiled) = &self.compiled {
            lines.push(format!("  {:<13}{}", "download", HumanBytes(compiled.download_bytes)));
            let (all, least) = (HumanBytes(compiled.memory_bytes), HumanBytes(compiled.least_memory_bytes));
            lines.push(format!(
                "  {:<13}{all} with every stage loaded, and {least} with one at a time",
                "memory"
            ));
            for (name, &bytes) in &compiled.adapters {
                lines.push(format!("  {:<13}{name:?}, {}", "adapter", HumanBytes(bytes)));
            }
        }
        for stage in &self.stages {
            let mut rows = vec![
                ("sizes", stage.sizes.join(", ")),
                ("tensors", HumanCount(stage.tensors).to_string()),
                (
                    "inferred",
                    if stage.inferred > 0 { HumanCount(stage.inferred).to_string() } else { String::new() },
                ),
                ("parameters", HumanCount(stage.parameters).to_string()),
            ];
            if let Some(plan) = &stage.plan {
                let steering = if plan.controlnets { ", with its ControlNets" } else { "" };
                rows.extend([
                    ("variants", plan.variants.join(", ")),
                    ("figures of", format!("{}{steering}", plan.variant)),
                    ("dispatches", plan.dispatches.to_string()),
                    ("pipelines", plan.pipelines.to_string()),
                    ("download", HumanBytes(plan.download_bytes).to_string()),
                    ("weights", HumanBytes(plan.weight_bytes).to_string()),
                    ("activations", HumanBytes(plan.activation_bytes).to_string()),
                    ("memory", plan.spell_memory()),
                ]);
            }
            lines.push(format!("\nstage {}", stage.name));
            lines.extend(
                rows.iter()
                    .filter(|(_, value)| !value.is_empty())
                    .map(|(label, value)| format!("  {label:<13}{value}")),
            );
            let kernels = stage.plan.as_ref().and_then(|plan| plan.kernels.as_ref());
            lines.extend(kernels.map(|kernels| {
                format!(
                    "\nleast times by a model of a GPU, not measured:\n{}",
                    profile::table(kernels, profile::MODELLED)
                )
            }));
        }
        for (title, items) in
            [("assumptions", self.assumptions.clone()), ("unused tensors", grouped(&self.unused))]
        {
            if !items.is_empty() {
                lines.push(format!("\n{title}"));
                lines.extend(items.iter().map(|item| format!("  {}", output::on_one_line(item))));
            }
        }
        lines
    }
}

/// A short list as it is. A long one by its names' first segments, which `--json` spells out.
fn grouped(names: &[String]) -> Vec<String> {
    const MOST_LINES: usize = 24;
    if names.len() <= MOST_LINES {
        return names.to_vec();
    }
    let root = |name: &String| name.split(['.', '/']).next().map(str::to_owned);
    let line = |group: &[String]| match group.len() - 1 {
        0 => group[0].clone(),
        more => format!(
            "{}, and {} more under {}",
            group[0],
            HumanCount(more as u64),
            root(&group[0]).unwrap_or_default()
        ),
    };
    let mut lines: Vec<String> = names.chunk_by(|a, b| root(a) == root(b)).map(line).collect();
    lines.push(format!("{} in all; --json lists each", HumanCount(names.len() as u64)));
    lines
}
