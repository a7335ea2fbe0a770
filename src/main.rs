//! tpbench: GEMM, memory, network and tensor-parallel benchmarks for GPU supercomputers.
//!
//! `docs/architecture.md` says what each module is for and which may use which.

mod analysis;
mod bench;
mod cache;
mod check;
mod cli;
mod comm;
mod device;
mod error;
mod execute;
mod layer;
mod math;
mod measure;
mod ncu;
mod placement;
mod render;
mod report;
mod terms;
mod trace;
mod world;

fn main() -> std::process::ExitCode {
    cli::main()
}
