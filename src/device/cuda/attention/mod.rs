//! The attention kernels of a GPU: the ladder, and which of its rungs runs a pass.

mod mma;
mod naive;
pub mod reference;
mod rung;
mod wgmma;

use std::rc::Rc;

use anyhow::Result;
use itertools::Itertools;

use self::rung::Rung;
use super::{architecture::GpuSpec, context::Context};
use crate::{
    device::{Attention, Launch},
    error::skip,
    types::{AttentionKernel, AttentionShape, Dtype},
};

/// Slowest first.
const LADDER: &[&dyn Rung] = &[&naive::Naive, &mma::Mma, &wgmma::Wgmma];

/// The rung that a kernel's name stands for. One that the GPU lacks for this type is a `Skip`.
fn rung(spec: GpuSpec, kernel: AttentionKernel, dtype: Dtype) -> Result<&'static dyn Rung> {
    let found = match kernel {
        AttentionKernel::Best => {
            LADDER.iter().rfind(|rung| rung.require(spec, dtype).is_ok()).or(LADDER.first())
        }
        _ => LADDER.iter().find(|rung| rung.kernel() == kernel),
    };
    let Some(&rung) = found else {
        skip!(
            "{kernel} is not a GPU kernel: a GPU has {} and best",
            LADDER.iter().map(|rung| rung.kernel()).join(", ")
        );
    };
    rung.require(spec, dtype).map(|()| rung)
}

pub fn prepare(context: &Rc<Context>, attention: &Attention) -> Result<Rc<dyn Launch>> {
    let head_dim = attention.shape.head_dim;
    if !AttentionShape::HEAD_DIMS.contains(&head_dim) {
        let known = AttentionShape::HEAD_DIMS.iter().join(" and ");
        skip!("the GPU's attention kernels have head dimensions {known}, not {head_dim}");
    }
    let rung = rung(context.spec, attention.kernel, attention.dtype())?;
    attention.assert_consistent();
    assert!(attention.tensors().all(|tensor| tensor.alignment() >= 16));
    // Every pass is checked, so the reference may as well compile at the same time.
    let mut sources = rung.sources(context.spec, attention.dtype(), head_dim);
    sources.push(reference::source());
    context.load(&sources)?;
    rung.prepare(context, attention)
}

/// The reference, and each rung that a GPU has, in both 16-bit types and head dimensions. Rungs that also take fp64 are
/// compiled for it once.
#[cfg(test)]
pub fn sources(spec: GpuSpec) -> Vec<super::Source> {
    let forms = itertools::iproduct!([Dtype::Bf16, Dtype::Fp16], AttentionShape::HEAD_DIMS)
        .chain([(Dtype::Fp64, 128)]);
    let of_rungs = itertools::iproduct!(LADDER, forms)
        .filter(|(rung, (dtype, _))| rung.require(spec, *dtype).is_ok())
        .flat_map(|(rung, (dtype, head_dim))| rung.sources(spec, dtype, head_dim));
    of_rungs.chain([reference::source()]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_attention_without_spills_or_warnings() {
        crate::device::cuda::tests::assert_compile_without_spills(super::sources);
    }
}
