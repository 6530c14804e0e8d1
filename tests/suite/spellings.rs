//! Tensors under other people's names and in their files, written apart from diffc's own readers.

use std::io::{Cursor, Write};

use diffc_ir::Tensor;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::support::Tensors;

pub(crate) fn renamed(tensors: &Tensors, renames: &[(&str, &str)]) -> Tensors {
    let rename = |name: &String| renames.iter().fold(name.clone(), |name, (from, to)| name.replace(from, to));
    tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect()
}

pub(crate) fn behind(prefix: &str, tensors: &Tensors) -> Tensors {
    tensors.iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor.clone())).collect()
}

pub(crate) fn old_diffusers(tensors: &Tensors) -> Tensors {
    renamed(
        tensors,
        &[(".to_q.", ".query."), (".to_k.", ".key."), (".to_v.", ".value."), (".to_out.0.", ".proj_attn.")],
    )
}

/// From diffusers' old or new names, for a model of this many levels.
pub(crate) fn ldm(tensors: &Tensors, levels: usize) -> Tensors {
    let mut tensors = renamed(
        &old_diffusers(tensors),
        &[
            ("time_embedding.linear_1", "temb.dense.0"),
            ("time_embedding.linear_2", "temb.dense.1"),
            ("mid_block.resnets.0", "mid.block_1"),
            ("mid_block.resnets.1", "mid.block_2"),
            ("mid_block.attentions.0", "mid.attn_1"),
            ("down_blocks", "down"),
            ("resnets", "block"),
            ("attentions", "attn"),
            ("samplers.0", "sample"),
            (".query.", ".q."),
            (".key.", ".k."),
            (".value.", ".v."),
            ("proj_attn", "proj_out"),
            ("group_norm", "norm"),
            ("conv_norm_out", "norm_out"),
            ("conv_shortcut", "nin_shortcut"),
            ("time_emb_proj", "temb_proj"),
        ],
    );
    for index in 0..levels {
        tensors =
            renamed(&tensors, &[(&format!("up_blocks.{index}."), &format!("up.{}.", levels - 1 - index))]);
    }
    for (_, tensor) in
        tensors.iter_mut().filter(|(name, tensor)| name.contains("attn") && tensor.shape.len() == 2)
    {
        tensor.shape.extend([1, 1]);
    }
    tensors
}

pub(crate) fn tensorflow(tensors: &Tensors, levels: usize) -> Tensors {
    let scopes = [
        ("dense.", "dense"),
        ("down.", "down_"),
        ("up.", "up_"),
        ("block.", "block_"),
        ("attn.", "attn_"),
        (".", "/"),
    ];
    let variable = |(name, mut tensor): (String, Tensor)| {
        let (weight, bias) = if name.contains("norm") { ("gamma", "beta") } else { ("W", "b") };
        if let [_, _, 1, 1] = tensor.shape[..] {
            tensor.shape.truncate(2);
        }
        let axes = [&[0][..], &[1, 0], &[], &[2, 3, 1, 0]][tensor.shape.len() - 1];
        (format!("model/{name}").replace("weight", weight).replace("bias", bias), tensor.transpose(axes))
    };
    renamed(&ldm(tensors, levels), &scopes).into_iter().map(variable).collect()
}

/// One line for each tensor.
pub(crate) fn listed(tensors: &Tensors, line: impl Fn(&str, &[usize]) -> String) -> String {
    tensors.iter().map(|(name, tensor)| line(name, &tensor.shape) + "\n").collect()
}

/// As `numpy.savez` writes f32 arrays; or `savez_compressed`, those in Fortran's order.
pub(crate) fn npz(tensors: &Tensors, fortran: bool) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let (method, order) =
        if fortran { (CompressionMethod::Deflated, "True") } else { (CompressionMethod::Stored, "False") };
    for (name, tensor) in tensors {
        let shape: String = tensor.shape.iter().map(|extent| format!("{extent}, ")).collect();
        let header = format!(
            "{:117}\n",
            format!("{{'descr': '<f4', 'fortran_order': {order}, 'shape': ({shape}), }}")
        );
        let reversed: Vec<usize> = (0..tensor.shape.len()).rev().collect();
        let data = if fortran { &tensor.transpose(&reversed).data } else { &tensor.data };
        archive
            .start_file(format!("{name}.npy"), SimpleFileOptions::default().compression_method(method))
            .unwrap();
        for part in [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), bytemuck::cast_slice(data)] {
            archive.write_all(part).unwrap();
        }
    }
    archive.finish().unwrap().into_inner()
}
