//! The transformer's names in single files, which are those of Lumina, its forerunner.

use super::{EMBEDDER, FINAL_LAYER};
use crate::models::naming::{Respellings, Scheme};
use crate::models::networks::original::{Originals, third_of_qkv};

pub(super) const ORIGINALS: Originals = Originals {
    scheme: Scheme("Lumina's"),
    marks: &["cap_pad_token"],
    original_mark: "x_embedder.weight",
    respellings: |_| NAMES,
    share: third_of_qkv,
    has_shift_first: false,
};

const NAMES: Respellings = &[
    (EMBEDDER, "x_embedder"),
    (FINAL_LAYER, "final_layer"),
    ("to_q", "qkv"),
    ("to_k", "qkv"),
    ("to_v", "qkv"),
    ("to_out.0", "out"),
    ("norm_q", "q_norm"),
    ("norm_k", "k_norm"),
];
