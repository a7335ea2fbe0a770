//! Every kernel through real NVRTC, for each architecture that it serves. No GPU is needed.

use clap::ValueEnum;
use itertools::{Itertools, iproduct};
use rayon::prelude::*;

use super::{
    architecture::GpuSpec,
    attention,
    compiler::{self, Source},
    gemm::{EpilogueKind, GemmSpec, own_variants, with_epilogue},
    per_token, reference, rows, stream,
};
use crate::types::{Activation, Dtype, Kernel, Layout, Shape};

/// The likeliest variant in every type and layout, and all variants of some shapes that differ widely.
pub(super) fn sources(spec: GpuSpec) -> Vec<Source> {
    let kernels =
        || Kernel::value_variants().iter().filter(|kernel| ![Kernel::Best, Kernel::Cublas].contains(kernel));
    let of = |kernel: Kernel, dtype, layout, shape, most| {
        let variants = own_variants(spec, kernel, GemmSpec { dtype, layout, shape, reserved_sms: 0 })
            .unwrap_or_default();
        variants.iter().take(most).flat_map(|variant| variant.sources()).collect_vec()
    };
    let broad = iproduct!(kernels(), Dtype::value_variants(), Layout::value_variants())
        .flat_map(|(&kernel, &dtype, &layout)| of(kernel, dtype, layout, Shape::square(8192), 1));
    let shapes = [Shape::new(16, 4096, 512), Shape::square(4096), Shape::new(256, 256, 65536)];
    let deep = iproduct!(kernels(), [Dtype::Bf16, Dtype::Fp8, Dtype::Fp32, Dtype::Fp64], shapes)
        .flat_map(|(&kernel, dtype, shape)| of(kernel, dtype, Layout::Nt, shape, usize::MAX));
    let others = reference::sources().into_iter().chain([Dtype::Fp32, Dtype::Fp64].map(stream::source));
    broad.chain(deep).chain(others).chain(layer_sources(spec)).chain(per_token::sources()).unique().collect()
}

/// The layer's epilogues, signalled GEMMs and sums.
fn layer_sources(spec: GpuSpec) -> Vec<Source> {
    let epilogue = |(&activation, gradient)| Some(EpilogueKind { activation, gradient });
    let epilogues =
        iproduct!(Activation::value_variants(), [false, true]).map(epilogue).chain([None]).collect_vec();
    let sources = iproduct!(
        [(Dtype::Bf16, 3), (Dtype::Fp16, 1), (Dtype::Tf32, 1), (Dtype::Fp64, 1)],
        epilogues
    )
    .map(|((dtype, most), epilogue)| {
        let layout = if epilogue.is_some_and(|epilogue| epilogue.gradient) { Layout::Nn } else { Layout::Nt };
        let problem = GemmSpec { dtype, layout, shape: Shape::new(8192, 14336, 4096), reserved_sms: 0 };
        let mut variants = own_variants(spec, Kernel::Best, problem).unwrap();
        if let Some(epilogue) = epilogue {
            variants = with_epilogue(spec, Kernel::Best, problem, epilogue, variants);
        }
        let chosen = || variants.iter().take(most).chain(variants.last());
        let launches = chosen().filter_map(|variant| variant.signalled_source());
        chosen()
            .flat_map(|variant| variant.sources())
            .chain(launches)
            .chain([rows::sum_source(dtype)])
            .collect_vec()
    });
    sources.flatten().collect()
}

#[test]
fn every_kernel_file_is_compiled_by_a_test() {
    let compiled = sources(GpuSpec::H100)
        .into_iter()
        .chain(attention::sources(GpuSpec::H100))
        .map(|source| source.file)
        .collect_vec();
    for file in compiler::files().iter().filter_map(|file| file.path().to_str()) {
        // A benchmark compiles its own kernels in its own test.
        assert!(file.starts_with("bench/") || !file.ends_with(".cu") || compiled.contains(&file), "{file}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_kernel_without_spills_or_warnings() {
    assert_compile_without_spills(sources);
}

/// Compiles the sources that are listed for each architecture.
pub fn assert_compile_without_spills(sources: impl Fn(GpuSpec) -> Vec<Source>) {
    let all = [GpuSpec::A100, GpuSpec::H100]
        .into_iter()
        .flat_map(|spec| sources(spec).into_iter().map(move |source| (spec, source)));
    let faults: Vec<String> = (all.collect_vec().par_iter())
        .filter_map(|(spec, source)| {
            let log = source.compile(spec.capability).unwrap().log;
            assert!(log.contains("spill stores"), "no resource report in: {log}");
            let spills =
                log.lines().any(|line| line.contains("spill") && !line.contains(" 0 bytes spill stores"));
            let warns = log.contains("warning") || log.contains("Performance Loss");
            (spills || warns).then(|| format!("{source:?} on {}:\n{log}", spec.capability))
        })
        .collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
