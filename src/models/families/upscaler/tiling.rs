//! Lets any graph from a picture to a picture take one of any size, a tile at a time. Everything here is read off the
//! graph, so it serves a graph in the text form as it does Real-ESRGAN.

use std::collections::HashSet;

use diffc_ir::{Graph, Op, Pointwise, TypeError, Value};
use diffc_runtime::internal::recipe::{Control, ControlKind, IMAGE, Tiles};

use super::reach::{Reach, reach};
use crate::Size;
use crate::models::networks::blocks::{Builder, Built};
use crate::models::recipe::{Painting, RecipeBuilder};

/// The input that is 1 where a tile lies outside a picture which is smaller than it.
const OUTSIDE: &str = "outside";

/// A margin covers the network's reach if that is at most a third of the tile, and is otherwise an eighth.
const COVERING_SHARE: u32 = 3;
const USUAL_SHARE: u32 = 8;

/// The ports of a graph from a picture to a picture.
pub(crate) struct Ends<'a> {
    input: &'a str,
    output: &'a str,
    channels: usize,
    pub(crate) tile: Size,
    scale: usize,
}

impl<'a> Ends<'a> {
    /// There are none unless the graph's one input and one output are pictures, and the second is a whole number of
    /// times the first.
    pub(crate) fn of(graph: &'a Graph) -> Option<Self> {
        let inputs = Vec::from_iter(graph.inputs().filter(|&(name, _)| name != OUTSIDE));
        let (&[(input, from)], &[(output, to)]) = (&inputs[..], &Vec::from_iter(graph.outputs())[..]) else { return None };
        let (&[1, channels @ 1..=4, rows, columns], &[1, 1..=4, out_rows, out_columns]) = (graph.shape(from), graph.shape(to))
        else {
            return None;
        };
        let scale = out_rows / rows;
        let tile = Size { width: columns as u32, height: rows as u32 };
        ((out_rows, out_columns) == (scale * rows, scale * columns)).then_some(Self { input, output, channels, tile, scale })
    }
}

/// The same graph with the input [`OUTSIDE`]. Whatever a convolution reads is zero there, as its padding would be. So a
/// picture that is smaller than a tile gives what it would in a graph of its own size.
pub(crate) fn masked(old: &Graph) -> Result<Graph, TypeError> {
    let Some(Ends { tile, .. }) = Ends::of(old).filter(|_| old.inputs().count() == 1) else { return Ok(old.clone()) };
    // A convolution reads through a join or an enlargement, so the mask goes before those, into an epilogue.
    let mut is_read = HashSet::new();
    for value in old.values().rev() {
        match &old[value].op {
            Op::Conv2d { pad, .. } if *pad != [0; 4] => drop(is_read.insert(old[value].args[0])),
            Op::Pad { before, after } if before.len() == 4 && before[2..].iter().chain(&after[2..]).any(|&zeros| zeros > 0) => {
                is_read.insert(old[value].args[0]);
            }
            Op::Concat { axis: 1 } | Op::Upsample { .. } if is_read.remove(&value) => is_read.extend(&old[value].args),
            _ => {}
        }
    }

    let mut b = Builder::new(old.stage());
    let shape = vec![1, 1, tile.height as usize, tile.width as usize];
    let outside = b.op(OUTSIDE, Op::Input { name: OUTSIDE.into(), shape, fixed: false, optional: true }, &[])?;
    let inside = b.affine(outside, -1.0, 1.0)?;
    let outputs = b.copy(old, |b, value, node| {
        let is_zero_there = matches!(node.op, Op::Input { .. });
        let x = b.graph.add(node)?;
        if is_read.contains(&value) && !is_zero_there { within(b, x, inside) } else { Ok(x) }
    })?;
    for (name, value) in outputs {
        b.graph.add_output(name, value);
    }
    Ok(b.graph)
}

/// Planes of any resolution, times a mask at the tile's own.
fn within(b: &mut Builder, x: Value, inside: Value) -> Built {
    let (&[_, _, rows, columns], &[_, _, tile_rows, tile_columns]) = (b.graph.shape(x), b.graph.shape(inside)) else {
        return Ok(x);
    };
    let (finer, coarser) = (rows / tile_rows, tile_rows / rows);
    let mask = if (rows, columns) == (tile_rows, tile_columns) {
        inside
    } else if (rows, columns) == (finer * tile_rows, finer * tile_columns) {
        b.op("inside.finer", Op::Upsample { factors: vec![1, 1, finer, finer] }, &[inside])?
    } else if (coarser * rows, coarser * columns) == (tile_rows, tile_columns) {
        let squares = b.pixel_unshuffle("inside.squares", inside, coarser)?;
        b.range("inside.coarser", squares, 1, 0..1)?
    } else {
        return Ok(x);
    };
    b.pointwise(format!("{}.inside", b.graph[x].label), Pointwise::Mul, &[x, mask])
}

/// How a [masked] graph paints. `picture` is the size of the one that it is about to take, if that is known.
pub(crate) fn painting(graph: &Graph, picture: Option<Size>, assumptions: &mut Vec<String>) -> Painting {
    let Some(Ends { input, output, channels, tile, scale }) = Ends::of(graph) else { return Painting::Impossible(None) };
    let Reach { pixels: reach, coarsest } = reach(graph, input, tile);
    let multiple = if tile.width.is_multiple_of(coarsest) && tile.height.is_multiple_of(coarsest) { coarsest } else { 1 };
    let covering = (reach / f64::from(multiple)).ceil() * f64::from(multiple);
    let mut has_seams = false;
    let mut margin = |side: u32, picture_side: Option<u32>| {
        if covering <= f64::from(side / COVERING_SHARE) {
            return covering as u32;
        }
        has_seams |= picture_side.is_none_or(|own| own > side);
        side / USUAL_SHARE / multiple * multiple
    };
    let margin = (margin(tile.width, picture.map(|own| own.width)), margin(tile.height, picture.map(|own| own.height)));
    if reach.is_infinite() && picture != Some(tile) {
        assumptions.push(format!(
            "the network sees the whole of each tile of {tile}, and the black around a smaller picture, so only a picture \
             of that size gets what it would in one piece"
        ));
    } else if has_seams {
        assumptions.push(format!(
            "tiles of {tile} have margins of {}, but the network reaches {covering} pixels, so they differ a little from the whole picture \
             at once; the option `size` sets the tile",
            margin.0.min(margin.1)
        ));
    }

    let mut recipe = RecipeBuilder::new(vec![tile]);
    recipe.control(IMAGE, Control { kind: ControlKind::Picture { channels }, required: true, needs: None });
    let (stage, input, output, outside) = (graph.stage().into(), input.into(), output.into(), OUTSIDE.into());
    recipe.tiles(Tiles { stage, input, output, outside, scale: scale as u32, margin, multiple })
}
