//! What a result should be, as formulas that no device is needed for.
//!
//! `random` defines every input element as a function of a seed and its position. A `Formula` combines such inputs
//! with GEMMs and `pointwise` functions to say what a result should be, so any part of a reference can be computed
//! without storing its inputs. `per_token` describes the norms, RoPE and residuals of a block, and `fp8` the
//! casts of an fp8 layer.

mod formula;
mod fp8;
mod per_token;
mod pointwise;
mod random;

pub use formula::{Formula, Node, Span};
pub use fp8::{Cast, FAST_SUM_ERROR, Fp8Format, Fp8Pass, LONGEST_FAST_SUM, Scaling};
pub use per_token::{NORM_EPSILON, NormBackward, NormForward, PerToken, Residual, Rope};
pub use pointwise::{Epilogue, Pointwise};
pub use random::{Random, mix};
