//! Functions of single elements. `kernels/check/pointwise.cu` computes the same.

use std::f64::consts::FRAC_2_PI;

use crate::types::Activation;

/// A function of the elements x, y and z at one position of up to three matrices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pointwise {
    /// s x
    Scale(f64),
    /// x + s y
    AddScaled(f64),
    /// gelu(x)
    Gelu,
    /// gelu′(x) y
    GeluGradient,
    /// silu(x) y
    Swiglu,
    /// silu′(x) y z
    SwigluGradient,
    /// x + s
    Offset(f64),
    /// x y
    Multiply,
    /// 1 / √x
    InverseRoot,
}

impl Pointwise {
    /// The function's value. Arguments that it does not take are ignored.
    pub fn apply(self, [x, y, z]: [f64; 3]) -> f64 {
        let root = FRAC_2_PI.sqrt();
        let bend = || (root * (x + 0.044_715 * x.powi(3))).tanh();
        match self {
            Self::Scale(s) => s * x,
            Self::AddScaled(s) => x + s * y,
            Self::Gelu => x * (1.0 + bend()) / 2.0,
            Self::GeluGradient => {
                let bend = bend();
                y * (1.0 + bend + x * (1.0 - bend * bend) * root * (1.0 + 0.134_145 * x * x)) / 2.0
            }
            Self::Swiglu => y * x / (1.0 + (-x).exp()),
            Self::SwigluGradient => y * z * (1.0 + x / (1.0 + x.exp())) / (1.0 + (-x).exp()),
            Self::Offset(s) => x + s,
            Self::Multiply => x * y,
            Self::InverseRoot => x.sqrt().recip(),
        }
    }

    /// The typical magnitude of the result, given those of independent arguments. The x of an activation and of a
    /// root is about 1.
    pub(super) fn rms(self, arguments: &[f64]) -> f64 {
        match self {
            Self::Scale(s) => s.abs() * arguments[0],
            Self::AddScaled(s) => arguments[0].hypot(s * arguments[1]),
            Self::Offset(s) => arguments[0].hypot(s),
            Self::Multiply => arguments[0] * arguments[1],
            Self::InverseRoot => 1.0,
            _ => 0.6 * arguments.iter().product::<f64>(),
        }
    }
}

/// An activation, or its gradient, of a GEMM C. `M` is a matrix, or a schedule's slice of one.
#[derive(Clone, Debug, PartialEq)]
pub struct Epilogue<M> {
    pub activation: Activation,
    /// For the gradient, the forward pass's Z. C is then dH, which need not be stored, and the target is dZ.
    /// In the forward pass it is `None`: C is Z, and the target is H.
    pub z: Option<M>,
    pub target: M,
}

impl<M> Epilogue<M> {
    pub fn map<N>(&self, function: impl Fn(&M) -> N) -> Epilogue<N> {
        Epilogue {
            activation: self.activation,
            z: self.z.as_ref().map(&function),
            target: function(&self.target),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Pointwise::*, *};

    #[test]
    fn activations_have_their_known_values() {
        assert!((Gelu.apply([1.0, 0.0, 0.0]) - 0.841_192).abs() < 1e-6);
        assert!((Swiglu.apply([1.0, 2.0, 0.0]) - 1.462_117).abs() < 1e-6);
    }

    #[test]
    fn gradients_are_the_slopes_of_the_activations() {
        for x in [-4.0, -0.7, 0.0, 0.3, 2.5] {
            let slope = |f: Pointwise| (f.apply([x + 1e-6, 3.0, 0.0]) - f.apply([x - 1e-6, 3.0, 0.0])) / 2e-6;
            assert!((GeluGradient.apply([x, 2.0, 0.0]) - 2.0 * slope(Gelu)).abs() < 1e-8, "{x}");
            assert!((SwigluGradient.apply([x, 3.0, 2.0]) - 2.0 * slope(Swiglu)).abs() < 1e-8, "{x}");
        }
    }
}
