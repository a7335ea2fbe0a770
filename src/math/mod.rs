//! Seeded data, and formulas over it that say what a result should be. Nothing here runs on a device.

mod formula;
mod random;

pub use formula::{Formula, Node, Pointwise, Span};
pub use random::{Random, mix};
