//! Each kernel and schedule on the adapter, against the interpreter.

mod attention;
mod blocks;
mod convolutions;
mod graphs;
mod halves;
mod integers;
mod norms;
mod quarters;
mod sampler;
mod transformers;

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;

use diffc_ir::testing::{random_graph, seeded_inputs};
use diffc_ir::{DType, List, SeededWeights, Tensor, interpret, parse, print};
use diffc_passes::Limits;
use diffc_runtime::internal::Gpu;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::error::IoContext;
use crate::kernels::{Algorithm, Schedule, Sharing};
use crate::{
    Adapter, Choice, Features, Folder, Instance, Platform, Program, Settings, Shape, Stage, Traits, Tuning,
};

const SEEDED: SeededWeights = SeededWeights(9);

/// The platform of this machine's adapter.
fn native() -> Platform {
    let gpu = Gpu::open(true).unwrap();
    let merges_equal_loads = gpu.merges_equal_loads();
    Platform::native(Adapter { kind: gpu.kind, capabilities: gpu.capabilities, merges_equal_loads })
}

/// Every family that the adapter can run.
fn families() -> Vec<Tuning> {
    let lanes = native().offered.subgroup_size;
    [Tuning::hardware(), Tuning::software()]
        .into_iter()
        .chain(lanes.map(Tuning::software_subgroups))
        .collect()
}

/// The GPU's variant with subgroups of any size.
fn featured() -> Tuning {
    Tuning::hardware().using(Features { subgroups: true, ..Features::default() })
}

/// One of each way to reduce.
fn reducers() -> Vec<Tuning> {
    families().into_iter().chain([featured()]).collect()
}

/// Attention as two products and a softmax, at any width.
fn banded(tuning: &Tuning) -> Tuning {
    Tuning { widest_tiled_head: 0, ..tuning.clone() }
}

/// Each schedule of each family alone, and a few that no family has.
fn each_schedule() -> Vec<Tuning> {
    let mut families = families();
    let staged =
        |rows, quads, team, depth| Schedule { rows, quads, team, sharing: Sharing::Workgroup { depth } };
    families[0].schedules.extend([staged(12, 2, [5, 3], 3), staged(4, 1, [1, 32], 1)]);
    if let Some(subgroups) = families.get_mut(2) {
        subgroups.schedules.push(Schedule { rows: 1, quads: 3, ..subgroups.schedules[0] });
    }
    let mut alone: Vec<Tuning> = Vec::new();
    for family in families {
        for &schedule in &family.schedules {
            if alone.iter().all(|tuning| tuning.schedules != [schedule]) {
                alone.push(Tuning { schedules: vec![schedule], ..banded(&family) });
            }
        }
    }
    alone
}

fn stage(body: &str) -> String {
    format!("diffc-ir 1\nstage s {{\n{body}\noutput \"y\" = %y\n}}")
}

impl Folder for tempfile::TempDir {
    fn path(&self) -> &Path {
        self.path()
    }

    fn write_file(&self, file: &str, contents: &[u8]) -> crate::Result<()> {
        let path = self.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).writing(&path)?;
        std::fs::write(&path, contents).writing(&path)
    }

    fn record_file(&self, _: &str) {}
}

/// A graph, compiled under one tuning.
struct Compiled<'a> {
    text: &'a str,
    folder: tempfile::TempDir,
}

impl<'a> Compiled<'a> {
    fn new(
        text: &'a str,
        tuning: &Tuning,
        limits: Limits,
        storage: DType,
        traits: Traits,
        skip: &[&str],
    ) -> Self {
        let mut stage = Stage::new(vec![Instance::new(parse(text).unwrap().remove(0), None)]);
        stage.weights = Some(Rc::new(SEEDED));
        stage.traits = traits;
        let program = Program::new("graph", vec![stage]);

        let platform = Platform { tunings: vec![tuning.using(tuning.uses)], limits, ..Platform::portable() };
        let skip_passes: Vec<String> = skip.iter().map(|&pass| pass.into()).collect();
        let settings = Settings { storage, skip_passes: &skip_passes, file_bytes: None };
        let folder = tempfile::tempdir().unwrap();
        crate::compile(&program, &platform, settings, &folder, |_, _, _| {}).unwrap();
        Self { text, folder }
    }

