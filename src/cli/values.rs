//! `diffc run MODEL --value` and `--compare`. An artifact has no graph, so these compile the one stage for themselves:
//! once as it is, and once with [taps](crate::taps).

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use diffc_codegen::{Platform, Program, Stage};
use diffc_ir::{Graph, SeededWeights, Value};
use diffc_runtime::Tensor;
use diffc_runtime::internal::Tools;
use indicatif::ProgressBar;

use super::flags::CompileFlags;
use super::{artifact, cache, output};
use crate::build::{self, Build};
use crate::error::IoContext;
use crate::files::{Contents, Destination, OutputFile, Scratch};
use crate::models::Model;
use crate::progress::bar_style;
use crate::taps::{self, Comparison, Verdict};
use crate::{Failure, Options, Precision, Result, Target};

type Tensors = BTreeMap<String, Tensor>;

/// How many of the last errors are shown, so that a jump can be told from a drift.
const SHOWN_ERRORS: usize = 8;

#[derive(clap::Args)]
#[command(next_help_heading = "Finding a wrong number")]
pub(super) struct ValueFlags {
    /// Also write this intermediate value, or with a final * all whose names start so; may repeat
    #[arg(long = "value", value_name = "NAME", conflicts_with = "chosen")]
    names: Vec<String>,

    /// Compare every value, or those of --value, with the interpreter's, and name the first that differs
    #[arg(long, conflicts_with = "chosen")]
    compare: bool,

    /// The error that counts as a difference, as a share of the value's norm [default: 0.001 at f32, 0.03 at f16, 0.1 at int8, 0.5 at int4]
    #[arg(long, value_name = "SHARE", requires = "compare", value_parser = share)]
    tolerance: Option<f64>,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| *share >= 0.0).ok_or("a tolerance is a number from 0 up, such as 0.01")
}

impl ValueFlags {
    pub(super) fn is_given(&self) -> bool {
        self.compare || !self.names.is_empty()
    }

    pub(super) fn names(&self) -> &[String] {
        &self.names
    }

    /// The interpreter has the source's own weights, so their rounding counts as an error.
    fn tolerance(&self, precision: Precision) -> f64 {
        self.tolerance.unwrap_or(match precision {
            Precision::F32 => 1e-3,
            Precision::F16 => 0.03,
            Precision::Int8 => 0.1,
            Precision::Int4 => 0.5,
        })
    }
}

fn options(stage: &str, flags: &CompileFlags) -> Options {
    Options { stages: vec![stage.into()], ..flags.options(Target::Portable) }
}

pub(super) fn load(path: &Path, stage: &str, flags: &CompileFlags) -> Result<Model> {
    if artifact::is_meant(path) {
        return Err(Failure::options(
            "an artifact has no graph to take values from; give the model that it was compiled from, with the same compile options",
        ));
    }
    let model = Model::load(path, options(stage, flags).request())?;
    if let Some(why) = model.lacks_weights() {
        return Err(Failure::options(format!(
            "{path:?} has no weights ({why}); give --weights or --random-weights"
        )));
    }
    output::note_report(&model.report);
    Ok(model)
}

/// What the device computed.
pub(super) struct Tapped {
    /// It has only the instance that took the inputs.
    stage: Stage,
    /// From the run without taps.
    outputs: Tensors,
    names: Vec<(String, Value)>,
    values: BTreeMap<Value, Vec<f32>>,
}

impl Tapped {
    fn graph(&self) -> &Graph {
        &self.stage.instances[0].graph
    }

    /// The outputs, and the values that some patterns name. An output keeps its name from a value that has it too.
    pub(super) fn tensors(&self, patterns: &[String]) -> Result<Tensors> {
        let mut tensors = Tensors::new();
        for (name, value) in &self.names {
            if patterns.iter().any(|pattern| taps::matches(pattern, name)) {
                tensors.insert(
                    name.clone(),
                    Tensor::new(self.graph().shape(*value), self.values[value].clone())?,
                );
            }
        }
        tensors.extend(self.outputs.clone());
        Ok(tensors)
    }
}

pub(super) fn run(
    model: &Model,
    name: &str,
    inputs: &Tensors,
    wanted: &ValueFlags,
    flags: &CompileFlags,
) -> Result<Tapped> {
    let options = options(name, flags);
    let platform = build::platform(options.target)?;
    let mut stage = (model.program().stages.into_iter().find(|stage| stage.name() == name))
        .ok_or_else(|| Failure::options(format!("the model has no stage {name:?}")))?;
    // Which instance takes the inputs is known only after a compile, but values that none can give are refused now.
    let choices = stage.instances.iter().map(|instance| taps::choose(&instance.graph, &wanted.names));
    choices.reduce(Result::or).transpose()?;
    let (instance, outputs) = compile_and_run(model, &stage, &platform, &options, inputs)?;
    stage.instances = vec![stage.instances.swap_remove(instance)];

    let names = taps::choose(&stage.instances[0].graph, &wanted.names)?;
    let mut tapped = stage.clone();
    tapped.instances[0].graph = taps::tapped(&stage.instances[0].graph, &names)?;
    let options = Options { dump_ir: None, ..options };
    let (_, mut all) = compile_and_run(model, &tapped, &platform, &options, inputs)?;
    Ok(Tapped { stage, outputs, values: taps::take(&mut all, &names), names })
}

