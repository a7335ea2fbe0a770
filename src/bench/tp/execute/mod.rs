//! Running a layer's schedule on a device, timing each operation.
//!
//! An `arena` holds the memory. `buffers` lays a schedule out in it and fills it. `program` turns each operation into a
//! launch with its waits, `step` enqueues those launches and times them, and `verify` and `casts` check what they
//! left.

mod arena;
mod buffers;
mod casts;
mod program;
mod step;
#[cfg(test)]
mod tests;
mod verify;

pub use arena::{Arena, Footprint};
pub use buffers::{StepBuffers, StepContext};
pub use program::Connections;
pub use step::{SampleTimes, Step};
