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
    gain: Tensor("G1"),
    bias: Tensor("B1"),
    output: Tensor("N1"),
    saved: Tensor("saved N1"),
    d_output: Tensor("dN1"),
    d_gain: Tensor("dG1"),
    d_bias: Tensor("dB1"),
};

pub const NORM_2: NormNames = NormNames {
    gain: Tensor("G2"),
    bias: Tensor("B2"),
    output: Tensor("N2"),
    saved: Tensor("saved N2"),
    d_output: Tensor("dN2"),
    d_gain: Tensor("dG2"),
    d_bias: Tensor("dB2"),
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
    values: Tensor("Q"),
    gradient: Tensor("dQ"),
    weights: Tensor("Wq"),
    d_weights: Tensor("dWq"),
};
pub const K: InputNames = InputNames {
    values: Tensor("K"),
    gradient: Tensor("dK"),
    weights: Tensor("Wk"),
    d_weights: Tensor("dWk"),
};
pub const V: InputNames = InputNames {
    values: Tensor("V"),
    gradient: Tensor("dV"),
    weights: Tensor("Wv"),
    d_weights: Tensor("dWv"),
};

/// Q or K after RoPE.
#[derive(Clone, Copy)]
pub struct RotatedNames {
    pub values: Tensor,
    pub gradient: Tensor,
}

pub const ROTATED_Q: RotatedNames =
    RotatedNames { values: Tensor("rotated Q"), gradient: Tensor("d(rotated Q)") };
pub const ROTATED_K: RotatedNames =
    RotatedNames { values: Tensor("rotated K"), gradient: Tensor("d(rotated K)") };

pub const O: Tensor = Tensor("O");
pub const DO: Tensor = Tensor("dO");
pub const WO: Tensor = Tensor("Wo");
pub const DWO: Tensor = Tensor("dWo");
pub const A: Tensor = Tensor("A");
pub const R: Tensor = Tensor("R");
pub const DR: Tensor = Tensor("dR");
pub const M: Tensor = Tensor("M");

pub const MLP: MlpNames = MlpNames {
    weights: MlpTensors { gate: Tensor("Wgate"), up: Tensor("Wup"), down: Tensor("Wdown") },
    gradients: MlpTensors { gate: Tensor("dWgate"), up: Tensor("dWup"), down: Tensor("dWdown") },
};

/// The names of the two all-reduces of gradients.
pub const NORM_GRADIENTS: Tensor = Tensor("dG");
pub const KV_GRADIENTS: Tensor = Tensor("dWkv");
