//! What every image transformer shares: its tokens are square patches of a picture's latents, in rows from the top.

use diffc_codegen::{Instance, Traits};
use diffc_ir::{Graph, Op, Pointwise, TypeError, Value, Weight};

use super::blocks::{Builder, Built};
use crate::models::Stage;
use crate::models::sizes::Sizing;
use crate::{Result, Size};

/// The key of a transformer's part, which also names its stage, and the name of the stage's result.
pub(crate) const TRANSFORMER: &str = "transformer";
pub(crate) const PREDICTION: &str = "out_sample";

/// The latents along a side of a patch.
pub(crate) const PATCH: usize = 2;

pub(super) const TRAITS: Traits = Traits {
    fits_f16: true,
    has_large_activations: false,
    runs_every_step: true,
    is_sensitive: false,
    kept_wide: &[],
};

/// How a picture is cut into tokens.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    /// How many pixels of a side one latent stands for.
    pub(crate) pixels_per_latent: u32,
    /// The size that the transformer's config states, in latents.
    pub(crate) stated: Option<Size>,
}

impl Grid {
    /// The rows and the columns of a picture's tokens.
    pub(crate) fn of(self, size: Size) -> (usize, usize) {
        ((size.height / self.factor()) as usize, (size.width / self.factor()) as usize)
    }

    /// The shape of a picture's latents.
    pub(crate) fn latents(self, batch: usize, channels: usize, size: Size) -> [usize; 4] {
        let (rows, columns) = self.of(size);
        [batch, channels, PATCH * rows, PATCH * columns]
    }
}

impl Sizing for Grid {
    fn factor(&self) -> u32 {
        PATCH as u32 * self.pixels_per_latent
    }

    fn stated_size(&self) -> Option<Size> {
        let pixels = |latents: u32| latents.saturating_mul(self.pixels_per_latent);
        self.stated.map(|size| Size { width: pixels(size.width), height: pixels(size.height) })
    }

    fn usual_side(&self) -> u32 {
        64 * self.factor()
    }

    fn pixels_per_element(&self, _channels: usize) -> Option<u32> {
        None
    }

    fn pixels_per_stated_unit(&self) -> u32 {
        self.pixels_per_latent
    }
}

/// A transformer's stage: a graph for each size, and for a model that `guides` another at batch 2.
pub(super) fn stage(
    modules: &[&str],
    sizes: &[Size],
    guides: bool,
    build: impl Fn(Size, usize) -> Result<Graph, TypeError>,
) -> Result<Stage> {
    let mut instances = Vec::new();
    for &size in sizes {
        for batch in 1..=1 + usize::from(guides) {
            let instance = Instance::new(build(size, batch)?, Some((size.width, size.height)));
            instances.push(Instance { is_guided: batch == 2, ..instance });
        }
    }
    Ok(Stage { traits: TRAITS, ..Stage::new(instances, modules.iter().map(|&module| module.into())) })
}

/// The order of a token's numbers, from the slowest axis to the fastest.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    ChannelRowColumn,
    RowColumnChannel,
}

impl Order {
    /// Takes `[batch, channels, rows, PATCH, columns, PATCH]` to the tokens' order.
    fn gathering(self) -> [usize; 6] {
        match self {
            Self::ChannelRowColumn => [0, 2, 4, 1, 3, 5],
            Self::RowColumnChannel => [0, 2, 4, 3, 5, 1],
        }
    }
}

fn split_shape([batch, channels, height, width]: [usize; 4]) -> [usize; 6] {
    [batch, channels, height / PATCH, PATCH, width / PATCH, PATCH]
}

impl Builder {
    /// Latents of this shape as `[batch, tokens, numbers]`.
    pub(crate) fn pack(&mut self, latents: Value, shape: [usize; 4], order: Order) -> Built {
        let split @ [batch, channels, rows, _, columns, _] = split_shape(shape);
        let x = self.reshape("patches.split", latents, &split)?;
        let x = self.op("patches.gathered", Op::Transpose { perm: order.gathering().into() }, &[x])?;
        self.reshape("patches", x, &[batch, rows * columns, channels * PATCH * PATCH])
    }

    /// The reverse.
    pub(crate) fn unpack(&mut self, tokens: Value, shape: [usize; 4], order: Order) -> Built {
        let split = split_shape(shape);
        let gathering = order.gathering();
        let x = self.reshape("latents.split", tokens, &gathering.map(|axis| split[axis]))?;
        let mut perm = vec![0; gathering.len()];
        for (place, axis) in gathering.into_iter().enumerate() {
            perm[axis] = place;
        }
        let x = self.op("latents.spread", Op::Transpose { perm }, &[x])?;
        self.reshape("latents", x, &shape)
    }

    /// Positions with `axes` coordinates, of which number `axis` is `x` and the others are zero. `x` has four axes,
    /// and the last is of extent 1.
    pub(super) fn along_axis(&mut self, x: Value, axis: usize, axes: usize) -> Built {
        let unit = (0..axes).map(|own| Weight::Fill { value: f32::from(own == axis), shape: vec![1; 4] });
        let unit = self.graph.add_weight(Weight::Concat(unit.collect(), 3))?;
        self.pointwise(format!("{}.placed", self.graph[x].label), Pointwise::Mul, &[x, unit])
    }

    /// The positions `[1, tokens, 1, axes]` of a picture's tokens, with the row and the column as coordinates 1 and 2.
    pub(super) fn grid_positions(&mut self, rows: usize, columns: usize, axes: usize) -> Built {
        let down = self.iota("positions.rows", &[1, rows, 1, 1], 1, 0)?;
        let down = self.along_axis(down, 1, axes)?;
        let across = self.iota("positions.columns", &[1, 1, columns, 1], 2, 0)?;
        let across = self.along_axis(across, 2, axes)?;
        let grid = self.add("positions.grid", down, across)?;
        self.reshape("positions.picture", grid, &[1, rows * columns, 1, axes])
    }

    /// Zeros that take no room in the pack, which is therefore the same at every size.
    pub(super) fn zeros(&mut self, label: &str, shape: &[usize]) -> Built {
        let first_axis = [&[1], shape].concat();
        let zeros = self.iota(label, &first_axis, 0, 0)?;
        self.reshape(label, zeros, shape)
    }
}
