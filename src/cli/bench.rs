//! `diffc bench`

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use diffc_ir::SeededWeights;
use diffc_runtime::internal::{Artifact, GUIDANCE, Port, TIMESTEP};
use diffc_runtime::{Model, Tensor};
use serde_json::json;

use super::output;
use crate::Result;

/// The length of a context that may vary: one chunk of a prompt.
const TOKENS: usize = 77;

/// Time one stage of an artifact, at its first size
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

    /// How many runs to time after the first
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(arguments: Arguments) -> Result<()> {
    let stage = arguments.stage.as_str();
    let ports = Artifact::open(&arguments.artifact)?.stage(stage)?.sizes[0].inputs.clone();

    let start = Instant::now();
    let mut model = Model::load(&arguments.artifact)?;
    let variant = model.prepare(stage)?.to_owned();
    let load_ms = milliseconds(start);

    let inputs = ports
        .iter()
        .map(|port| Ok((port.name.clone(), example(port)?)))
        .collect::<Result<BTreeMap<_, _>>>()?;
    let mut time_run = || {
        let start = Instant::now();
        model.run(stage, &inputs).map(|_| milliseconds(start))
    };
    let first_ms = time_run()?;
    let runs_ms = (0..arguments.runs).map(|_| time_run()).collect::<Result<Vec<f64>, _>>()?;
    let mut sorted = runs_ms.clone();
    sorted.sort_by(f64::total_cmp);
    let median_ms = f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2]);

    let adapter = model.adapter();
    output::print(&if arguments.json {
        let figures = json!({
            "adapter": adapter, "stage": stage, "variant": variant,
            "load_ms": load_ms, "first_ms": first_ms, "median_ms": median_ms, "runs_ms": runs_ms,
        });
        format!("{figures:#}")
    } else {
        format!(
            "adapter    {adapter}\nvariant    {variant}\nload       {load_ms:.1} ms\nfirst run  {first_ms:.1} ms\n\
             median     {median_ms:.1} ms of {} runs",
            runs_ms.len()
        )
    })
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
