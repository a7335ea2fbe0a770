//! Every kernel through real NVRTC, for each architecture that it serves. No GPU is needed.

use clap::ValueEnum;
use itertools::{Itertools, chain, iproduct};
use rayon::prelude::*;

use super::{
    architecture::GpuSpec,
    attention,
    compiler::{self, Source},
    fp8,
    gemm::{EpilogueKind, GemmSpec, ScalingKind, own_variants, with_epilogue},
    per_token, reference, rows, stream,
};
use crate::{
    error::Skip,
    types::{Activation, Dtype, Kernel, Layout, Shape},
};

/// The likeliest variant in every type and layout, and all variants of some shapes that differ widely.
pub(super) fn sources(spec: GpuSpec) -> Vec<Source> {
    let kernels =
        || Kernel::value_variants().iter().filter(|kernel| ![Kernel::Best, Kernel::Cublas].contains(kernel));
    let of = |kernel: Kernel, dtype, layout, shape, most| {
        let variants = own_variants(spec, kernel, GemmSpec::new(dtype, layout, shape)).unwrap_or_default();
        variants.iter().take(most).flat_map(|variant| variant.sources()).collect_vec()
    };
    let broad = iproduct!(kernels(), Dtype::value_variants(), Layout::value_variants())
        .flat_map(|(&kernel, &dtype, &layout)| of(kernel, dtype, layout, Shape::square(8192), 1));
    let shapes = [Shape::new(16, 4096, 512), Shape::square(4096), Shape::new(256, 256, 65536)];
    let deep = iproduct!(kernels(), [Dtype::Bf16, Dtype::Fp8, Dtype::Fp32, Dtype::Fp64], shapes)
        .flat_map(|(&kernel, dtype, shape)| of(kernel, dtype, Layout::Nt, shape, usize::MAX));
    // These read an operand through registers, or in many boxes.
    let transposed =
        iproduct!([Dtype::Tf32, Dtype::Fp64], [Layout::Nn, Layout::Tn], [shapes[0], Shape::square(1500)])
            .flat_map(|(dtype, layout, shape)| of(Kernel::Best, dtype, layout, shape, 3));
    // Only the persistent kernel takes an odd N, and splits K with a second launch.
    let odd = of(Kernel::Wgmma, Dtype::Bf16, Layout::Nt, Shape::new(256, 255, 65536), 1);
    let others = reference::sources().into_iter().chain([Dtype::Fp32, Dtype::Fp64].map(stream::source));
    chain!(
        broad,
        deep,
        transposed,
        odd,
        others,
        layer_sources(spec),
        per_token::sources(false),
        fp8_sources(spec)
    )
    .unique()
    .collect()
}

/// An fp8 layer's casts, its norms, and its GEMMs with and without an epilogue.
fn fp8_sources(spec: GpuSpec) -> Vec<Source> {
    if !spec.architecture().has_wgmma {
        return Vec::new();
    }
    let mut sources = [Dtype::Fp8, Dtype::E5m2].map(fp8::source).to_vec();
    sources.extend(per_token::sources(true));
    for (gradient, fast_accumulation) in [(false, true), (false, false), (true, false)] {
        let a_dtype = if gradient { Dtype::E5m2 } else { Dtype::Fp8 };
        let scaling = Some(ScalingKind { a_dtype, fast_accumulation });
        let problem =
            GemmSpec { scaling, ..GemmSpec::new(Dtype::Fp8, Layout::Nt, Shape::new(8192, 14336, 4096)) };
        sources.extend(own_variants(spec, Kernel::Best, problem).unwrap()[0].sources());
        for &activation in Activation::value_variants() {
            let plain = own_variants(spec, Kernel::Best, problem).unwrap();
            let variants =
                with_epilogue(spec, Kernel::Best, problem, EpilogueKind { activation, gradient }, plain);
            sources.extend(variants[0].sources());
            sources.extend(variants[0].signalled_source().filter(|_| activation == Activation::Swiglu));
            sources.extend(variants[variants.len() - 1].sources().pop());
        }
    }
    sources
}

#[test]
fn an_fp8_layer_is_skipped_with_the_reason_where_it_has_no_kernel() {
    let scaling = Some(ScalingKind { a_dtype: Dtype::Fp8, fast_accumulation: true });
    let problem = GemmSpec { scaling, ..GemmSpec::new(Dtype::Fp8, Layout::Nt, Shape::square(512)) };
    for (spec, kernel, reason) in [
        (GpuSpec::A100, Kernel::Best, "fp8 needs compute capability 8.9, and this GPU has 8.0"),
        (GpuSpec::H100, Kernel::Naive, "naive cannot run a layer in fp8: use --kernel best or cublas"),
    ] {
        let error = own_variants(spec, kernel, problem).err().unwrap();
        assert!(error.is::<Skip>() && error.to_string() == reason, "{error}");
    }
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
        let problem = GemmSpec::new(dtype, layout, Shape::new(8192, 14336, 4096));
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
