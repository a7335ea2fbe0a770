//! Random matrices of which any element can be computed on its own, on any rank or device.
//!
//! `kernels/check/fill.cu` computes the same values.

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's output function, applied to the `index`th state after `seed`.
pub fn mix(seed: u64, index: u64) -> u64 {
    let mut z = seed.wrapping_add(index.wrapping_add(1).wrapping_mul(GOLDEN_RATIO));
    z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// An unbounded matrix, uniform in ±`amplitude`, with every bit of the mantissa in use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Random {
    pub seed: u64,
    pub amplitude: f64,
}

impl Random {
    /// The `stream`th independent matrix of a run's `seed`, uniform in ±1.
    pub fn new(seed: u64, stream: u64) -> Self {
        Self { seed: mix(seed, stream), amplitude: 1.0 }
    }

    /// The matrix that begins at this one's `row`.
    pub fn below(self, row: usize) -> Self {
        Self { seed: self.seed.wrapping_add((row as u64).wrapping_mul(GOLDEN_RATIO)), ..self }
    }

    /// The elements of one row, by column.
    pub fn row(self, row: usize) -> impl Fn(usize) -> f64 + Copy {
        let row_seed = mix(self.seed, row as u64);
        let scale = self.amplitude * 0.5_f64.powi(63);
        move |col| mix(row_seed, col as u64) as i64 as f64 * scale
    }

    /// The root mean square of the elements.
    pub fn rms(self) -> f64 {
        self.amplitude / 3_f64.sqrt()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_centred_and_rows_are_uncorrelated() {
        let random = Random::new(7, 0);
        let count = 100_000;
        let mean = |f: &dyn Fn(usize) -> f64| (0..count).map(f).sum::<f64>() / count as f64;
        let first = random.row(0);
        let second = random.row(1);
        assert!(mean(&first).abs() < 0.01);
        assert!((mean(&|i| first(i).powi(2)).sqrt() - random.rms()).abs() < 0.01);
        assert!(mean(&|i| first(i) * second(i)).abs() < 0.01);
        assert!(mean(&|i| first(i + 1) * second(i)).abs() < 0.01);
    }
}
