//! The machine, behind interfaces that benchmarks can use without knowing which machine it is.
//!
//! `world` starts MPI and divides the ranks into groups. `placement` reads the node's topology, and chooses each
//! rank's GPU, cores, memory and NIC. `device` runs kernels on the CPU or a GPU, and `comm` moves data between the
//! ranks' devices. `trace` marks the work for profilers, and `cache` keeps compiled kernels and tuning results on disk.
//! `sysfs` reads the state of the node's NICs and memory, and shares `counters` with the GPU's sensors.

pub mod cache;
pub mod comm;
mod counters;
pub mod device;
pub mod placement;
pub mod sysfs;
pub mod trace;
pub mod world;
