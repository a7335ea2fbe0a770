//! The ranks of a job, and the nodes that they run on.
//!
//! `world` starts MPI and divides the ranks into groups. `placement` reads the node's topology, and chooses each
//! rank's GPU, cores, memory and NIC. `comm` moves data between the ranks' devices. `sysfs` reads the state of the
//! node's NICs and memory.

pub mod comm;
pub mod placement;
pub mod sysfs;
pub mod world;
