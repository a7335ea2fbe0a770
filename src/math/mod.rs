//! Arithmetic that runs on no device.
//!
//! `random` defines every input element as a function of a seed and its position. A `Formula` combines such inputs
//! with GEMMs and `pointwise` functions to say what a result should be, so any part of a reference can be computed
//! without storing its inputs. `per_token` describes the norms, RoPE and residuals of a block. `statistics` reduces
//! samples.

mod formula;
mod per_token;
mod pointwise;
mod random;
mod statistics;

pub use formula::{Formula, Node, Span};
pub use per_token::{NORM_EPSILON, NormBackward, NormForward, PerToken, Residual, Rope};
pub use pointwise::{Epilogue, Pointwise};
pub use random::{Random, mix};
pub use statistics::{median, sorted};
