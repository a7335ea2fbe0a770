//! GEMM, memory, network and tensor-parallel benchmarks for GPU supercomputers.
//!
//! tpbench has two halves, which meet only in the [`Report`]. One measures, and needs MPI, hwloc and a device: it is
//! the default feature `run`. The other reads, judges and prints reports, and builds anywhere with
//! `--no-default-features`. `docs/architecture.md` has a map of both.
//!
//! The public API is the report and its types:
//!
//! ```
//! let report = tpbench::Report::load("tests/fixtures/report-v1.json".as_ref())?;
//! for record in &report.results {
//!     println!("{}: {:?}", record.name, record.seconds.map(|seconds| seconds.median));
//! }
//! # anyhow::Ok(())
//! ```

#![cfg_attr(
    not(feature = "run"),
    allow(dead_code, unused_imports, reason = "shared modules also hold what only the measuring half uses")
)]

// Shared by both halves.
mod cli;
#[cfg(test)]
mod doc_tables;
mod error;
mod files;
mod flags;
mod layer;
mod reference;
pub mod report;
mod statistics;
pub mod types;

// The half that reads reports.
mod figures;
mod import;
mod planner;
mod render;
mod trace;
mod verdict;

// The half that measures.
#[cfg(feature = "run")]
mod bench;
#[cfg(feature = "run")]
mod cluster;
#[cfg(feature = "run")]
mod device;
#[cfg(feature = "run")]
mod profiling;
#[cfg(feature = "run")]
mod runner;

#[doc(hidden)]
pub use cli::main;
pub use report::Report;
