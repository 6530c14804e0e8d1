//! `diffc inspect --html`: one web page with an artifact's figures as JSON, and the script that charts them.

mod lifetimes;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use diffc_runtime::internal::{Artifact, Manifest, Plan, Stage, StageSize, Variant, spell_size};
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::lifetimes::Lifetime;
use super::profile;
use crate::{Failure, Result, Size, source};

/// What `report.js` calls a `Stage`.
#[derive(Serialize)]
struct StageReport {
    name: String,
    size: Option<String>,
    guided: bool,
    steered: bool,
    variant: String,
    /// The adapter that its profile was measured on.
    timed_on: Option<String>,
    download: u64,
    weights: u64,
    activations: u64,
    /// The least memory that it runs in with its weights streamed.
    streamed: Option<u64>,
    /// How many of the dispatches run once, before the steps.
    setup: usize,
    dispatches: Vec<DispatchReport>,
    shaders: Vec<String>,
    buffers: Vec<u64>,
    lifetimes: Vec<Lifetime>,
}

#[derive(Serialize)]
struct DispatchReport {
    layer: String,
    fused: Vec<String>,
    kernel: String,
    shader: usize,
    workgroups: u64,
    /// The bytes that it binds.
    moved: u64,
    /// A weight counts for the first dispatch that reads it.
    download: u64,
    memory: u64,
    flops: u64,
    ms: Option<f64>,
}

/// The part of what `bench --profile --json` prints that a report needs.
#[derive(Deserialize)]
struct Profile {
    adapter: String,
    plan: String,
    plan_sha256: Option<String>,
    dispatches_ms: Vec<f64>,
}

/// The size and the variant that a stage's figures are given for: with guidance and ControlNets where there are any, and
/// without cooperative matrices, which few devices and no browser have.
pub(super) fn usual_variant(stage: &Stage, wanted: Option<Size>) -> Result<(&StageSize, &Variant)> {
    let wanted = wanted.filter(|_| stage.sizes[0].picture.is_some());
    let first = stage.size(wanted.map(|size| (size.width, size.height)))?;
    let size = stage.sizes.iter().rfind(|size| size.picture == first.picture).unwrap_or(first);
    let usual = size.variants.iter().find(|variant| !variant.needs.has_matrices());
    Ok((size, usual.unwrap_or(&size.variants[0])))
}

/// A stage that has a profile is shown as it was timed.
pub(super) fn page(artifact: &Artifact, size: Option<Size>, profiles: &[PathBuf]) -> Result<String> {
    let mut timed = BTreeMap::new();
    for path in profiles {
        let profile = read_profile(path)?;
        let (stage, size, variant) = timed_variant(artifact, &profile).ok_or_else(|| {
            Failure::options(format!(
                "{path:?} is a profile of another artifact; run `diffc bench` on this one"
            ))
        })?;
        if timed.insert(&stage.name, (size, variant, profile)).is_some() {
            return Err(Failure::options(format!("two profiles are of stage `{}`; give one", stage.name)));
        }
    }
    let mut stages = Vec::new();
    for stage in &artifact.index.stages {
        stages.push(match timed.get(&stage.name) {
            Some((size, variant, profile)) => of_stage(artifact, stage, (size, variant), Some(profile))?,
            None => of_stage(artifact, stage, usual_variant(stage, size)?, None)?,
        });
    }
    let index = &artifact.index;
    let data = json!({
        "architecture": index.architecture, "compiler": index.compiler, "target": index.target,
        "precision": index.precision, "stages": stages, "adapters": Vec::from_iter(index.adapter_bytes()),
    });
    // No name can end the element that holds the JSON, or start a comment in it.
    let data = data.to_string().replace('<', "\\u003c");
    let style = format!("<style>\n{}</style>", include_str!("report.css"));
    let scripts = format!(
        "<script id=\"data\" type=\"application/json\">{data}</script>\n<script type=\"module\">\n{}</script>",
        include_str!("report.js")
    );
    Ok(include_str!("report.html").replace("<!-- style -->", &style).replace("<!-- scripts -->", &scripts))
}

fn read_profile(path: &Path) -> Result<Profile> {
    serde_json::from_str(&source::read_text(path)?).map_err(|error| {
        Failure::options(format!(
            "{path:?} is not a profile ({error}); give what `diffc bench DIR --stage NAME --profile --json` prints"
        ))
    })
}

fn timed_variant<'a>(
    artifact: &'a Artifact,
    profile: &Profile,
) -> Option<(&'a Stage, &'a StageSize, &'a Variant)> {
    for stage in &artifact.index.stages {
        for size in &stage.sizes {
            let was_timed = |variant: &&Variant| {
                variant.plan == profile.plan && variant.plan_sha256 == profile.plan_sha256
            };
            if let Some(variant) = size.variants.iter().find(was_timed) {
                return Some((stage, size, variant));
            }
        }
    }
    None
}

fn of_stage(
    artifact: &Artifact,
    stage: &Stage,
    (size, variant): (&StageSize, &Variant),
    profile: Option<&Profile>,
) -> Result<StageReport> {
    let (plan, manifest) = (artifact.plan(variant)?, artifact.manifest(stage)?);
    let files = Vec::from_iter(plan.pipelines.iter().map(String::as_str));
    let shaders = artifact.shaders(&files, &plan.bundles)?;
    let mut dispatches = dispatches(&plan, &manifest);
    for (dispatch, &ms) in
        dispatches.iter_mut().zip(profile.map_or(&[][..], |profile| &profile.dispatches_ms))
    {
        dispatch.ms = Some(ms);
    }
    Ok(StageReport {
        name: stage.name.clone(),
        size: size.picture.map(spell_size),
        guided: size.guided,
        steered: size.is_steered(),
        variant: variant.name.clone(),
        timed_on: profile.map(|profile| profile.adapter.clone()),
        download: manifest.shard_bytes(),
        weights: plan.weight_bytes(&manifest),
        activations: plan.working_bytes(),
        streamed: variant.streamed_memory,
        setup: plan.setup.len(),
        dispatches,
        lifetimes: lifetimes::of(&plan, &shaders),
        shaders,
        buffers: plan.buffers,
    })
}

fn dispatches(plan: &Plan, manifest: &Manifest) -> Vec<DispatchReport> {
    let packed = manifest.weight_sizes();
    let derived: BTreeMap<&str, _> = plan.derived.iter().map(|own| (own.weight.as_str(), own)).collect();
    let (mut held, mut downloaded) = (BTreeSet::new(), BTreeSet::new());
    let mut reports = Vec::new();
    for dispatch in plan.run() {
        let (mut memory, mut download) = (0u64, 0u64);
        for weight in dispatch.weights().filter(|&weight| held.insert(weight)) {
            let (bytes, sources) = match derived.get(weight) {
                Some(made) => (made.bytes, made.dispatch.weights().collect()),
                None => (packed.get(weight).copied().unwrap_or(0), vec![weight]),
            };
            memory = memory.saturating_add(bytes);
            for source in sources {
                // A blank is zeros on the device, which no shard holds.
                if !manifest.blanks.contains_key(source) && downloaded.insert(source) {
                    download = download.saturating_add(packed.get(source).copied().unwrap_or(0));
                }
            }
        }
        reports.push(DispatchReport {
            layer: dispatch.label.clone(),
            fused: dispatch.fused.clone(),
            kernel: profile::kernel_name(plan, dispatch),
            shader: dispatch.pipeline,
            workgroups: profile::workgroups(dispatch),
            moved: dispatch.bytes(),
            download,
            memory,
            flops: dispatch.flops,
            ms: None,
        });
    }
    reports
}
