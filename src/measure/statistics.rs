//! Statistics of samples.

use crate::report::Seconds;

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values
}

/// Panics if there are no values.
pub fn median(values: &[f64]) -> f64 {
    let values = sorted(values);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

/// Panics if there are no samples. The percentile is by nearest rank.
pub fn summarise(samples: &[f64]) -> Seconds {
    let (samples, count) = (sorted(samples), samples.len());
    Seconds {
        median: median(&samples),
        mean: samples.iter().sum::<f64>() / count as f64,
        min: samples[0],
        p95: samples[(95 * count).div_ceil(100) - 1],
        samples: count,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_samples() {
        let samples: Vec<f64> = (1..=40).rev().map(f64::from).collect();
        assert_eq!(
            summarise(&samples),
            Seconds { median: 20.5, mean: 20.5, min: 1.0, p95: 38.0, samples: 40 }
        );
        assert_eq!(summarise(&[3.0]), Seconds { median: 3.0, mean: 3.0, min: 3.0, p95: 3.0, samples: 1 });
    }
}
