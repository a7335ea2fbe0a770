//! End-to-end tests that drive the real binary. They are one executable, since linking is slow.
//!
//! `TPBENCH_BINARY` names another binary to test, and `TPBENCH_TEST_DATA` a folder of other machines' files.

mod attention;
mod blas;
mod block;
mod clock;
mod collective;
mod daemons;
mod docs;
mod exports;
mod failures;
mod files;
mod flags;
mod fleet;
mod fp8;
mod gpu;
mod groups_on_shared_gpu;
mod health;
mod help;
mod html;
mod injection;
mod launch;
mod layer;
mod memory;
mod models;
mod monitoring;
mod network;
mod open_mpi_5;
mod overlap;
mod p2p;
mod placement;
mod plan;
mod predict;
mod predict_collectives;
mod profiling;
mod released;
mod replicas;
mod roofline;
mod saved;
mod scores;
mod shared_gpu;
#[path = "../simulator/mod.rs"]
mod simulator;
mod slurm;
mod stand_ins;
mod start_up;
mod suite;
mod support;
mod tools;
mod topology;
mod trace;
mod verdicts;
mod watchdog;
