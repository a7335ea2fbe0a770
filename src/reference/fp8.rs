//! Current per-tensor scaling: the passes that turn a tensor into a GEMM's fp8 operand, and the two fp8 formats.
//!
//! A tensor is multiplied by its scale, which brings its largest magnitude to the format's largest value, and rounded.
//! A GEMM multiplies its sums by the inverses of its operands' scales. `M` is a matrix, or a schedule's slice of one.

use crate::types::Dtype;

/// A smaller maximum counts as this, so that a tensor of zeros has a finite scale. `kernels/fp8/cast.cu` has it too.
const LEAST_MAXIMUM: f32 = 1e-12;

/// The longest sum that a forward GEMM leaves to the tensor cores, whose error grows in proportion to it.
pub const LONGEST_FAST_SUM: usize = 8192;
/// The normwise error that such a sum adds to the rounding of its result.
pub const FAST_SUM_ERROR: f64 = 0.002;

/// One memory-bound kernel of the recipe. Maxima are fp32, with one in each row.
#[derive(Clone, Debug, PartialEq)]
pub enum Fp8Pass<M> {
    /// Sets maxima to zero.
    Clear(M),
    /// Raises `maximum` to the largest magnitude in `source`.
    Maximum {
        source: M,
        maximum: M,
    },
    Cast(Cast<M>),
    /// Transposes an fp8 matrix.
    Transpose {
        source: M,
        target: M,
    },
}

/// Scales a matrix and rounds it to the type of `target`.
#[derive(Clone, Debug, PartialEq)]
pub struct Cast<M> {
    pub source: M,
    /// The tensor's maximum, or each rank's where they share the tensor.
    pub maxima: M,
    /// One fp32 element, which the cast writes.
    pub inverse_scale: M,
    pub target: M,
    pub transposed: Option<M>,
}

/// What a GEMM on cast operands needs besides them.
#[derive(Clone, Debug, PartialEq)]
pub struct Scaling<M> {
    /// Of A and of B.
    pub inverse_scales: [M; 2],
    /// Whether the tensor cores may keep the whole sum, in about 14 bits. Otherwise partial sums are added in fp32.
    pub fast_accumulation: bool,
    /// With an epilogue, it is raised to the largest magnitude in the epilogue's target.
    pub maximum: Option<M>,
}

impl<M> Scaling<M> {
    pub fn map<N>(&self, function: impl Fn(&M) -> N) -> Scaling<N> {
        Scaling {
            inverse_scales: self.inverse_scales.each_ref().map(&function),
            fast_accumulation: self.fast_accumulation,
            maximum: self.maximum.as_ref().map(&function),
        }
    }
}

impl<M> Fp8Pass<M> {
    /// Replaces each operand that has the tensor's rows by `rows`, and each other by `others`.
    pub fn map<N>(&self, rows: impl Fn(&M) -> N, others: impl Fn(&M) -> N) -> Fp8Pass<N> {
        match self {
            Self::Clear(maxima) => Fp8Pass::Clear(others(maxima)),
            Self::Maximum { source, maximum } => {
                Fp8Pass::Maximum { source: rows(source), maximum: others(maximum) }
            }
            Self::Cast(cast) => Fp8Pass::Cast(Cast {
                source: rows(&cast.source),
                maxima: others(&cast.maxima),
                inverse_scale: others(&cast.inverse_scale),
                target: rows(&cast.target),
                transposed: cast.transposed.as_ref().map(&others),
            }),
            Self::Transpose { source, target } => {
                Fp8Pass::Transpose { source: rows(source), target: others(target) }
            }
        }
    }

    pub fn reads(&self) -> Vec<&M> {
        match self {
            Self::Clear(_) => vec![],
            Self::Maximum { source, .. } | Self::Transpose { source, .. } => vec![source],
            Self::Cast(cast) => vec![&cast.source, &cast.maxima],
        }
    }

