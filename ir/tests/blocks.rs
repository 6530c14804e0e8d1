//! Block formats, against values from the `gguf` package, and the error that rounding leaves.

use diffc_ir::{BlockFormat, SeededWeights, Tensor, Weights};

fn bytes(hex: &str) -> Vec<u8> {
    (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
}

#[test]
fn every_gguf_format_gives_the_values_of_the_gguf_package() {
    let lines: Vec<Vec<&str>> =
        include_str!("blocks.txt").lines().map(|line| line.split(' ').collect()).collect();
    for format in BlockFormat::ALL.into_iter().filter(|&format| format != BlockFormat::Int4) {
        let line = lines.iter().find(|line| line[0] == format.to_string()).unwrap();
        let expected: Vec<f32> =
            bytes(line[2]).as_chunks().0.iter().map(|&own| f32::from_le_bytes(own)).collect();
        assert_eq!(format.decode(&bytes(line[1]), format.length()), expected, "{format}");
    }
}

fn error(format: BlockFormat, values: Vec<f32>, row_length: usize) -> f64 {
    let shape = vec![values.len()];
    let data = format.decode(&format.encode(&values, row_length).unwrap(), row_length);
    Tensor { shape: shape.clone(), data }.relative_error(&Tensor { shape, data: values })
}

#[test]
fn rounding_beats_even_levels_at_any_magnitude() {
    let uniform = SeededWeights(1).read("w", &[200, 64]).unwrap();
    for magnitude in [1e-3, 1.0, 100.0] {
        let values: Vec<f32> = uniform.iter().map(|value| magnitude * value).collect();
        // The best fixed quantiser of a uniform source with n levels leaves a relative error of 1/n.
        assert!(error(BlockFormat::Int4, values.clone(), 64) < 1.0 / 16.0, "{magnitude}");
        assert!(error(BlockFormat::Q8_0, values, 64) < 1.0 / 200.0, "{magnitude}");
    }
}

#[test]
fn zeros_stay_zeros_and_what_does_not_fit_is_refused() {
    for format in [BlockFormat::Int4, BlockFormat::Q8_0] {
        assert_eq!(format.decode(&format.encode(&[0.0; 40], 40).unwrap(), 40), [0.0; 40]);
        assert!(error(format, vec![-0.5; 32], 32) < 0.02);
        assert_eq!(format.encode(&[1e12; 32], 32), None);
    }
}