    /// The largest of the adapter's errors against the interpreter. `adjust` changes the inputs, which
    /// start in [−1, 1).
    fn error(&self, adjust: impl Fn(f32) -> f32) -> Result<f64, diffc_runtime::Error> {
        let graph = &parse(self.text).unwrap()[0];
        let mut inputs = seeded_inputs(graph);
        inputs.values_mut().flat_map(|tensor| &mut tensor.data).for_each(|value| *value = adjust(*value));
        let expected = interpret(graph, &SEEDED, &inputs).unwrap();
        let upload = |(name, tensor): (String, Tensor)| {
            (name, diffc_runtime::Tensor::new(tensor.shape, tensor.data).unwrap())
        };
        let inputs: BTreeMap<_, _> = inputs.into_iter().map(upload).collect();

        let (mut model, mut errors) = (diffc_runtime::Model::load(self.folder.path())?, Vec::new());
        // The second run finds the first's leftovers in its buffers, where the first found zeros.
        for _ in 0..2 {
            for (name, actual) in model.run(graph.stage(), &inputs)? {
                let actual = Tensor { shape: actual.shape().to_vec(), data: actual.data().to_vec() };
                errors.push(actual.relative_error(&expected[&name]));
            }
        }
        Ok(errors.into_iter().max_by(f64::total_cmp).unwrap())
    }

    /// The names of its shaders and plans.
    fn files(&self) -> String {
        let stage = self.folder.path().join(parse(self.text).unwrap()[0].stage());
        std::fs::read_dir(stage).unwrap().map(|entry| format!("{:?} ", entry.unwrap().file_name())).collect()
    }
}

/// Fails unless a graph is right at f32. Gives the names of its files.
fn check_under(
    limits: Limits,
    text: &str,
    tuning: &Tuning,
    skip: &[&str],
    tolerance: f64,
    adjust: impl Fn(f32) -> f32,
) -> String {
    let compiled = Compiled::new(text, tuning, limits, DType::F32, Traits::default(), skip);
    let error = compiled.error(adjust).unwrap();
    assert!(error < tolerance, "off by {error} under {tuning:?}:\n{text}");
    compiled.files()
}

fn check_with(
    text: &str,
    tuning: &Tuning,
    skip: &[&str],
    tolerance: f64,
    adjust: impl Fn(f32) -> f32,
) -> String {
    check_under(Limits::default(), text, tuning, skip, tolerance, adjust)
}

fn check(text: &str, tuning: &Tuning) -> String {
    check_with(text, tuning, &[], 1e-5, |value| value)
}

/// Each case costs the driver a compile, so there are few, and a failure is not shrunk.
fn for_cases<S: Strategy>(seed: usize, cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let rng_seed = RngSeed::Fixed(seed as u64);
    let config = ProptestConfig {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Default::default()
    };
    let outcome = TestRunner::new(config).run(&strategy, |case| {
        test(case);
        Ok(())
    });
    outcome.unwrap();
}

/// Channel counts that are whole quads as often as not.
fn channels(most: usize) -> impl Strategy<Value = usize> {
    prop_oneof![1..=most, (1..=most / 4).prop_map(|quads| 4 * quads)]
}

fn inputs(outer: &[usize], widths: &[usize]) -> (String, String) {
    let declare = |(i, &width): (usize, &usize)| {
        format!("%x{i} = input \"x{i}\" : f32{}\n", List(&[outer, &[width]].concat()))
    };
    (
        widths.iter().enumerate().map(declare).collect(),
        (0..widths.len()).map(|i| format!("%x{i}, ")).collect(),
    )
}