    pub fn writes(&self) -> Vec<&M> {
        match self {
            Self::Clear(target) | Self::Maximum { maximum: target, .. } | Self::Transpose { target, .. } => {
                vec![target]
            }
            Self::Cast(cast) => {
                [&cast.inverse_scale, &cast.target].into_iter().chain(&cast.transposed).collect()
            }
        }
    }
}

/// An 8-bit format: a sign, an exponent and a fraction, with subnormal numbers.
#[derive(Clone, Copy)]
pub struct Fp8Format {
    fraction_bits: i32,
    /// The exponent of the smallest normal number.
    least_exponent: i32,
    /// The bits of the largest finite number. All above it count as NaN.
    largest_bits: u8,
}

impl Fp8Format {
    const SIGN: u8 = 0x80;
    const NAN: u8 = 0x7f;

    pub fn of(dtype: Dtype) -> Option<Self> {
        match dtype {
            Dtype::Fp8 => Some(Self { fraction_bits: 3, least_exponent: -6, largest_bits: 0x7e }),
            Dtype::E5m2 => Some(Self { fraction_bits: 2, least_exponent: -14, largest_bits: 0x7b }),
            _ => None,
        }
    }

    pub fn largest(self) -> f32 {
        self.decode(self.largest_bits)
    }

    /// What a tensor with this largest magnitude is multiplied by.
    pub fn scale(self, maximum: f32) -> f32 {
        self.largest() / maximum.max(LEAST_MAXIMUM)
    }

    pub fn decode(self, bits: u8) -> f32 {
        let magnitude = i32::from(bits & !Self::SIGN);
        if magnitude > self.largest_bits.into() {
            return f32::NAN;
        }
        let binades = ((magnitude >> self.fraction_bits) - 1).max(0);
        let units = magnitude - (binades << self.fraction_bits);
        let value = units as f32 * self.unit(binades);
        if bits & Self::SIGN == 0 { value } else { -value }
    }

    /// Rounds to the nearest value, and a tie to the even one. What is too large becomes the largest.
    pub fn encode(self, value: f32) -> u8 {
        if value.is_nan() {
            return Self::NAN;
        }
        let magnitude = value.abs().min(self.largest());
        let exponent = (magnitude.to_bits() >> 23) as i32 - 127;
        let binades = (exponent - self.least_exponent).max(0);
        let units = (magnitude / self.unit(binades)).round_ties_even() as i32;
        let sign = if value.is_sign_negative() { Self::SIGN } else { 0 };
        sign | ((binades << self.fraction_bits) + units) as u8
    }

    /// The distance between neighbouring values, so many `binades` above the smallest normal number.
    fn unit(self, binades: i32) -> f32 {
        2_f32.powi(self.least_exponent + binades - self.fraction_bits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_formats_have_their_published_ranges() {
        for (dtype, smallest, one, largest) in
            [(Dtype::Fp8, -9, 0x38, 448.0), (Dtype::E5m2, -16, 0x3c, 57344.0)]
        {
            let format = Fp8Format::of(dtype).unwrap();
            assert_eq!(
                [1, one, one | 0x80].map(|bits| format.decode(bits)),
                [2_f32.powi(smallest), 1.0, -1.0]
            );
            assert_eq!(format.largest(), largest);
            assert_eq!(format.decode(format.encode(f32::NEG_INFINITY)), -largest);
            assert!(format.decode(format.encode(f32::NAN)).is_nan());
            assert!(format.scale(0.0).is_finite());
        }
    }

    #[test]
    fn a_value_rounds_to_the_nearer_neighbour_and_a_tie_to_the_even_one() {
        for format in [Dtype::Fp8, Dtype::E5m2].map(|dtype| Fp8Format::of(dtype).unwrap()) {
            for below in 0..format.largest_bits {
                let middle = (format.decode(below) + format.decode(below + 1)) / 2.0;
                let values = [format.decode(below), middle.next_down(), middle, middle.next_up()];
                assert_eq!(
                    values.map(|value| format.encode(value)),
                    [below, below, below + below % 2, below + 1]
                );
            }
        }
    }
}
