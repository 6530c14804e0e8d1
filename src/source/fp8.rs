//! Floats of one byte, and the scales that go with them.

use safetensors::Dtype;
use serde_json::Value;

use super::Checkpoint;
use crate::{Failure, Result};

/// ComfyUI describes a quantised layer in JSON: in a tensor with this suffix, or for all layers in the metadata.
const DESCRIPTION: &str = ".comfy_quant";
const DESCRIPTIONS: &str = "_quantization_metadata";

/// Whether a tensor only says how to quantise a layer's input, or what format its weight has. diffc computes in floats.
pub(crate) fn is_quantisers_note(name: &str) -> bool {
    [".scale_input", ".input_scale", DESCRIPTION].iter().any(|suffix| name.ends_with(suffix))
}

/// The top byte of an f16.
pub(super) fn e5m2(byte: u8) -> f32 {
    half::f16::from_bits(u16::from(byte) << 8).to_f32()
}

/// It has no infinity, and one NaN of each sign. Its bits are an f16's with a bias of 7 in place of 15.
pub(super) fn e4m3(byte: u8) -> f32 {
    let (sign, magnitude) = (u16::from(byte & 0x80) << 8, u16::from(byte & 0x7f));
    if magnitude == 0x7f { f32::NAN } else { 256.0 * half::f16::from_bits(sign | magnitude << 7).to_f32() }
}

impl Checkpoint {
    /// The tensor that an fp8 weight is multiplied by, under any of its usual names. A listing has no
    /// types, so there any weight may have one.
    pub(crate) fn scale_of(&self, name: &str) -> Option<String> {
        let (layer, stored) = (name.strip_suffix("weight")?, &self.tensors.get(name)?.stored);
        let is_fp8 =
            stored.as_ref().is_none_or(|stored| matches!(stored.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2));
        let names = ["scale_weight", "weight_scale", "weight_scale_inv"].into_iter().filter(|_| is_fp8);
        names.map(|scale| format!("{layer}{scale}")).find(|scale| self.has(scale))
    }

    /// Fails on a layer that is described as anything but plain fp8. Other formats have the same names of tensors.
    pub(crate) fn refuse_other_quantisers(&self) -> Result<()> {
        let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap_or_default();
        let all = self.metadata.get(DESCRIPTIONS).map(|text| parse(text.as_bytes())).unwrap_or_default();
        let mut layers = all["layers"].as_object().cloned().unwrap_or_default();
        for name in self.names().filter(|_| self.has_values()) {
            if let Some(layer) = name.strip_suffix(DESCRIPTION) {
                layers.insert(layer.into(), self.with_bytes(name, parse)?);
            }
        }
        for (layer, description) in layers {
            let format = description["format"].as_str().or(description.as_str()).unwrap_or("float8");
            let is_rotated = description["convrot"] == true;
            if is_rotated || !format.starts_with("float8") {
                let rotated = if is_rotated { " with convrot" } else { "" };
                let message = format!(
                    "{layer:?} of {:?} is quantised as {format:?}{rotated}, which diffc does not read; get the model in \
                     bf16, in fp8 or as a GGUF",
                    self.path
                );
                return Err(Failure::weights(message).with_tensor(layer));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The figures are those of "FP8 Formats for Deep Learning", table 1.
    #[test]
    fn the_ends_of_each_range() {
        assert_eq!(
            [0x7e, 0xfe, 0x08, 0x07, 0x01, 0x38].map(e4m3),
            [448.0, -448.0, 2f32.powi(-6), 0.875 * 2f32.powi(-6), 2f32.powi(-9), 1.0]
        );
        assert_eq!(
            [0x7b, 0x04, 0x01, 0x7c].map(e5m2),
            [57344.0, 2f32.powi(-14), 2f32.powi(-16), f32::INFINITY]
        );
        assert!(e4m3(0xff).is_nan() && e5m2(0x7d).is_nan());
    }
}
