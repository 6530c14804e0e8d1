//! Which algorithm and schedule compute a convolution: the candidates, and their estimated costs.

use std::fmt;

use diffc_ir::{DType, Graph, List, Op, Value, Window};
use serde::{Deserialize, Serialize};

use crate::kernels::Tuning;
use crate::kernels::contraction::{Arithmetic, Problem, Schedule, Sharing};

/// A derived weight is one binding, and WebGPU's default allows this.
const MAX_DERIVED_BYTES: usize = 128 << 20;
/// Bands of Winograd's tiles are multiples of this, and so whole tiles of every schedule.
const BAND_TILES: usize = 64;
/// Fewer quads of terms than this are not worth a share of their own.
const LEAST_SHARE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Algorithm {
    /// Each output pixel is a row of one product. With several `shares`, each sums a range of the input
    /// channels, so that a small result still fills a GPU.
    Direct { shares: usize },
    /// Upsampling by 2 and a 3×3 convolution, as a 2×2 convolution for each of four output phases.
    Phases,
    /// Winograd's F(side × side, 3 × 3).
    Winograd { side: usize },
}

/// One way to compute a contraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    pub(crate) algorithm: Algorithm,
    pub(crate) schedule: Schedule,
}

impl Choice {
    /// Whether two choices differ at most in their schedules.
    pub fn has_same_algorithm(&self, other: &Self) -> bool {
        self.algorithm == other.algorithm
    }

    pub(crate) fn uses_matrices(&self) -> bool {
        matches!(self.schedule.sharing, Sharing::Matrices { .. })
    }
}

/// Everything about a contraction that its choice depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    matrix: [usize; 4],
    dtype: DType,
    is_integer: bool,
    window: Window,
    /// The result's batch, height and width.
    pixels: [usize; 3],
}

/// Names the shape in a tuning file.
impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { matrix, dtype, is_integer, window: Window { upsample, pad, stride }, pixels } = self;
        let sums = if *is_integer { "i32" } else { "f32" };
        write!(
            f,
            "{dtype}{} to {sums}{} up {upsample} pad {} stride {stride}",
            List(matrix),
            List(pixels),
            List(pad)
        )
    }
}

impl Shape {
    pub(super) fn new(
        matrix: &[usize],
        dtype: DType,
        is_integer: bool,
        window: Window,
        output: &[usize],
    ) -> Self {
        let matrix = [0, 1, 2, 3].map(|axis| matrix[axis]);
        let pixels = match *output {
            [batch, height, width, _] if (matrix[1], matrix[2], window) != (1, 1, Window::default()) => {
                [batch, height, width]
            }
            _ => [1, 1, output[..output.len() - 1].iter().product()],
        };
        Self { matrix, dtype, is_integer, window, pixels }
    }

    /// A node's shape, if the node is a contraction.
    pub fn of(graph: &Graph, value: Value) -> Option<Self> {
        let (node, is_integer) = (&graph[value], matches!(graph[value].op, Op::IntContract(_)));
        let (window, matrix) = (node.op.window()?, graph.ty(*node.args.last()?));
        Some(Self::new(&matrix.shape, matrix.dtype, is_integer, window, graph.shape(value)))
    }

    fn rows(&self) -> usize {
        self.pixels.iter().product()
    }

    fn tiles(&self, side: usize) -> usize {
        self.pixels[0] * self.pixels[1].div_ceil(side) * self.pixels[2].div_ceil(side)
    }

    /// The product that an algorithm computes. For Winograd it is that of one band of tiles.
    pub(super) fn problem(&self, algorithm: Algorithm, tuning: &Tuning) -> Problem {
        let [outputs, taps_y, taps_x, inputs] = self.matrix;
        let arithmetic = match algorithm {
            _ if self.is_integer => Arithmetic::Integer { packed_dot: tuning.uses.packed_dot },
            Algorithm::Direct { .. } if self.dtype == DType::F16 && tuning.uses.f16 => {
                Arithmetic::HalfWeights
            }
            _ => Arithmetic::Float,
        };
        let (quads, depth) = (outputs.div_ceil(4), inputs.div_ceil(4 * arithmetic.products()));
        let whole = Problem {
            instances: 1,
            rows: self.rows(),
            quads,
            taps: taps_y * taps_x,
            depth,
            arithmetic,
            counted: None,
        };
        match algorithm {
            Algorithm::Direct { shares } => Problem { instances: shares, depth: depth / shares, ..whole },
            Algorithm::Phases => Problem { instances: 4, rows: whole.rows / 4, taps: 4, ..whole },
            Algorithm::Winograd { side } => {
                let (instances, tiles) = ((side + 2).pow(2), self.tiles(side));
                let most =
                    (tuning.band_bytes / (instances * 16 * (depth + quads)) / BAND_TILES).max(1) * BAND_TILES;
                let rows = tiles.div_ceil(tiles.div_ceil(most)).next_multiple_of(BAND_TILES).min(tiles);
                Problem { instances, rows, taps: 1, ..whole }
            }
        }
    }

