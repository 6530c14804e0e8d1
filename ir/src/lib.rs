//! diffc's intermediate representation: a graph of operations on statically shaped tensors.
//!
//! This crate is a part of the compiler, and its Rust API changes with it. The text form
//! ([`parse()`] and [`print()`]) is the stable way in.

mod blocks;
mod elements;
mod gates;
mod graph;
mod infer;
mod interpret;
mod op;
mod roles;
mod rows;
mod seeded;
mod tensor;
#[cfg(feature = "testing")]
pub mod testing;
mod text;
mod types;
mod verify;
mod weight;

pub use blocks::{BlockFormat, Fields, Structure};
pub use graph::{Graph, LENGTH_SUFFIX, Node, Step, Value};
pub use infer::TypeError;
pub use interpret::{InterpretError, interpret, interpret_each, rotation_frequencies, timestep_frequencies};
pub use op::{Op, Pairing, Pointwise, Window};
pub use roles::Role;
pub use seeded::SeededWeights;
pub use tensor::Tensor;
pub use text::{ParseError, is_text_form, parse, print, value_names};
pub use types::{DType, List, MAX_ELEMENTS, MAX_RANK, Type, strides};
pub use verify::{MAX_OPERANDS, VerifyError, verify};
pub use weight::{Weight, WeightError, Weights, nearest};
