//! `diffc bench`

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use diffc_ir::SeededWeights;
use diffc_runtime::internal::{Artifact, Peaks, Port, Stage, StageSize, Tools};
use diffc_runtime::{Settings, Tensor};
use serde_json::json;

use super::add_ons::AdapterFlags;
use super::output;
use super::profile;
use crate::files::{Inputs, Place};
use crate::{Failure, Result, Size};

/// The length of a context that may vary: one chunk of a prompt.
const TOKENS: usize = 77;

/// The usual names of the inputs that have an example value of their own. Any other input gets noise.
const TIMESTEP: &str = "timestep";
const GUIDANCE: &str = "guidance_scale";

/// Time one stage of an artifact
///
/// Each run is the whole stage, with its upload and read-back. The first run, in which drivers
/// finish compiling shaders, is reported apart from the rest.
#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A folder from `diffc compile`
    #[arg(value_name = "DIR")]
    artifact: PathBuf,

    /// The stage to time, such as unet
    #[arg(long, value_name = "NAME")]
    stage: String,

    /// Which of the artifact's sizes to time [default: the first]
    #[arg(long, value_name = "WxH")]
    size: Option<Size>,

    /// Time a denoiser's guided step, which makes both predictions at once
    #[arg(long)]
    guided: bool,

    /// Time a UNet's step with its ControlNets
    #[arg(long)]
    control: bool,

    #[command(flatten)]
    adapters: AdapterFlags,

    /// How many runs to time after the first
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,

    /// Also time each kernel, and measure the adapter's limits
    #[arg(long)]
    profile: bool,

    /// Write each dispatch's time as a trace that Perfetto opens
    #[arg(long, value_name = "FILE.json")]
    trace: Option<PathBuf>,

    /// Leave out wgpu's safety checks, to see what they cost. Only for an artifact that you compiled yourself
    #[arg(long)]
    trust_shaders: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Arguments {
    /// The index of the stage's size that the flags ask for.
    fn choose_size(&self, stage: &Stage) -> Result<usize> {
        let first = stage.size(self.size.map(|size| (size.width, size.height)))?;
        let is_wanted = |size: &StageSize| {
            size.picture == first.picture
                && size.guided == (self.guided || first.guided)
                && size.is_steered() == self.control
        };
        stage.sizes.iter().position(is_wanted).ok_or_else(|| {
            let (what, flag) =
                if self.control { ("ControlNet", "--control") } else { ("guided step", "--guided") };
            Failure::options(format!("stage `{}` has no {what}; leave out {flag}", stage.name))
        })
    }
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    let stage = arguments.stage.as_str();
    let artifact = Artifact::open(&arguments.artifact)?;
    let size = arguments.choose_size(artifact.stage(stage)?)?;
    let ports = &artifact.stage(stage)?.sizes[size].inputs;
    let settings = arguments.adapters.apply(Settings::default())?;
    let trace_file = match &arguments.trace {
        Some(path) => {
            Some(Place::new(path)?.apart_from(&Inputs::default().and_artifact(&arguments.artifact))?)
        }
        None => None,
    };

    let start = Instant::now();
    let mut model = super::artifact::open(&arguments.artifact)?;
    if arguments.trust_shaders {
        // SAFETY: by the flag, the user vouches for the artifact.
        unsafe { model.trust_shaders() };
    }
    Tools(&mut model).prepare(stage, size, &settings)?;
    let load_ms = milliseconds(start);

    let inputs = ports
        .iter()
        .map(|port| Ok((port.name.clone(), example(port)?)))
        .collect::<Result<BTreeMap<_, _>>>()?;
    let mut time_run = || {
        let start = Instant::now();
        Tools(&mut model).run(stage, size, &inputs).map(|_| milliseconds(start))
    };
    let first_ms = time_run()?;
    let runs_ms = (0..arguments.runs).map(|_| time_run()).collect::<Result<Vec<f64>, _>>()?;
    let mut sorted = runs_ms.clone();
    sorted.sort_by(f64::total_cmp);
    let median_ms = f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2]);

    // After an overflow, this is not the variant that was loaded first.
    let variant = Tools(&mut model).prepare(stage, size, &settings)?.clone();
    let (adapter, name) = (model.adapter(), &variant.name);
    let mut figures = json!({
        "adapter": adapter, "stage": stage, "variant": name,
        "load_ms": load_ms, "first_ms": first_ms, "median_ms": median_ms, "runs_ms": runs_ms,
    });
    let mut text = format!(
        "adapter    {adapter}\nvariant    {name}\nload       {load_ms:.1} ms\nfirst run  {first_ms:.1} ms\n\
         median     {median_ms:.1} ms of {} runs",
        runs_ms.len()
    );
    if arguments.profile || trace_file.is_some() {
        let (plan, spans) = (artifact.plan(&variant)?, Tools(&mut model).time_dispatches(stage, size)?);
        if let Some(file) = trace_file {
            file.write(profile::trace(&plan, &spans).to_string())?;
        }
        if arguments.profile {
            let kernels = profile::kernels(&plan, spans.iter().map(|[start, end]| end - start));
            let dispatches_ms = Vec::from_iter(spans.iter().map(|[start, end]| (end - start) / 1e6));
            let layers = profile::layers(&plan, &dispatches_ms);
            let peaks = Peaks::measure(Tools(&mut model).gpu())?;
            text += &format!("\n\n{}\n\n{}", profile::layer_table(&layers), profile::table(&kernels, peaks));
            (figures["kernels"], figures["limits"]) = (json!(kernels), json!(peaks));
            (figures["layers"], figures["dispatches_ms"]) = (json!(layers), json!(dispatches_ms));
            (figures["plan"], figures["plan_sha256"]) = (json!(variant.plan), json!(variant.plan_sha256));
        }
    }
    output::print(&if arguments.json { format!("{figures:#}") } else { text })
}

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_micros() as f64 / 1e3
}

fn example(port: &Port) -> Result<Tensor> {
    let mut shape = port.shape.clone();
    if let (Some(_), Some(tokens)) = (&port.length, shape.get_mut(1)) {
        *tokens = TOKENS.min(*tokens);
    }
    let count = shape.iter().fold(1usize, |count, &extent| count.saturating_mul(extent));
    let values =
        SeededWeights(0).uniform(&port.name, count).map(|value| match (port.name.as_str(), port.ids_below) {
            (_, Some(end)) => (value.abs() * (end as f32 - 1.0)).floor(),
            (TIMESTEP, _) => 500.0,
            (GUIDANCE, _) => 7.5,
            _ => value,
        });
    Ok(Tensor::new(shape, port.preset.clone().unwrap_or_else(|| values.collect()))?)
}
