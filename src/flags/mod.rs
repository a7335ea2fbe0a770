//! Groups of flags that several commands share.
//!
//! `layer` has those that describe a layer in `tp`, `scale` and `predict`, and `block` those that only a block takes.

mod block;
mod layer;

pub use layer::{LayerOptions, dtypes};
