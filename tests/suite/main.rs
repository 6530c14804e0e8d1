//! diffc as its users meet it: the command, and the two public APIs.
//!
//! Tests that run a model need an adapter, and those of the real DDPM download it once.

mod add_ons;
mod artifact;
mod autoencoders;
mod bad_input;
mod cache;
#[path = "../released/clients/client.rs"]
mod client;
#[cfg(target_os = "linux")]
mod driver;
mod embedding;
mod failures;
mod flows;
mod hosting;
#[cfg(feature = "hub")]
mod hub;
mod inputs;
mod int8;
#[cfg(unix)]
mod interrupts;
mod klein;
mod limits;
mod line_ends;
mod listings;
mod manual;
mod mutations;
mod packs;
mod picture_files;
mod pictures;
#[cfg(feature = "hub")]
mod real_ddpm;
mod recipes;
mod released;
mod replacing;
mod runtime;
mod saved_files;
mod serve;
mod snapshots;
mod sources;
mod speed;
mod spellings;
mod stable_diffusion;
mod support;
mod toy_family;
mod unets;
mod values;
mod variants;
