//! diffc's graph rewrites. [`optimize`] lists them in order.
//!
//! Each pass reads a graph and builds another that the interpreter cannot tell from it, up to
//! rounding. This crate is a part of the compiler, and its Rust API changes with it.

mod blocks;
mod branch;
mod channels_last;
mod clean_up;
mod fold_int8;
mod fuse;
mod hoist;
mod narrow;
mod order;
mod round_weights;
mod split;
mod views;

use diffc_ir::{DType, Graph, TypeError, WeightError, Weights, verify};

pub use crate::branch::{Branch, Branches};
use crate::clean_up::clean_up;
pub use crate::split::Limits;

/// The passes that can be switched off.
pub const OPTIONAL_PASSES: [&str; 3] = ["fold-int8", "fuse", "hoist"];

/// What [`optimize`] does.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Names from [`OPTIONAL_PASSES`] to leave out.
    pub skip: &'a [String],
    /// How to store float matrices.
    pub storage: DType,
    /// The weights' values, where there are any. A matrix that they show to overflow f16 stays f32, and one that
    /// they have in blocks stays so.
    pub weights: Option<&'a dyn Weights>,
    /// The starts of the names of other tensors whose matrices stay f32.
    pub kept_wide: &'a [&'a str],
    /// The side branches of a stage that has adapters.
    pub branches: Option<Branches<'a>>,
    /// What one dispatch may do.
    pub limits: Limits,
}

/// Why a graph could not be optimised.
#[derive(Debug, thiserror::Error)]
pub enum PassError {
    /// A weight could not be read.
    #[error(transparent)]
    Weight(#[from] WeightError),
    /// A pass built a graph that is not valid.
    #[error("the `{pass}` pass broke the graph: {problem}")]
    Broken {
        /// The pass's name.
        pass: &'static str,
        /// The rule that the graph breaks.
        problem: String,
    },
}

/// Takes a verified graph to the form that kernels are made from, showing `observe` the graph
/// after each pass.
pub fn optimize(
    mut graph: Graph,
    options: Options<'_>,
    mut observe: impl FnMut(&'static str, &Graph),
) -> Result<Graph, PassError> {
    type Pass<'a> = &'a dyn Fn(&Graph) -> Result<Graph, TypeError>;
    let mut run = |graph: &mut Graph, pass: &'static str, rewrite: Pass<'_>| {
        if OPTIONAL_PASSES.contains(&pass) && options.skip.iter().any(|name| name == pass) {
            return Ok(());
        }
        let broken = |problem: String| PassError::Broken { pass, problem };
        *graph = rewrite(graph).and_then(|graph| clean_up(&graph)).map_err(|e| broken(e.to_string()))?;
        verify(graph).map_err(|e| broken(e.to_string()))?;
        observe(pass, graph);
        Ok::<(), PassError>(())
    };

    run(&mut graph, "channels-last", &channels_last::channels_last)?;
    if fold_int8::applies(&graph) {
        run(&mut graph, "fold-int8", &fold_int8::fold_int8)?;
    }
    if let Some(weights) = options.weights.filter(|&weights| blocks::has_stored_blocks(&graph, weights)) {
        run(&mut graph, "keep-blocks", &|graph| blocks::keep_blocks(graph, weights))?;
    }
    match options.storage {
        DType::I8 => run(&mut graph, "round-weights", &round_weights::round_weights)?,
        DType::Blocks(format) => {
            run(&mut graph, "round-blocks", &|graph| blocks::round_blocks(graph, format))?
        }
        DType::F32 | DType::F16 => {}
    }
    // Before `fuse`, which must not attach a step's work to a node that could run once.
    run(&mut graph, "hoist", &hoist::hoist)?;
    run(&mut graph, "fuse", &fuse::fuse)?;
    if options.storage != DType::F32 {
        let wide = narrow::staying_wide(&graph, options.weights, options.kept_wide)?;
        run(&mut graph, "narrow", &|graph| narrow::narrow(graph, &wide))?;
    }
    if let Some(branches) = options.branches {
        run(&mut graph, "branch", &|graph| branch::branch(graph, branches))?;
    }
    run(&mut graph, "split", &|graph| split::split(graph, options.limits))?;
    run(&mut graph, "order", &order::order)?;
    Ok(graph)
}
