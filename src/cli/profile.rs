//! Where a stage's time goes, by kernel: as measured on the adapter, or as modelled for a GPU.

use std::collections::BTreeMap;

use diffc_runtime::internal::{Dispatch, Peaks, Plan};
use serde::Serialize;
use serde_json::{Value, json};

use super::output::on_one_line;

/// A mid-range GPU, for the model: a Radeon of 40 compute units, as `benches/bounds` takes too.
pub(super) const MODELLED: Peaks = Peaks { gflop_per_s: 12_288.0, gb_per_s: 384.0 };
/// A product whose plan gives no effort is taken to reach this share of the peak, as those of format 1 can.
const UNKNOWN_SHARE: f64 = 0.75;
const MODELLED_LAUNCH_NS: f64 = 3_000.0;
/// With fewer workgroups than this, part of it idles.
const MODELLED_WORKGROUPS: f64 = 128.0;

/// All dispatches of one pipeline.
#[derive(Default, Serialize)]
pub(super) struct Kernel {
    name: String,
    dispatches: usize,
    pub(super) ms: f64,
    share: f64,
    pub(super) flops: u64,
    bytes: u64,
    /// Of its smallest dispatch.
    workgroups: u64,
    /// The layer of each of its dispatches, with no repeat in a row.
    layers: Vec<String>,
}

/// All dispatches of one layer.
#[derive(Serialize)]
pub(super) struct Layer<'a> {
    name: &'a str,
    ms: f64,
    share: f64,
}

pub(super) fn workgroups(dispatch: &Dispatch) -> u64 {
    dispatch.workgroups.iter().fold(1, |count, &side| count.saturating_mul(side.into()))
}

/// A shader's file without its folder, its variant and its extension.
pub(super) fn kernel_name(plan: &Plan, dispatch: &Dispatch) -> String {
    let file = plan.pipelines.get(dispatch.pipeline).and_then(|file| file.rsplit('/').next());
    file.and_then(|file| file.split('.').next()).unwrap_or_default().into()
}

/// The kernels of a run, slowest first, given each dispatch's nanoseconds.
pub(super) fn kernels(plan: &Plan, nanoseconds: impl Iterator<Item = f64>) -> Vec<Kernel> {
    let mut by_pipeline = BTreeMap::new();
    for (dispatch, time) in plan.run().zip(nanoseconds) {
        let new = || Kernel { name: kernel_name(plan, dispatch), workgroups: u64::MAX, ..Kernel::default() };
        let kernel = by_pipeline.entry(dispatch.pipeline).or_insert_with(new);
        kernel.dispatches += 1;
        kernel.ms += time / 1e6;
        kernel.flops = kernel.flops.saturating_add(dispatch.flops);
        kernel.bytes = kernel.bytes.saturating_add(dispatch.bytes());
        kernel.workgroups = kernel.workgroups.min(workgroups(dispatch));
        if kernel.layers.last() != Some(&dispatch.label) {
            kernel.layers.push(dispatch.label.clone());
        }
    }
    let mut kernels: Vec<Kernel> = by_pipeline.into_values().collect();
    let total: f64 = kernels.iter().map(|kernel| kernel.ms).sum();
    kernels.iter_mut().for_each(|kernel| kernel.share = kernel.ms / total);
    kernels.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    kernels
}

/// The layers of a run, slowest first, given each dispatch's milliseconds.
pub(super) fn layers<'a>(plan: &'a Plan, milliseconds: &[f64]) -> Vec<Layer<'a>> {
    let mut by_name: BTreeMap<&str, f64> = BTreeMap::new();
    for (dispatch, ms) in plan.run().zip(milliseconds) {
        *by_name.entry(&dispatch.label).or_default() += ms;
    }
    let total: f64 = milliseconds.iter().sum();
    let mut layers =
        Vec::from_iter(by_name.into_iter().map(|(name, ms)| Layer { name, ms, share: ms / total }));
    layers.sort_by(|a, b| b.ms.total_cmp(&a.ms));
    layers
}

pub(super) fn layer_table(layers: &[Layer<'_>]) -> String {
    const SHOWN: usize = 10;
    let mut table = "       ms  share  the slowest layers".to_owned();
    for Layer { name, ms, share } in layers.iter().take(SHOWN) {
        table += &format!("\n{ms:9.2} {:5.1}%  {}", 100.0 * share, on_one_line(name));
    }
    table
}

/// Each dispatch takes the longer of its instructions and its traffic, on the part of the GPU that it fills.
/// No wait is counted, so a real GPU takes longer.
pub(super) fn modelled(plan: &Plan) -> Vec<Kernel> {
    let time = |dispatch: &Dispatch| {
        let effort = dispatch.effort.map_or(dispatch.flops as f64 / UNKNOWN_SHARE, |effort| effort as f64);
        let busy = (effort / MODELLED.gflop_per_s).max(dispatch.bytes() as f64 / MODELLED.gb_per_s);
        MODELLED_LAUNCH_NS + busy / (workgroups(dispatch) as f64 / MODELLED_WORKGROUPS).min(1.0)
    };
    kernels(plan, plan.run().map(time))
}

pub(super) fn table(kernels: &[Kernel], peaks: Peaks) -> String {
    let line = |Kernel { name, dispatches, ms, share, flops, bytes, workgroups, layers }: &Kernel| {
        let layers = match &layers[..] {
            [] => String::new(),
            [only] => format!("  for {}", on_one_line(only)),
            [first, more @ ..] => format!("  for {} and {} more", on_one_line(first), more.len()),
        };
        let (gflop_per_s, megabytes) = (*flops as f64 / ms / 1e6, *bytes as f64 / 1e6);
        format!(
            "{ms:9.2} {:5.1}% {dispatches:5} {gflop_per_s:8.1} {megabytes:9.1} {:6.1} {workgroups:10}  {name}{layers}\n",
            100.0 * share,
            megabytes / ms
        )
    };
    let all = kernels.iter().fold(
        Kernel { name: "all".into(), share: 1.0, workgroups: u64::MAX, ..Kernel::default() },
        |all, own| Kernel {
            dispatches: all.dispatches + own.dispatches,
            ms: all.ms + own.ms,
            flops: all.flops.saturating_add(own.flops),
            bytes: all.bytes.saturating_add(own.bytes),
            workgroups: all.workgroups.min(own.workgroups),
            ..all
        },
    );
    format!(
        "       ms  share  runs  GFLOP/s        MB   GB/s workgroups  kernel\n{}limits: {:.1} GFLOP/s of fma, {:.1} GB/s",
        kernels.iter().chain([&all]).map(line).collect::<String>(),
        peaks.gflop_per_s,
        peaks.gb_per_s
    )
}

/// The dispatches in Chrome's trace format, which Perfetto opens.
pub(super) fn trace(plan: &Plan, spans: &[[f64; 2]]) -> Value {
    let event = |(dispatch, [start, end]): (&Dispatch, &[f64; 2])| {
        json!({
            "name": kernel_name(plan, dispatch), "ph": "X", "pid": 1, "tid": 1, "ts": start / 1e3, "dur": (end - start) / 1e3,
            "args": { "layer": dispatch.label, "flops": dispatch.flops, "bytes": dispatch.bytes(), "workgroups": workgroups(dispatch) },
        })
    };
    json!({ "traceEvents": plan.run().zip(spans).map(event).collect::<Vec<_>>() })
}
