//! Several algorithms and schedules can compute one convolution. This module lists them, and estimates the
//! time of each.

use std::fmt;

use diffc_ir::{DType, Graph, List, Op, Value, Window};
use serde::{Deserialize, Serialize};

use crate::kernels::contraction::{Arithmetic, Problem, Schedule};
use crate::kernels::tuning::{Transforming, Tuning};

/// A band has a multiple of this many of Winograd's tiles, so that it fills whole tiles of every schedule.
const BAND_TILES: usize = 64;
/// A sum is not split into shares that have fewer quads of terms than this.
const LEAST_SHARE: usize = 16;
/// A product with fewer rows than this only waits for its weights, so it gains nothing from f16.
const LEAST_HALF_ROWS: usize = 16;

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

impl Algorithm {
    /// Whether it multiplies by transformed weights.
    fn derives_weights(self) -> bool {
        !matches!(self, Self::Direct { .. })
    }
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

    /// Whether its products are f16, so that it rounds more than other choices do.
    pub fn takes_halves(&self) -> bool {
        self.schedule.takes_halves()
    }
}

/// Everything about a contraction that its choice depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The outputs, the taps down and across, and the inputs.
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
        let matrix = [matrix[0], matrix[1], matrix[2], matrix[3]];
        // A linear layer treats all its rows alike, so only their number matters.
        let pixels = match *output {
            [batch, height, width, _] if !is_linear(&matrix, window) => [batch, height, width],
            _ => [1, 1, output[..output.len() - 1].iter().product()],
        };
        Self { matrix, dtype, is_integer, window, pixels }
    }

    /// A node's shape, if the node is a contraction.
    pub fn of(graph: &Graph, value: Value) -> Option<Self> {
        let node = &graph[value];
        let is_integer = matches!(node.op, Op::IntContract(_));
        let window = node.op.window()?;
        let matrix = graph.ty(*node.args.last()?);
        Some(Self::new(&matrix.shape, matrix.dtype, is_integer, window, graph.shape(value)))
    }

    fn rows(&self) -> usize {
        self.pixels.iter().product()
    }

    /// How many of Winograd's tiles cover the result.
    fn tiles(&self, side: usize) -> usize {
        let [batch, height, width] = self.pixels;
        batch * height.div_ceil(side) * width.div_ceil(side)
    }

    fn arithmetic(&self, tuning: &Tuning) -> Arithmetic {
        if self.is_integer {
            Arithmetic::Integer { packed_dot: tuning.uses.packed_dot }
        } else {
            Arithmetic::Float
        }
    }

    /// Whether an algorithm's products may be f16. Weights that were kept as f32 do not fit that type, and
    /// Winograd's transforms would magnify its rounding many times.
    fn allows_halves(&self, algorithm: Algorithm) -> bool {
        let is_winograd = matches!(algorithm, Algorithm::Winograd { .. });
        !self.is_integer && self.dtype != DType::F32 && !is_winograd && self.rows() >= LEAST_HALF_ROWS
    }

    /// The product that an algorithm computes. For Winograd it is that of one band of tiles.
    pub(super) fn problem(&self, algorithm: Algorithm, tuning: &Tuning) -> Problem {
        let [outputs, taps_y, taps_x, inputs] = self.matrix;
        let arithmetic = self.arithmetic(tuning);
        let quads = outputs.div_ceil(4);
        let depth = inputs.div_ceil(4 * arithmetic.products());
        let whole = Problem {
            instances: 1,
            rows: self.rows(),
            quads,
            taps: taps_y * taps_x,
            depth,
            arithmetic,
            counted: None,
            is_one_sum: false,
        };
        match algorithm {
            Algorithm::Direct { shares } => {
                Problem { instances: shares, depth: depth / shares, is_one_sum: shares > 1, ..whole }
            }
            Algorithm::Phases => Problem { instances: 4, rows: whole.rows / 4, taps: 4, ..whole },
            Algorithm::Winograd { side } => {
                let points = (side + 2).pow(2);
                // A tile's points are stored both before and after the product, at 16 bytes a quad.
                let tile_bytes = points * 16 * (depth + quads);
                let rows = tiles_in_band(self.tiles(side), tuning.band_bytes / tile_bytes);
                Problem { instances: points, rows, taps: 1, ..whole }
            }
        }
    }

    /// The algorithms that can compute this shape.
    fn algorithms(&self, tuning: &Tuning) -> Vec<Algorithm> {
        let mut algorithms = vec![Algorithm::Direct { shares: 1 }];
        for shares in [2, 4, 5, 8, 10, 16] {
            if self.can_share(shares, tuning) {
                algorithms.push(Algorithm::Direct { shares });
            }
        }

        let is_plain_3x3 = self.matrix[1..3] == [3, 3] && self.window.stride == 1;
        // Transformed weights that stay would undo the memory that int8 or int4 weights were chosen to save.
        let is_rounded = matches!(self.dtype, DType::I8 | DType::Blocks(_));
        let would_stay_wide = is_rounded && tuning.transforming == Transforming::AtLoad;
        if !is_plain_3x3 || self.is_integer || would_stay_wide || tuning.transforming == Transforming::Never {
            return algorithms;
        }
        let mut deriving = vec![Algorithm::Winograd { side: 2 }, Algorithm::Winograd { side: 4 }];
        if self.window == (Window { upsample: 2, pad: [1; 4], stride: 1 }) {
            deriving.push(Algorithm::Phases);
        }
        for algorithm in deriving {
            if self.weight_bytes(algorithm, tuning) <= tuning.transformed_bytes {
                algorithms.push(algorithm);
            }
        }
        algorithms
    }

    /// Whether the direct sum may be split into this many shares.
    fn can_share(&self, shares: usize, tuning: &Tuning) -> bool {
        // Shares are added as floats, so an exact integer sum is never shared.
        if self.is_integer {
            return false;
        }
        let whole = self.problem(Algorithm::Direct { shares: 1 }, tuning);
        let is_long = whole.depth.is_multiple_of(shares) && whole.taps * whole.depth / shares >= LEAST_SHARE;
        // Only a result that is too small to fill the device gains from shares.
        is_long && 16 * shares * whole.rows * whole.quads <= tuning.band_bytes
    }

    /// The size of the weights that an algorithm's product reads.
    fn weight_bytes(&self, algorithm: Algorithm, tuning: &Tuning) -> usize {
        let Problem { instances, quads, taps, depth, arithmetic, .. } = self.problem(algorithm, tuning);
        let dtype = if algorithm.derives_weights() { DType::F32 } else { self.dtype };
        dtype.bytes(instances * quads.next_multiple_of(8) * taps * depth * 16 * arithmetic.products())
    }

    /// The estimated time. Its unit is the time of one thread's multiply-add of a quad.
    pub fn cost(&self, Choice { algorithm, schedule }: Choice, tuning: &Tuning) -> f64 {
        let problem = self.problem(algorithm, tuning);
        let mut bands = 1.0;
        let mut dispatches = 1.0;
        let mut moved_quads = 0;
        match algorithm {
            Algorithm::Direct { shares: 1 } | Algorithm::Phases => {}
            Algorithm::Direct { shares } => {
                // The product writes every share, and a second dispatch reads them all.
                dispatches = 2.0;
                moved_quads = 2 * shares * problem.rows * problem.quads;
            }
            Algorithm::Winograd { side } => {
                bands = self.tiles(side) as f64 / problem.rows as f64;
                dispatches = 3.0;
                // Every point of every tile is written and read, on both sides of the product.
                moved_quads = 2 * problem.instances * problem.rows * (problem.depth + problem.quads);
            }
        }

        let costs = &tuning.costs;
        let weight_quads = self.weight_bytes(algorithm, tuning) as f64 / 16.0;
        let band = costs.product(problem, schedule)
            + moved_quads as f64 * costs.moved_quad
            + weight_quads * costs.weight_quad;
        let mut derived = 0.0;
        if algorithm.derives_weights() {
            derived = weight_quads * costs.transformed_quad;
            if tuning.transforming == Transforming::AsNeeded {
                derived += costs.dispatch;
            }
        }
        bands * (band + dispatches * costs.dispatch) + derived
    }

    /// Every choice. The first is the default: the cheapest whose schedule is not one of the tuning's
    /// alternatives. The others follow in order of estimated time.
    pub fn candidates(&self, tuning: &Tuning) -> Vec<Choice> {
        let mut choices = Vec::new();
        for algorithm in self.algorithms(tuning) {
            for &schedule in tuning.schedules.iter().chain(&tuning.alternatives) {
                if self.allows_halves(algorithm) || !schedule.takes_halves() {
                    choices.push(Choice { algorithm, schedule });
                }
            }
        }
        choices.sort_by_cached_key(|&choice| self.cost(choice, tuning) as u64);

        let default = choices.iter().position(|choice| !tuning.alternatives.contains(&choice.schedule));
        if let Some(index) = default {
            let choice = choices.remove(index);
            choices.insert(0, choice);
        }
        choices
    }
}

/// Whether a matrix `[outputs, taps down, taps across, inputs]` under this window is a linear layer.
pub(super) fn is_linear(matrix: &[usize], window: Window) -> bool {
    matrix[1] == 1 && matrix[2] == 1 && window == Window::default()
}

/// How many of Winograd's tiles go in one band, if the scratch memory has room for `room` of them. The bands
/// are as few as possible, and of nearly equal size.
fn tiles_in_band(tiles: usize, room: usize) -> usize {
    let most = (room / BAND_TILES).max(1) * BAND_TILES;
    let bands = tiles.div_ceil(most);
    tiles.div_ceil(bands).next_multiple_of(BAND_TILES).min(tiles)
}
