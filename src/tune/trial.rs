//! One contraction alone, as an artifact with a variant for each candidate.

use std::collections::BTreeMap;
use std::time::Instant;

use diffc_ir::{DType, Graph, List, Op, SeededWeights, Tensor, Value, WeightError, Window};
use diffc_runtime::internal::Tools;

use crate::build::Build;
use crate::emit::Platform;
use crate::error::IoContext;
use crate::files::{Contents, Destination, Scratch};
use crate::kernels::{Choice, Features, Shape, Tuning};
use crate::models::Model;
use crate::{Error, Options, Precision, Result, Weights};

const SEEDED: SeededWeights = SeededWeights(1);
/// Relative L2. Winograd's rounding is a hundredth of it, and one wrong tile of a large result is more.
const TOLERANCE: f64 = 1e-4;
const RUNS: usize = 5;

pub(super) struct Trial {
    pub(super) shape: Shape,
    stage: String,
    input: Vec<usize>,
    matrix: diffc_ir::Type,
    window: Window,
    is_integer: bool,
}

impl Trial {
    pub(super) fn new(graph: &Graph, value: Value, shape: Shape) -> Self {
        let node = &graph[value];
        let (source, matrix) = (graph.shape(node.args[0]), graph.ty(node.args[node.args.len() - 1]).clone());
        Self {
            shape,
            stage: graph.stage().into(),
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
            "diffc-ir 1\nstage {} {{\n%x = input \"x\" : f32{}\n{call} upsample={upsample} stride={stride} pad={}\noutput \"y\" = %y\n}}",
            self.stage,
            List(&self.input),
            List(&pad)
        )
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
        let (source, artifact) = (folder.path().join("trial.ir"), folder.path().join("artifact"));
        let matrix = match (self.matrix.dtype, format!("@\"w\"{}", List(&self.matrix.shape))) {
            (DType::I8, matrix) => format!("row_bytes({matrix})"),
            (dtype, matrix) => format!("cast({matrix}, {dtype})"),
        };
        std::fs::write(&source, self.text(&matrix, self.is_integer)).writing(&source)?;
        let options =
            Options { weights: Weights::Random(SEEDED.0), precision: Precision::F32, ..Options::default() };
        let model = Model::load(&source, &options)?;

        let variant = |(index, &choice): (usize, &Choice)| {
            // Without f16 weights, the graph would have no variant with matrices.
            let matrices = tuning.uses.matrices.filter(|_| self.matrix.dtype == DType::F16);
            let mut tuning = tuning.using(Features { matrices, ..tuning.uses });
            (tuning.family, tuning.winners) =
                (format!("candidate{index}"), [(self.shape.to_string(), choice)].into());
            tuning
        };
        let platform =
            Platform { tunings: candidates.iter().enumerate().map(variant).collect(), ..platform.clone() };
        Build::start(&model, Destination::new(&artifact, Contents::Artifact)?, &options)?
            .finish(&platform)?;

        let graph = &model.stages[0].instances[0].graph;
        // Small whole numbers are exact in every type that a kernel may stage them in.
        let values = SEEDED.uniform("x", self.input.iter().product()).map(|value| (8.0 * value).round());
        let input = Tensor { shape: self.input.clone(), data: values.collect() };
        let check = Check::new(self, graph, &input)?;
        let inputs = [("x".to_owned(), diffc_runtime::Tensor::new(input.shape, input.data)?)].into();

        let (mut device, mut times) = (diffc_runtime::Model::load(&artifact)?, Vec::new());
        for tuning in platform.variants(graph) {
            if Instant::now() >= deadline {
                return Ok(None);
            }
            Tools(&mut device).choose_variant(&tuning.name())?;
            let is_right = match device.run(&self.stage, &inputs) {
                Err(diffc_runtime::Error::NotFinite { .. } | diffc_runtime::Error::Device(_)) => false,
                outputs => check.passes(outputs?["y"].data()),
            };
            // To the end of the last dispatch, so that the gaps between them count.
            let mut run = || {
                Tools(&mut device)
                    .time_dispatches(&self.stage)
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
        let internal = |problem: String| Error::Internal(format!("the tuner's reference failed: {problem}"));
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
    fn passes(&self, result: &[f32]) -> bool {
        let mixed = |row: &[f32]| {
            row.iter().zip(&self.mix).map(|(value, factor)| f64::from(value * factor)).sum::<f64>()
        };
        let errors = result
            .chunks(self.mix.len())
            .zip(&self.expected.data)
            .map(|(row, &expected)| (mixed(row) - f64::from(expected)).powi(2));
        errors.sum::<f64>()
            <= TOLERANCE.powi(2) * result.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>()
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
        let check =
            Check::new(&Trial::new(graph, value, Shape::of(graph, value).unwrap()), graph, &inputs["x"])
                .unwrap();
        let mut result = diffc_ir::interpret(graph, &SEEDED, &inputs).unwrap().remove("y").unwrap().data;
        assert!(check.passes(&result));
        result[77] += 0.01;
        assert!(!check.passes(&result));
    }
}
