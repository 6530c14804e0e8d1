//! `fuse`: lets cheap operations ride on the contractions and norms around them.

mod epilogues;
mod loaders;
mod rotary;
mod siblings;

use diffc_ir::{Graph, TypeError};

pub(crate) use self::loaders::window_over;
use crate::clean_up::clean_up;

pub(crate) fn fuse(graph: &Graph) -> Result<Graph, TypeError> {
    // Each rewrite counts uses or compares operands, so it needs a clean graph.
    let graph = clean_up(&loaders::absorb_addressing(graph)?)?;
    let graph = clean_up(&rotary::absorb_norms(&graph)?)?;
    let graph = clean_up(&epilogues::attach_pointwise(&graph)?)?;
    siblings::merge_contractions(&graph)
}
