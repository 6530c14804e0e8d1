//! Random graphs for property tests.

use std::collections::BTreeMap;

use crate::{Graph, Node, Op, Pairing, Pointwise, SeededWeights, Tensor, Value, Weight};

/// Values in [−1, 1) for each of a graph's inputs.
pub fn seeded_inputs(graph: &Graph) -> BTreeMap<String, Tensor> {
    let input = |(name, value): (&str, Value)| {
        let shape = graph.shape(value).to_vec();
        let data = SeededWeights(0).uniform(name, shape.iter().product()).collect();
        (name.to_owned(), Tensor { shape, data })
    };
    graph.inputs().map(input).collect()
}

/// A small published graph with awkward shapes, of `length` random operations.
pub fn random_graph(seed: u64, length: usize) -> Graph {
    let mut maker =
        Maker { graph: Graph::new("random"), pool: Vec::new(), seed: SeededWeights(seed), draws: 0 };
    let shape = vec![maker.between(1, 2), maker.between(1, 9), maker.between(1, 5), maker.between(1, 6)];
    for (name, fixed) in [("context", true), ("x", false)] {
        maker.add(Op::Input { name: name.into(), shape: shape.clone(), fixed, optional: false }, &[]);
    }
    while maker.pool.len() < length + 2 {
        maker.grow();
    }
    let (last, other) = (maker.pool[maker.pool.len() - 1], maker.any());
    maker.graph.add_output("last", last);
    maker.graph.add_output("other", other);
    maker.graph
}

struct Maker {
    graph: Graph,
    /// The values that later operations may read.
    pool: Vec<Value>,
    seed: SeededWeights,
    draws: usize,
}

impl Maker {
    fn between(&mut self, least: usize, most: usize) -> usize {
        self.draws += 1;
        let unit = self.seed.uniform(&self.draws.to_string(), 1).sum::<f32>() / 2.0 + 0.5;
        (least + (unit * (most - least + 1) as f32) as usize).min(most)
    }

    fn any(&mut self) -> Value {
        let index = self.between(0, self.pool.len() - 1);
        self.pool[index]
    }

    /// Another value whose shape passes a test, if a few tries find one.
    fn partner(&mut self, suits: impl Fn(&[usize]) -> bool) -> Option<Value> {
        (0..6).find_map(|_| Some(self.any()).filter(|&value| suits(self.graph.shape(value))))
    }

    fn weight(&mut self, shape: &[usize]) -> Option<Value> {
        self.draws += 1;
        self.graph
            .add_weight(Weight::Source { name: format!("{}.weight", self.draws), shape: shape.to_vec() })
            .ok()
    }

    /// Operations that do not type are dropped, which keeps the choices below simple.
    fn add(&mut self, op: Op, args: &[Value]) -> Option<Value> {
        let value = self.graph.add(Node::new(op.name(), op, args)).ok()?;
        self.pool.push(value);
        Some(value)
    }

    fn layer(&mut self, op: Op, x: Value, matrix: &[usize]) -> Option<Value> {
        let args = [x, self.weight(matrix)?, self.weight(&matrix[..1])?];
        let count = self.between(2, 3);
        self.add(op, &args[..count])
    }