    fn algorithms(&self, tuning: &Tuning) -> Vec<Algorithm> {
        let whole = self.problem(Algorithm::Direct { shares: 1 }, tuning);
        // Shares are added as floats, so an exact integer sum is never shared. Only a result that is too
        // small to fill the device gains from shares.
        let can_share = |&shares: &usize| {
            let is_long =
                whole.depth.is_multiple_of(shares) && whole.taps * whole.depth / shares >= LEAST_SHARE;
            shares == 1
                || is_long && !self.is_integer && 16 * shares * whole.rows * whole.quads <= tuning.band_bytes
        };
        let direct =
            [1, 2, 4, 5, 8, 10, 16].into_iter().filter(can_share).map(|shares| Algorithm::Direct { shares });

        // Transformed weights are f32, which would undo the memory that int8 weights were chosen to save.
        let is_plain = self.matrix[1..3] == [3, 3] && self.window.stride == 1 && self.dtype != DType::I8;
        let doubles = self.window == Window { upsample: 2, pad: [1; 4], stride: 1 };
        let derived = [Algorithm::Winograd { side: 2 }, Algorithm::Winograd { side: 4 }]
            .into_iter()
            .chain(doubles.then_some(Algorithm::Phases));
        let fits = |&algorithm: &Algorithm| self.weight_bytes(algorithm, tuning) <= MAX_DERIVED_BYTES;
        direct.chain(derived.filter(|_| is_plain && tuning.derives).filter(fits)).collect()
    }

    fn weight_bytes(&self, algorithm: Algorithm, tuning: &Tuning) -> usize {
        let Problem { instances, quads, taps, depth, arithmetic, .. } = self.problem(algorithm, tuning);
        let bytes = if let Algorithm::Direct { .. } = algorithm { self.dtype.bytes() } else { 4 };
        instances * quads.next_multiple_of(8) * taps * depth * 16 * arithmetic.products() * bytes
    }

    /// The estimated time, in a thread's multiply-adds of a quad.
    pub fn cost(&self, Choice { algorithm, schedule }: Choice, tuning: &Tuning) -> f64 {
        let problem = self.problem(algorithm, tuning);
        let (bands, dispatches, moved) = match algorithm {
            Algorithm::Direct { shares: 1 } | Algorithm::Phases => (1.0, 1.0, 0),
            Algorithm::Direct { shares } => (1.0, 2.0, 2 * shares * problem.rows * problem.quads),
            // The transforms read and write every point of every tile, on both sides of the product.
            Algorithm::Winograd { side } => (
                self.tiles(side) as f64 / problem.rows as f64,
                3.0,
                2 * problem.instances * problem.rows * (problem.depth + problem.quads),
            ),
        };
        let (costs, weight_quads) = (&tuning.costs, self.weight_bytes(algorithm, tuning) as f64 / 16.0);
        let band = costs.product(problem, schedule)
            + moved as f64 * costs.moved_quad
            + weight_quads * costs.weight_quad;
        let derived =
            if let Algorithm::Direct { .. } = algorithm { 0.0 } else { weight_quads * costs.derived_quad };
        bands * (band + dispatches * costs.dispatch) + derived
    }

    /// Every choice. The first is the default: the cheapest whose schedule is not one of the tuning's
    /// alternatives. The others follow in order of estimated time.
    pub fn candidates(&self, tuning: &Tuning) -> Vec<Choice> {
        let with_schedules = |algorithm| {
            let schedules =
                tuning.schedules(self.problem(algorithm, tuning)).chain(tuning.alternatives.iter().copied());
            schedules.map(move |schedule| Choice { algorithm, schedule })
        };
        let mut choices: Vec<Choice> = self.algorithms(tuning).into_iter().flat_map(with_schedules).collect();
        choices.sort_by_cached_key(|&choice| self.cost(choice, tuning) as u64);
        let usual = choices.iter().position(|choice| !tuning.alternatives.contains(&choice.schedule));
        choices[..=usual.unwrap_or(0)].rotate_right(1);
        choices
    }
}
