//! One variant of each kernel, compiled for the GPUs that tpbench is not tuned for, and with other releases of NVRTC.

use clap::ValueEnum;
use itertools::Itertools;
use rayon::prelude::*;

use super::{
    architecture::{Capability, GpuSpec},
    attention, compiler,
    gemm::{GemmSpec, own_variants},
    tests::sources,
};
use crate::types::{Dtype, Kernel, Layout, Shape};

/// Compiles each kernel file once, and the best GEMM in each type that the GPU has.
fn assert_compile(specs: &[GpuSpec]) {
    let of_gpu = |&spec: &GpuSpec| {
        let best = Dtype::value_variants().iter().flat_map(move |&dtype| {
            let gemm = GemmSpec::new(dtype, Layout::Nt, Shape::square(8192));
            let variants = own_variants(spec, Kernel::Best, gemm);
            assert!(variants.is_ok() || dtype == Dtype::Fp8, "no {dtype} GEMM for {}", spec.capability);
            variants.map(|variants| variants[0].sources()).unwrap_or_default()
        });
        let best = best.collect_vec();
        let others =
            sources(spec).into_iter().chain(attention::sources(spec)).unique_by(|source| source.file);
        let others = others.filter(|source| best.iter().all(|own| own.file != source.file)).collect_vec();
        best.into_iter().chain(others).unique().map(move |source| (spec.capability, source))
    };
    let all = specs.iter().flat_map(of_gpu).collect_vec();
    let failures: Vec<_> =
        all.par_iter().filter_map(|(capability, source)| source.compile(*capability).err()).collect();
    assert!(failures.is_empty(), "{}", failures.iter().join("\n"));
}

#[test]
#[ignore = "needs NVRTC 12.8 or later"]
fn the_kernels_compile_for_untuned_gpus() {
    let small = |capability| GpuSpec { capability, shared_bytes: 99 << 10, ..GpuSpec::A100 };
    let b200 = GpuSpec { capability: Capability(10, 0), ..GpuSpec::H100 };
    assert_compile(&[small(Capability(8, 6)), small(Capability(8, 9)), b200, small(Capability(12, 0))]);
}

#[test]
#[ignore = "needs NVRTC 12.0"]
fn the_kernels_compile_with_the_oldest_library() {
    assert_eq!(compiler::version().unwrap(), "12.0", "put NVRTC 12.0 in TPBENCH_LIBRARY_PATH");
    assert_compile(&[GpuSpec::A100, GpuSpec::H100]);
}

#[test]
#[ignore = "needs NVRTC"]
fn the_kernels_compile_with_the_newest_library() {
    assert_compile(&[GpuSpec::A100, GpuSpec::H100]);
}