    fn grow(&mut self) -> Option<Value> {
        // Mostly the newest value, so that chains form and there is something to fuse.
        let x = if self.between(0, 3) == 0 { self.any() } else { self.pool[self.pool.len() - 1] };
        let shape = self.graph.shape(x).to_vec();
        let (rank, last) = (shape.len(), shape[shape.len() - 1]);
        let (axis, other_axis, width) =
            (self.between(0, rank - 1), self.between(0, rank - 1), self.between(1, 9));
        let is_small = shape.iter().product::<usize>() < 1000;
        let spatial = |amount: usize, rest: usize| {
            (0..rank).map(|i| if i >= 2 { amount } else { rest }).collect::<Vec<_>>()
        };

        match self.between(0, 18) {
            0..=2 => {
                let side = self.between(1, 3);
                let op = Op::Conv2d {
                    stride: self.between(1, 2),
                    pad: [0; 4].map(|_| self.between(0, side - 1) as isize),
                };
                self.layer(op, x, &[width, *shape.get(1)?, side, side])
            }
            3 => self.layer(Op::Linear, x, &[width, last]),
            4 => {
                let channels = *shape.get(1)?;
                let args = [x, self.weight(&[channels])?, self.weight(&[channels])?];
                // A large eps keeps groups of nearly equal values from magnifying rounding.
                let groups = self.between(1, 3);
                self.add(Op::GroupNorm { groups, eps: 0.1 }, &args)
            }
            5 if width > 6 => {
                let args = [x, self.weight(&[last])?, self.weight(&[last])?];
                self.add(Op::RowNorm { centred: true, eps: 0.1 }, &args)
            }
            5 => self.add(
                Op::Pointwise([Pointwise::Silu, Pointwise::Gelu, Pointwise::QuickGelu][width % 3]),
                &[x],
            ),
            6..=8 => {
                let function = [Pointwise::Add, Pointwise::Add, Pointwise::Mul][self.between(0, 2)];
                let broadcasts = |other: &[usize]| {
                    other.len() == rank && other.iter().zip(&shape).all(|(&a, &b)| a == b || a == 1)
                };
                let vector: Vec<usize> = (0..rank).map(|i| if i == axis { shape[i] } else { 1 }).collect();
                let other =
                    self.partner(broadcasts).filter(|_| width > 3).or_else(|| self.weight(&vector))?;
                self.add(
                    Op::Pointwise(function),
                    &if width.is_multiple_of(2) { [x, other] } else { [other, x] },
                )
            }
            9 if is_small => {
                let (before, after) = (spatial(self.between(0, 1), 0), spatial(1, usize::from(width == 1)));
                self.add(Op::Pad { before, after }, &[x])
            }
            10 if is_small => {
                self.add(Op::Upsample { factors: spatial(2, if width == 1 { 2 } else { 1 }) }, &[x])
            }
            11 if is_small => {
                let axis = if width > 3 { 1 } else { axis };
                let other = self.partner(|other| {
                    other.len() == rank && (0..rank).all(|i| i == axis || other[i] == shape[i])
                })?;
                self.add(Op::Concat { axis }, &[x, other])
            }
            12 => {
                let start = self.between(0, shape[axis] - 1);
                let len = self.between(1, shape[axis] - start);
                self.add(Op::Slice { axis, start, len }, &[x])
            }
            13 => {
                let mut perm: Vec<usize> = (0..rank).collect();
                perm.swap(axis, other_axis);
                self.add(Op::Transpose { perm }, &[x])
            }
            14 => {
                // Moves a factor from one axis to another, or merges two.
                let factor =
                    [2, 3, shape[axis]].into_iter().find(|&factor| shape[axis].is_multiple_of(factor))?;
                let mut shape = shape;
                shape[axis] /= factor;
                shape[other_axis] *= factor;
                if shape[axis] == 1 && width > 6 {
                    shape.remove(axis);
                }
                self.add(Op::Reshape { shape }, &[x])
            }
            15 if is_small && rank == 4 => {
                let flat =
                    self.add(Op::Reshape { shape: vec![shape[0], shape[1], shape[2] * shape[3]] }, &[x])?;
                let tokens = self.add(Op::Transpose { perm: vec![0, 2, 1] }, &[flat])?;
                let mut project = || self.layer(Op::Linear, tokens, &[2 * width, shape[1]]);
                let qkv = [project()?, project()?, project()?];
                let mixed = self
                    .add(Op::Attention { heads: 2, scale: 0.5, causal: width > 6, has_bias: false }, &qkv)?;
                let mixed = self.layer(Op::Linear, mixed, &[shape[1], 2 * width])?;
                let planes = self.add(Op::Transpose { perm: vec![0, 2, 1] }, &[mixed])?;
                let picture = self.add(Op::Reshape { shape }, &[planes])?;
                self.add(Op::Pointwise(Pointwise::Add), &[picture, x])
            }
            16 => {
                let function = [Pointwise::Tanh, Pointwise::Sigmoid, Pointwise::GeluTanh][width % 3];
                let y = self.add(Op::Pointwise(function), &[x])?;
                let other = self.weight(&vec![1; rank])?;
                let y = self
                    .add(Op::Pointwise(Pointwise::Sub), &if width > 4 { [y, other] } else { [other, y] })?;
                // An exponential is a divisor that stays away from zero.
                let divisor = self.add(Op::Pointwise(Pointwise::Exp), &[y])?;
                self.add(Op::Pointwise(Pointwise::Div), &[x, divisor])
            }
            17 => {
                let args = [x, self.weight(&[last])?];
                let count = self.between(1, 2);
                self.add(Op::RowNorm { centred: width > 6, eps: 0.1 }, &args[..count])
            }
            18 if is_small && rank > 1 => {
                let rows = shape[1..rank - 1].iter().product();
                let tokens = self.add(Op::Reshape { shape: vec![shape[0], rows, last] }, &[x])?;
                self.rotary_attention(tokens, 2 * width.div_ceil(2))
            }
            _ => None,
        }
    }

    /// Attention of four heads that share two heads of keys, with normalised and rotated queries, and perhaps a bias.
    fn rotary_attention(&mut self, x: Value, width: usize) -> Option<Value> {
        let &[batch, tokens, channels] = self.graph.shape(x) else { return None };
        let positions = self.add(Op::Iota { shape: vec![1, tokens, 1, 1], axis: 1, start: 3 }, &[])?;
        let rotations = self.add(Op::Rotations { widths: vec![width], theta: 10.0 }, &[positions])?;
        let queries = self.layer(Op::Linear, x, &[4 * width, channels])?;
        let queries = self.add(Op::Reshape { shape: vec![batch, tokens, 4, width] }, &[queries])?;
        let scale = self.weight(&[width])?;
        let queries = self.add(Op::RowNorm { centred: false, eps: 0.1 }, &[queries, scale])?;
        let pairing = [Pairing::Adjacent, Pairing::Halves][self.between(0, 1)];
        let queries = self.add(Op::Rope { pairing, eps: None }, &[queries, rotations])?;
        let mut args = vec![self.add(Op::Reshape { shape: vec![batch, tokens, 4 * width] }, &[queries])?];
        for _ in 0..2 {
            args.push(self.layer(Op::Linear, x, &[2 * width, channels])?);
        }
        let has_bias = self.between(0, 1) == 1;
        if has_bias {
            args.push(self.weight(&[1, 4, tokens, tokens])?);
        }
        let causal = self.between(0, 2) == 0;
        self.add(Op::Attention { heads: 4, scale: 0.5, causal, has_bias }, &args)
    }
}
