//! The names of a block's tensors. The module above says what each is.

use crate::layer::sharding::{MlpNames, MlpTensors, Tensor};

/// One norm's parameters, its output, and their gradients.
#[derive(Clone, Copy)]
pub struct NormNames {
    pub gain: Tensor,
    pub bias: Tensor,
    pub output: Tensor,
    /// The copy of the output that the backward pass uses.
    pub saved: Tensor,
    pub d_output: Tensor,
    /// A column, like `d_bias`.
    pub d_gain: Tensor,
    pub d_bias: Tensor,
}

pub const NORM_1: NormNames = NormNames {
    gain: Tensor::named("G1"),
    bias: Tensor::named("B1"),
    output: Tensor::named("N1"),
    saved: Tensor::named("saved N1"),
    d_output: Tensor::named("dN1"),
    d_gain: Tensor::named("dG1"),
    d_bias: Tensor::named("dB1"),
};

pub const NORM_2: NormNames = NormNames {
    gain: Tensor::named("G2"),
    bias: Tensor::named("B2"),
    output: Tensor::named("N2"),
    saved: Tensor::named("saved N2"),
    d_output: Tensor::named("dN2"),
    d_gain: Tensor::named("dG2"),
    d_bias: Tensor::named("dB2"),
};

/// One of attention's three inputs, with the weights that make it.
#[derive(Clone, Copy)]
pub struct InputNames {
    pub values: Tensor,
    pub gradient: Tensor,
    pub weights: Tensor,
    pub d_weights: Tensor,
}

pub const Q: InputNames = InputNames {
    values: Tensor::named("Q"),
    gradient: Tensor::named("dQ"),
    weights: Tensor::named("Wq"),
    d_weights: Tensor::named("dWq"),
};
pub const K: InputNames = InputNames {
    values: Tensor::named("K"),
    gradient: Tensor::named("dK"),
    weights: Tensor::named("Wk"),
    d_weights: Tensor::named("dWk"),
};
pub const V: InputNames = InputNames {
    values: Tensor::named("V"),
    gradient: Tensor::named("dV"),
    weights: Tensor::named("Wv"),
    d_weights: Tensor::named("dWv"),
};

/// Q or K after RoPE.
#[derive(Clone, Copy)]
pub struct RotatedNames {
    pub values: Tensor,
    pub gradient: Tensor,
}

pub const ROTATED_Q: RotatedNames =
    RotatedNames { values: Tensor::named("rotated Q"), gradient: Tensor::named("d(rotated Q)") };
pub const ROTATED_K: RotatedNames =
    RotatedNames { values: Tensor::named("rotated K"), gradient: Tensor::named("d(rotated K)") };

pub const O: Tensor = Tensor::named("O");
pub const DO: Tensor = Tensor::named("dO");
pub const WO: Tensor = Tensor::named("Wo");
pub const DWO: Tensor = Tensor::named("dWo");
pub const A: Tensor = Tensor::named("A");
pub const R: Tensor = Tensor::named("R");
pub const DR: Tensor = Tensor::named("dR");
pub const M: Tensor = Tensor::named("M");

pub const MLP: MlpNames = MlpNames {
    weights: MlpTensors {
        gate: Tensor::named("Wgate"),
        up: Tensor::named("Wup"),
        down: Tensor::named("Wdown"),
    },
    gradients: MlpTensors {
        gate: Tensor::named("dWgate"),
        up: Tensor::named("dWup"),
        down: Tensor::named("dWdown"),
    },
};

/// The names of all-reduces that hold several gradients.
pub const NORM_GRADIENTS: Tensor = Tensor::named("dG");
pub const QKV_GRADIENTS: Tensor = Tensor::named("dWqkv");
pub const KV_GRADIENTS: Tensor = Tensor::named("dWkv");