/// Gives the index of the instance that took the inputs, and its outputs.
fn compile_and_run(
    model: &Model,
    stage: &Stage,
    platform: &Platform,
    options: &Options,
    inputs: &Tensors,
) -> Result<(usize, Tensors)> {
    let program = Program::new(model.architecture, vec![stage.clone()]);
    platform.admit(&program)?;
    let root = cache::root()?;
    fs::create_dir_all(&root).writing(&root)?;
    let scratch = Scratch::inside(&root)?;
    let folder = scratch.path().join("artifact");
    let destination = Destination::new(&folder, Contents::Artifact)?;
    Build::start(&program, &model.inputs, destination, options.dump_ir.as_deref())?
        .finish(platform, options.codegen())?;
    Ok(Tools(&mut artifact::open(&folder)?).run_unchecked(stage.name(), inputs)?)
}

/// Prints the comparison if it is wanted, and the path of any file that was written. It fails if a value differs.
pub(super) fn compare(
    tapped: &Tapped,
    inputs: &Tensors,
    wanted: &ValueFlags,
    flags: &CompileFlags,
    file: Option<&OutputFile>,
) -> Result<()> {
    let print = |text: &str| match file {
        Some(file) => output::print_saved(text, file),
        None => output::print(text.trim_end()),
    };
    if !wanted.compare {
        return print("");
    }
    let (graph, tolerance) = (tapped.graph(), wanted.tolerance(flags.precision.unwrap_or_default()));
    // A stage has no values only if it reads no tensor.
    let weights = tapped.stage.weights.as_deref().unwrap_or(&SeededWeights(0));
    let bar = ProgressBar::new(graph.values().len() as u64)
        .with_style(bar_style("value {pos}/{len}"))
        .with_message("interpreting");
    let comparison = taps::compare(graph, weights, inputs, &tapped.values, tolerance, || bar.inc(1));
    bar.finish_and_clear();
    let comparison = comparison?;

    let names: BTreeMap<Value, &str> =
        tapped.names.iter().map(|(name, value)| (*value, name.as_str())).collect();
    let describe =
        |value: Value| format!("%{} = {} : {}", names[&value], graph[value].op.name(), graph.ty(value));
    let count = comparison.verdicts.len();
    let mut text = format!("     error  the last of the {count} values that were compared\n");
    for &(value, verdict) in &comparison.verdicts[count.saturating_sub(SHOWN_ERRORS)..] {
        let error =
            if let Verdict::Error(error) = verdict { format!("{error:.1e}") } else { "not finite".into() };
        text += &format!("{error:>10}  {}\n", describe(value));
    }
    let difference = match comparison.verdicts.last() {
        Some(&(value, verdict)) if !verdict.is_within(tolerance) => {
            Some(explain(&describe(value), verdict, tolerance))
        }
        _ => differing_output(tapped, &comparison, tolerance),
    };
    if difference.is_none() {
        text += &format!("no value differs from the interpreter's by more than {tolerance}\n");
    }
    print(&text)?;
    difference.map_or(Ok(()), |difference| Err(Failure::model(difference)))
}

fn explain(value: &str, verdict: Verdict, tolerance: f64) -> String {
    match verdict {
        Verdict::Error(error) => format!(
            "the first value that differs is {value}. Its error is {error:.1e} of its norm, and the tolerance is {tolerance}"
        ),
        Verdict::NotFiniteOnDevice => format!(
            "the first value that differs is {value}. It is not finite on the device, but it is in the interpreter. If f16 has overflowed, --precision f32 will agree"
        ),
        Verdict::NotFiniteInGraph => format!(
            "the first value that is not finite is {value}. The interpreter finds that too, so the cause is in the graph, its weights or its inputs"
        ),
    }
}

/// A tap keeps its value from being fused away, so the outputs without taps may be wrong where every tap is right.
fn differing_output(tapped: &Tapped, comparison: &Comparison, tolerance: f64) -> Option<String> {
    let differs = |name: &&String| {
        let own = tapped.outputs.get(*name).map_or(&[][..], Tensor::data);
        !Verdict::of(own, &comparison.outputs[*name]).is_within(tolerance)
    };
    let name = comparison.outputs.keys().find(differs)?;
    Some(format!(
        "the output `{name}` differs, though no value that was compared does. The cause is in another value, or in layers that are fused; try --no-pass fuse"
    ))
}
