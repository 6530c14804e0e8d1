//! One contraction alone, as an artifact with a variant for each candidate.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use diffc_codegen::{Choice, Features, Instance, Platform, Program, Settings, Shape, Stage, Traits, Tuning};
use diffc_ir::{DType, Graph, List, Op, SeededWeights, Tensor, Value, WeightError, Window};
use diffc_runtime::internal::Tools;

use crate::build::Build;
use crate::files::{Contents, Destination, Scratch};
use crate::{Failure, Result};

const SEEDED: SeededWeights = SeededWeights(1);
/// Relative L2. Winograd's rounding is a hundredth of it, and one wrong tile of a large result is more.
const TOLERANCE: f64 = 1e-4;
/// The same for products in f16, whose rounding is about a third of it.
const HALF_TOLERANCE: f64 = 3e-3;
const RUNS: usize = 5;
const STAGE: &str = "trial";

pub(super) struct Trial {
    pub(super) shape: Shape,
    /// Those of the stage that the contraction comes from.
    traits: Traits,
    input: Vec<usize>,
    matrix: diffc_ir::Type,
    window: Window,
    is_integer: bool,
}

impl Trial {
    pub(super) fn new(graph: &Graph, value: Value, shape: Shape, traits: Traits) -> Self {
        let node = &graph[value];
        let (source, matrix) = (graph.shape(node.args[0]), graph.ty(node.args[node.args.len() - 1]).clone());
        Self {
            shape,
            traits,
            input: [&source[..source.len() - 1], &matrix.shape[3..]].concat(),
            matrix,
            window: node.op.window().unwrap_or_default(),
            is_integer: matches!(node.op, Op::IntContract(_)),
        }
    }

    /// The graph's text, with a matrix given as an expression.
    fn text(&self, matrix: &str, is_integer: bool) -> String {
        let Window { upsample, pad, stride } = self.window;
        let call = match is_integer {
            true => format!(
                "%q = quantize(%x)\n%y = int_contract(%q, fill(0.0, [{}]), {matrix})",
                self.matrix.shape[0]
            ),
            false => format!("%y = contract(%x, {matrix})"),
        };
        format!(
            "diffc-ir 1\nstage {STAGE} {{\n%x = input \"x\" : f32{}\n{call} upsample={upsample} stride={stride} pad={}\noutput \"y\" = %y\n}}",
            List(&self.input),
            List(&pad)
        )
    }

    /// The contraction as a program of one stage, with seeded weights.
    fn program(&self) -> Result<Program> {
        let source = format!("@\"w\"{}", List(&self.matrix.shape));
        let matrix = match self.matrix.dtype {
            DType::I8 => format!("row_bytes({source})"),
            dtype => format!("cast({source}, {dtype})"),
        };
        let mut graphs = diffc_ir::parse(&self.text(&matrix, self.is_integer))
            .map_err(|error| Failure::internal(format!("the tuner's graph is not valid: {error}")))?;
        let mut stage = Stage::new(vec![Instance::new(graphs.remove(0), None)]);
        stage.weights = Some(Rc::new(SEEDED));
        stage.traits = self.traits;
        Ok(Program::new("graph", vec![stage]))
    }

    /// One variant for each candidate, in which that candidate is the winner.
    fn tunings(&self, candidates: &[Choice], base: &Tuning) -> Vec<Tuning> {
        // A matrix of f32 is compiled at f32, where a variant with f16 would be left out.
        let uses =
            if base.uses.f16 && self.matrix.dtype == DType::F32 { Features::default() } else { base.uses };
        let mut tunings = Vec::new();
        for (index, &choice) in candidates.iter().enumerate() {
            let mut tuning = base.using(uses);
            tuning.family = format!("candidate{index}");
            tuning.winners = [(self.shape.to_string(), choice)].into();
            tunings.push(tuning);
        }
        tunings
    }

