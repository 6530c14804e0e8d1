//! Floats of one byte, and the scales that go with them.

use safetensors::Dtype;

use super::Checkpoint;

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
