//! The vocabulary that flags, devices and reports share.

mod id_set;
mod links;
mod memory;
mod model;
mod roofline;
mod sizes;
pub mod units;
mod words;

pub use id_set::IdSet;
pub use links::*;
pub use memory::*;
pub use model::Model;
pub use roofline::*;
pub use sizes::{Shape, Sizes, format_bytes, parse_count, parse_rate, parse_seconds};
pub use words::*;
