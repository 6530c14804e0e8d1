//! diffc as its users meet it: the command, and the two public APIs.
//!
//! Tests that run a model need an adapter, and `real_ddpm` downloads its model once.

mod artifact;
mod bad_input;
#[cfg(feature = "hub")]
mod hub;
mod pictures;
#[cfg(feature = "hub")]
mod real_ddpm;
mod replacing;
mod runtime;
mod snapshots;
mod sources;
mod support;
mod unets;
