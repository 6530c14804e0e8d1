//! Normal noise that matches `torch.randn` on a CPU generator.

use rand_mt::Mt;

/// PyTorch turns uniforms into normals in blocks of this many.
const BLOCK: usize = 16;

#[derive(Clone)]
pub(super) struct Noise {
    engine: Mt,
    /// The second normal of a pair drawn for a tensor smaller than a block.
    spare: Option<f64>,
}

impl Noise {
    /// PyTorch seeds its engine with the low 32 bits.
    pub(super) fn new(seed: u64) -> Self {
        Self { engine: Mt::new(seed as u32), spare: None }
    }

    /// The next tensor of `count` elements.
    pub(super) fn draw(&mut self, count: usize) -> Vec<f32> {
        if count < BLOCK {
            return (0..count).map(|_| self.single() as f32).collect();
        }
        let mut values: Vec<f32> = (0..count).map(|_| self.uniform()).collect();
        values.chunks_exact_mut(BLOCK).for_each(box_muller);
        if !count.is_multiple_of(BLOCK) {
            let last = &mut values[count - BLOCK..];
            last.fill_with(|| self.uniform());
            box_muller(last);
        }
        values
    }

    fn uniform(&mut self) -> f32 {
        (self.engine.next_u32() & 0xff_ffff) as f32 / (1 << 24) as f32
    }

    fn single(&mut self) -> f64 {
        self.spare.take().unwrap_or_else(|| {
            let mut uniform = || {
                let bits = u64::from(self.engine.next_u32()) << 32 | u64::from(self.engine.next_u32());
                (bits & ((1 << 53) - 1)) as f64 / (1u64 << 53) as f64
            };
            let angle = std::f64::consts::TAU * uniform();
            let radius = (-2.0 * (-uniform()).ln_1p()).sqrt();
            self.spare = Some(radius * angle.sin());
            radius * angle.cos()
        })
    }
}

fn box_muller(block: &mut [f32]) {
    let (radii, angles) = block.split_at_mut(BLOCK / 2);
    for (first, second) in radii.iter_mut().zip(angles) {
        let radius = (-2.0 * (1.0 - *first).ln()).sqrt();
        let angle = std::f32::consts::TAU * *second;
        (*first, *second) = (radius * angle.cos(), radius * angle.sin());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_is_pytorchs() {
        let vectors: serde_json::Value =
            serde_json::from_str(include_str!("../../vectors/sampling.json")).unwrap();
        for case in vectors["noise"].as_array().unwrap() {
            let mut noise = Noise::new(case["seed"].as_u64().unwrap());
            for expected in serde_json::from_value::<Vec<Vec<f32>>>(case["draws"].clone()).unwrap() {
                let actual = noise.draw(expected.len());
                assert!(
                    actual.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 2e-6),
                    "{actual:?}\n{expected:?}"
                );
            }
        }
    }
}