    /// Each candidate's nanoseconds, or none for one that the driver rejects or whose result is wrong. Gives none at the deadline.
    pub(super) fn time(
        &self,
        candidates: &[Choice],
        tuning: &Tuning,
        platform: &Platform,
        deadline: Instant,
    ) -> Result<Option<Vec<Option<f64>>>> {
        if Instant::now() >= deadline {
            return Ok(None);
        }
        let folder = Scratch::inside(&std::env::temp_dir())?;
        let artifact = folder.path().join("artifact");
        let program = self.program()?;
        let platform = platform.with_tunings(self.tunings(candidates, tuning));
        // The graph spells out its matrix's type, which f32 storage leaves as it is. But at f32 no variant
        // has f16 products, so one that does is compiled at f16.
        let storage =
            if tuning.uses.f16 && self.matrix.dtype != DType::F32 { DType::F16 } else { DType::F32 };
        let settings = Settings { storage, ..Settings::default() };
        let destination = Destination::new(&artifact, Contents::Artifact)?;
        Build::start(&program, &[], destination, None)?.finish(&platform, settings)?;

        let graph = &program.stages[0].instances[0].graph;
        // Small whole numbers are exact in every type that a kernel may stage them in.
        let values = SEEDED.uniform("x", self.input.iter().product()).map(|value| (8.0 * value).round());
        let input = Tensor { shape: self.input.clone(), data: values.collect() };
        let check = Check::new(self, graph, &input)?;
        let inputs = [("x".to_owned(), diffc_runtime::Tensor::new(input.shape, input.data)?)].into();

        let (mut device, mut times) = (diffc_runtime::Model::load(&artifact)?, Vec::new());
        for (tuning, choice) in platform.variants(graph, self.traits).iter().zip(candidates) {
            if Instant::now() >= deadline {
                return Ok(None);
            }
            Tools(&mut device).choose_variant(&tuning.name())?;
            let is_right = match device.run(STAGE, &inputs) {
                Err(diffc_runtime::Error::NotFinite { .. } | diffc_runtime::Error::Device(_)) => false,
                outputs => {
                    let tolerance = if choice.takes_halves() { HALF_TOLERANCE } else { TOLERANCE };
                    check.passes(outputs?["y"].data(), tolerance)
                }
            };
            // To the end of the last dispatch, so that the gaps between them count.
            let mut run = || {
                Tools(&mut device)
                    .time_dispatches(STAGE, 0)
                    .map(|spans| spans.last().map_or(0.0, |[_, end]| *end))
            };
            times.push(
                is_right
                    .then(|| (0..RUNS).try_fold(f64::MAX, |least, _| run().map(|time| time.min(least))))
                    .transpose()?,
            );
        }
        Ok(Some(times))
    }
}

/// Freivalds' check. A random mix of the result's channels is the contraction with the same mix of the
/// matrix's rows, which has one channel and so is quick for the interpreter.
struct Check {
    mix: Vec<f32>,
    expected: Tensor,
}

struct Given(Vec<f32>);

impl diffc_ir::Weights for Given {
    fn read(&self, _: &str, _: &[usize]) -> Result<Vec<f32>, WeightError> {
        Ok(self.0.clone())
    }
}

impl Check {
    fn new(trial: &Trial, graph: &Graph, input: &Tensor) -> Result<Self> {
        let internal =
            |problem: String| Failure::internal(format!("the tuner's reference failed: {problem}"));
        let matrix = graph
            .values()
            .filter(|&value| *graph.ty(value) == trial.matrix)
            .find_map(|value| graph.weight(value));
        let matrix = matrix.ok_or_else(|| internal("it has no matrix".into()))?.evaluate(&SEEDED)?;
        let mix: Vec<f32> = SEEDED.uniform("mix", matrix.shape[0]).map(f32::signum).collect();
        let mut mixed = vec![0.0; matrix.data.len() / mix.len()];
        for (row, factor) in matrix.data.chunks(mixed.len()).zip(&mix) {
            mixed.iter_mut().zip(row).for_each(|(sum, weight)| *sum += factor * weight);
        }
        let text = trial.text(&format!("@\"w\"{}", List(&[&[1], &matrix.shape[1..]].concat())), false);
        let reference = diffc_ir::parse(&text).map_err(|error| internal(error.to_string()))?;
        let mut outputs =
            diffc_ir::interpret(&reference[0], &Given(mixed), &BTreeMap::from([("x".into(), input.clone())]))
                .map_err(|error| internal(error.to_string()))?;
        Ok(Self { mix, expected: outputs.remove("y").ok_or_else(|| internal("it has no result".into()))? })
    }

    /// The error is taken against the result's own size, since a mix of few values may cancel.
    fn passes(&self, result: &[f32], tolerance: f64) -> bool {
        let mixed = |row: &[f32]| {
            row.iter().zip(&self.mix).map(|(value, factor)| f64::from(value * factor)).sum::<f64>()
        };
        let errors = result
            .chunks(self.mix.len())
            .zip(&self.expected.data)
            .map(|(row, &expected)| (mixed(row) - f64::from(expected)).powi(2));
        errors.sum::<f64>()
            <= tolerance.powi(2) * result.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_passes_the_interpreters_result_and_fails_one_wrong_value() {
        let text = "diffc-ir 1\nstage s {\n%x = input \"x\" : f32[1,9,7,12]\n\
                    %y = contract(%x, cast(@\"w\"[20,3,3,12], f16)) stride=2 pad=[0,0,1,1]\noutput \"y\" = %y\n}";
        let graph = &diffc_ir::parse(text).unwrap()[0];
        let (_, value) = graph.outputs().next().unwrap();
        let inputs = diffc_ir::testing::seeded_inputs(graph);
        let check = Check::new(
            &Trial::new(graph, value, Shape::of(graph, value).unwrap(), Traits::default()),
            graph,
            &inputs["x"],
        )
        .unwrap();
        let mut result = diffc_ir::interpret(graph, &SEEDED, &inputs).unwrap().remove("y").unwrap().data;
        assert!(check.passes(&result, TOLERANCE));
        result[77] += 0.01;
        assert!(!check.passes(&result, TOLERANCE));
    }
}
