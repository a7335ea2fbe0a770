//! What a result should be, as formulas that no device is needed for.
//!
//! `random` defines every input element as a function of a seed and its position. A `Formula` combines such inputs
//! with GEMMs and `pointwise` functions to say what a result should be, so any part of a reference can be computed
//! without storing its inputs. `per_token` describes the norms, RoPE and residuals of a block.

mod formula;
mod per_token;
mod pointwise;
mod random;

pub use formula::{Formula, Node, Span};
pub use per_token::{NORM_EPSILON, NormBackward, NormForward, PerToken, Residual, Rope};
pub use pointwise::{Epilogue, Pointwise};
pub use random::{Random, mix};
