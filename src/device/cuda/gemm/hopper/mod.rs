//! The kernels that need Hopper: the `wgmma` rung, and the `mma` rung's fastest fp64.
//!
//! `persistent` launches the kernels whose blocks walk through many tiles, as a `Config` describes them. `one_tile`
//! launches the kernel for GEMMs of few tiles. `search` lists the variants of both that `cost` expects to be fastest.

mod config;
mod cost;
mod one_tile;
mod persistent;
mod search;
mod tile;
mod tma;

use anyhow::Result;

use super::{EpilogueKind, GemmSpec, Variants};
use crate::{
    device::{cuda::architecture::GpuSpec, ladder},
    error::skip,
    types::{Dtype, Kernel},
};

pub fn wgmma_variants(spec: GpuSpec, problem: GemmSpec, epilogue: Option<EpilogueKind>) -> Result<Variants> {
    if !spec.architecture().has_wgmma {
        skip!("wgmma needs compute capability 9.0, and this GPU has {}", spec.capability);
    }
    if !ladder::rungs(problem.dtype).contains(&Kernel::Wgmma) {
        skip!("wgmma has no {} instruction", problem.dtype);
    }
    Ok(search::wgmma(spec, problem, epilogue))
}

/// The variants of `mma` that only Hopper has, if any suit the problem.
pub fn mma_variants(spec: GpuSpec, problem: GemmSpec) -> Variants {
    if spec.architecture().has_wgmma && problem.dtype == Dtype::Fp64 {
        search::dmma(spec, problem)
    } else {
        Vec::new()
    }
}
