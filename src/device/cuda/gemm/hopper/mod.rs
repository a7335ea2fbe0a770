//! The kernels that need Hopper's TMA: the `wgmma` rung, and the `mma` rung's fastest fp64.
//!
//! `persistent` launches the kernels whose blocks walk through many tiles, as a `Config` describes them. `one_tile`
//! launches the kernel for GEMMs of few tiles. `search` lists the variants of both that their `demand` ranks first.

mod config;
mod demand;
mod one_tile;
mod persistent;
mod search;
mod tile;
mod tma;

use anyhow::Result;
#[cfg(test)]
pub use search::all;
pub use search::shortlists;

use crate::{
    device::{cuda::architecture::GpuSpec, ladder},
    error::skip,
    types::{Dtype, Kernel},
};

/// Fails with a `Skip` where the GPU or the type has no wgmma.
pub fn require_wgmma(spec: GpuSpec, dtype: Dtype) -> Result<()> {
    if !spec.architecture().has_wgmma {
        skip!("wgmma needs compute capability 9.0, and this GPU has {}", spec.capability);
    }
    if !ladder::rungs(dtype).contains(&Kernel::Wgmma) {
        skip!("wgmma has no {dtype} instruction");
    }
    Ok(())
}

/// The rung that a type's kernels belong to.
fn rung(dtype: Dtype) -> Kernel {
    if dtype == Dtype::Fp64 { Kernel::Mma } else { Kernel::Wgmma }
}
