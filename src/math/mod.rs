//! Seeded data, and formulas over it that say what a result should be. Nothing here runs on a device.

mod formula;
mod pointwise;
mod random;

pub use formula::{Formula, Node, Span};
pub use pointwise::{Epilogue, Pointwise};
pub use random::{Random, mix};
