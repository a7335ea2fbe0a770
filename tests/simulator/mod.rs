//! A seeded simulator of clusters, which writes the reports that tpbench would save on them.
//!
//! A [`Machine`] has the rates of a healthy node, and a [`Case`] knows its time on one. A [`Run`] is a report with
//! exactly the times that a test asks for. A [`Cluster`] makes runs with noise and with [`Planted`] faults.
//!
//! It uses none of tpbench's code and knows none of its thresholds, so that it can check them.

#![allow(dead_code, unused_imports, reason = "each test executable uses a part of it")]

mod case;
mod cluster;
mod machine;
mod run;

pub use case::*;
pub use cluster::*;
pub use machine::*;
pub use run::*;
