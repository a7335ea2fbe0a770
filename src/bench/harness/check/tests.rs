//! The reference against plain loops, the kernels against the reference, and the checks against faults.

use clap::ValueEnum;
use itertools::{Itertools, iproduct};

use super::*;
use crate::{
    bench::harness::Injector,
    device::{
        Gemm, Queue, Work,
        testing::{on_each_device, values},
    },
    error::Skip,
    reference::{Epilogue, Pointwise, Random, mix},
    types::{Activation, DeviceKind, Fault, Kernel, Layout, Shape},
};

on_each_device!(
    the_reference_agrees_with_plain_loops,
    faults_fail_in_every_type_at_a_long_k,
    a_sampled_check_finds_any_tile_and_any_nan,
    kernels_are_right_on_random_shapes,
    every_variant_is_right_on_ragged_shapes,
    every_variant_of_an_epilogue_is_right,
);

const DATA: [Random; 2] = [Random { seed: 1, amplitude: 1.0 }, Random { seed: 2, amplitude: 1.0 }];

fn dtypes(device: &dyn Device) -> Vec<Dtype> {
    let has = |dtype: Dtype| {
        let matrix = Matrix::new(device, [1, 1], dtype).unwrap();
        device.prepare(&Work::fill(&matrix, DATA[0], [0, 0])).is_ok()
    };
    Dtype::value_variants().iter().copied().filter(|&dtype| has(dtype) && has(dtype.output())).collect()
}

fn formula(dtype: Dtype, layout: Layout, k: usize) -> Formula {
    let [a, b] = DATA.map(|random| Formula::input(random, dtype));
    Formula::product(layout, &a, &b, k)
}

fn operands(device: &dyn Device, dtype: Dtype, layout: Layout, Shape { m, n, k }: Shape) -> [Matrix; 3] {
    let [a, b] = [0, 1].map(|which| {
        let matrix = Matrix::new(device, layout.operands(m, n, k)[which], dtype).unwrap();
        device.run(&Work::fill(&matrix, DATA[which], [0, 0])).unwrap();
        matrix
    });
    [a, b, Matrix::new(device, [m, n], dtype.output()).unwrap()]
}

fn verify(device: &dyn Device, gemm: &Gemm) -> Checked {
    let dtype = gemm.dtype();
    let k = gemm.shape().k;
    let formula = &formula(dtype, gemm.layout, k);
    let expectation = Expectation { name: "C", formula, origin: [0, 0], limit: gemm_limit(dtype, k) };
    expectation.verify(device, &[&gemm.c]).unwrap().remove(0)
}

fn the_reference_agrees_with_plain_loops(device: &dyn Device) {
    let rows = Span { start: 5, step: 3, count: 70 };
    let cols = Span::from(2..269);
    let k = 300;
    for (dtype, &layout) in iproduct!(dtypes(device), Layout::value_variants()) {
        let gemm = formula(dtype, layout, k);
        let sum = Formula::pointwise(Pointwise::AddScaled(0.5), &[&gemm, &gemm]);
        let got = values(device, &Oracle::new(device).evaluate(&sum, rows, cols).unwrap());
        for (i, j) in iproduct!([0, 1, 63, 64, 69], [0, 1, 64, 255, 256, 266]) {
            let term = |term| {
                let [a, b] = layout.operands(rows.at(i), cols.at(j), term);
                DATA[0].row(a[0])(a[1]) * DATA[1].row(b[0])(b[1])
            };
            let want = 1.5 * (0..k).map(term).sum::<f64>();
            let tolerance = (4.0 * dtype.roundoff() + 1e-14) * sum.rms();
            assert!(
                (got[i][j] - want).abs() < tolerance,
                "{dtype} {layout} ({i}, {j}): {} is not {want}",
                got[i][j]
            );
        }
    }
}

/// At this K, a worst-case bound on the error would accept zero.
fn faults_fail_in_every_type_at_a_long_k(device: &dyn Device) {
    for (dtype, fault) in iproduct!(dtypes(device), [Fault::Corrupt, Fault::Nan, Fault::Swap, Fault::Drop]) {
        let matrices = operands(device, dtype, Layout::Nt, Shape::new(20, 40, 65536));
        let gemm = Gemm::new(Kernel::Best, Layout::Nt, matrices.each_ref());
        let multiply = || device.run(&Work::Gemm(gemm.clone())).unwrap();
        multiply();
        let verdict = verify(device, &gemm);
        assert!(verdict.passed(), "{dtype}: {}", verdict.reason());
        Injector::new(Some(fault)).damage_input(device, &gemm.a).unwrap();
        multiply();
        Injector::new(Some(fault)).damage_result(device, &gemm.c).unwrap();
        assert!(!verify(device, &gemm).passed(), "{dtype} passes with {fault}");
    }
}

fn a_sampled_check_finds_any_tile_and_any_nan(device: &dyn Device) {
    let formula = &formula(Dtype::Fp32, Layout::Nt, 8);
    let expectation = Expectation { name: "C", formula, origin: [0, 0], limit: 1e-6 };
    let passes_with = |spoil: &dyn Fn(&Matrix) -> Work| {
        let result = Oracle::new(device).evaluate(formula, (0..97).into(), (0..48).into()).unwrap();
        device.run(&spoil(&result)).unwrap();
        let verdict =
            expectation.verify_every(LARGEST_ROW_STEP, &Checker::new(device), &[&result]).unwrap().remove(0);
        assert_eq!(verdict.coverage, 9.0 / 97.0);
        verdict.passed()
    };
    assert!(passes_with(&|result| Work::convert(result, result)));
    for row in 0..97 {
        assert!(
            !passes_with(&|result| Work::Poison(result.part(row..row + 1, 47..48))),
            "a NaN in row {row}"
        );
        assert!(
            !passes_with(&|result| Work::Zero(result.part(row..(row + 16).min(97), 16..32))),
            "a tile at row {row}"
        );
    }
}

/// One seeded problem on a seeded variant of every kernel that has its type, with the variants' names.
fn random_gemms(device: &dyn Device, dtypes: &[Dtype], case: u64) -> Vec<(Gemm, String)> {
    let bits = if device.info().kind == DeviceKind::Cuda { [12, 12, 13] } else { [8, 9, 10] };
    // Half of the sides are spread evenly over the powers of two, so skinny shapes are common.
    let [m, n, k] = [0, 1, 2].map(|axis| {
        let bits = bits[axis as usize];
        1 + (mix(case, axis) % (1 << (mix(case, axis + 3) % (2 * bits)).min(bits))) as usize
    });
    // Some kernels need rows of C that are whole vectors.
    let n = if mix(case, 6).is_multiple_of(2) { n.next_multiple_of(8) } else { n };
    let dtype = dtypes[case as usize % dtypes.len()];
    let layout = Layout::value_variants()[case as usize / dtypes.len() % 3];
    let matrices = operands(device, dtype, layout, Shape::new(m, n, k));
    let on_kernel = |&kernel: &Kernel| {
        let gemm = Gemm::new(kernel, layout, matrices.each_ref());
        let problem = format!("{dtype} {layout} {m}x{n}x{k}");
        let names = match device.variants(&gemm) {
            Ok(names) => names,
            Err(error) => {
                assert!(error.is::<Skip>() && !must_run(device, &gemm), "{kernel} {problem}: {error}");
                return None;
            }
        };
        let variant = mix(case, 7) as usize % names.len();
        Some((Gemm { variant, ..gemm }, format!("{} {problem}", names[variant])))
    };
    Kernel::value_variants().iter().filter_map(on_kernel).collect()
}

/// Whether docs/gemm.md promises this kernel on this device. It is stated apart from the code that decides.
fn must_run(device: &dyn Device, gemm: &Gemm) -> bool {
    use Dtype::*;
    let on_gpu = device.info().kind == DeviceKind::Cuda;
    let on_hopper = device.info().compute_capability.as_deref() == Some("9.0");
    let dtype = gemm.dtype();
    match gemm.kernel {
        Kernel::Naive | Kernel::Tiled => true,
        Kernel::Register => on_gpu && matches!(dtype, Fp32 | Fp64),
        Kernel::Wmma => on_gpu && matches!(dtype, Fp16 | Bf16),
        Kernel::Mma => on_gpu && matches!(dtype, Fp16 | Bf16 | Tf32 | Fp64),
        Kernel::Wgmma => on_hopper && matches!(dtype, Fp16 | Bf16 | Tf32 | Fp8),
        Kernel::Best => on_hopper || dtype != Fp8,
        // cuBLASLt has fp8 only for some sizes.
        Kernel::Cublas => on_gpu && dtype != Fp8,
        // It needs a library that the machine may lack.
        Kernel::Blas => false,
    }
}

/// `TPBENCH_TEST_SHAPES` shortens the sweep, for slow tools such as compute-sanitizer.
fn kernels_are_right_on_random_shapes(device: &dyn Device) {
    let default = if device.info().kind == DeviceKind::Cuda { 306 } else { 60 };
    let count = std::env::var("TPBENCH_TEST_SHAPES").map_or(default, |count| count.parse().unwrap());
    let dtypes = dtypes(device);
    assert!(count > 0 && dtypes.len() >= if device.info().kind == DeviceKind::Cuda { 5 } else { 2 });
    for cases in &(0..count).chunks(64) {
        let cases = cases.map(|case| random_gemms(device, &dtypes, case));
        assert_right(device, cases.flatten().collect());
    }
}

/// The shapes have one tile, few tiles with a long K, and a last wave that is partly empty.
fn every_variant_is_right_on_ragged_shapes(device: &dyn Device) {
    use Dtype::*;
    use Layout::*;
    let on_gpu = [
        (Bf16, Nt, Shape::new(13, 264, 331)),
        (Fp16, Nn, Shape::new(137, 1096, 1433)),
        (Bf16, Tn, Shape::new(301, 328, 9545)),
        (Bf16, Nt, Shape::new(1129, 1448, 1001)),
        (Fp64, Nn, Shape::new(2100, 1223, 701)),
        (Fp64, Tn, Shape::new(75, 530, 1733)),
        (Fp32, Nt, Shape::new(21, 533, 2731)),
        (Fp32, Tn, Shape::new(1301, 2023, 301)),
        (Tf32, Nn, Shape::new(137, 1092, 1433)),
        (Tf32, Tn, Shape::new(45, 328, 2545)),
        (Fp8, Nn, Shape::new(137, 1096, 2433)),
    ];
    let on_cpu = [(Fp32, Tn, Shape::new(137, 97, 533))];
    for &(dtype, layout, shape) in if device.info().kind == DeviceKind::Cuda { &on_gpu[..] } else { &on_cpu }
    {
        let gemm = Gemm::new(Kernel::Best, layout, operands(device, dtype, layout, shape).each_ref());
        let named =
            |(variant, name)| (Gemm { variant, ..gemm.clone() }, format!("{name} {dtype} {layout} {shape}"));
        assert_right(device, device.variants(&gemm).unwrap().into_iter().enumerate().map(named).collect());
    }
}

/// Runs and checks GEMMs, each with its name.
fn assert_right(device: &dyn Device, named: Vec<(Gemm, String)>) {
    device.precompile(&named.iter().map(|(gemm, _)| gemm.clone()).collect_vec()).unwrap();
    for (gemm, name) in named {
        let launch = device.prepare(&Work::Gemm(gemm.clone())).unwrap();
        if let Some(ran) = launch.resolved().kernel.filter(|_| gemm.kernel != Kernel::Best) {
            assert_eq!(ran, gemm.kernel, "{name}");
        }
        // Twice, since a kernel must leave its flags as it found them.
        for _ in 0..2 {
            device.run(&Work::Poison(gemm.c.clone())).unwrap();
            launch.run(Queue::MAIN).unwrap();
        }
        let verdict = verify(device, &gemm);
        assert!(verdict.passed(), "{name}: {}", verdict.reason());
    }
}

/// One element of each feature's group, in a matrix of `fold` elements a feature.
fn interleaved(rows: &[Vec<f64>], fold: usize, at: [usize; 2], index: usize) -> f64 {
    rows[at[0]][fold * at[1] + index.min(fold - 1)]
}

fn every_variant_of_an_epilogue_is_right(device: &dyn Device) {
    let on_gpu = device.info().kind == DeviceKind::Cuda;
    let (dtype, shape) = if on_gpu {
        (Dtype::Bf16, Shape::new(2310, 4202, 1600))
    } else {
        (Dtype::Fp32, Shape::new(30, 42, 9))
    };
    for (&activation, gradient) in iproduct!(Activation::value_variants(), [false, true]) {
        let layout = if gradient { Layout::Nn } else { Layout::Nt };
        let fold = activation.fold();
        let features = if gradient { shape.n } else { shape.n / fold };
        let matrix = |cols: usize| Matrix::new(device, [shape.m, cols], dtype).unwrap();
        let z = matrix(fold * features);
        let target = matrix(if gradient { fold * features } else { features });
        device.run(&Work::fill(&z, Random { seed: 3, amplitude: 4.0 }, [0, 0])).unwrap();
        let plain = Gemm::new(Kernel::Best, layout, operands(device, dtype, layout, shape).each_ref());
        device.run(&Work::Gemm(plain.clone())).unwrap();
        let c = values(device, &plain.c);
        let of_z = if gradient { values(device, &z) } else { c.clone() };
        let gemm = Gemm {
            epilogue: Some(Epilogue { activation, z: gradient.then_some(z), target: target.clone() }),
            ..plain
        };
        let names = device.variants(&gemm).unwrap();
        let variants = (0..names.len()).map(|variant| Gemm { variant, ..gemm.clone() }).collect_vec();
        device.precompile(&variants).unwrap();
        for (variant, name) in variants.into_iter().zip(names) {
            device.run(&Work::Poison(target.clone())).unwrap();
            device.run(&Work::Gemm(variant)).unwrap();
            let got = values(device, &target);
            for at in
                iproduct!((0..shape.m).step_by(7).chain([shape.m - 1]), 0..features).map(<[usize; 2]>::from)
            {
                let [x, u] = [0, 1].map(|index| interleaved(&of_z, fold, at, index));
                let dh = c[at[0]][at[1]];
                let wanted = match (activation, gradient) {
                    (Activation::Gelu, false) => vec![Pointwise::Gelu.apply([x, 0.0, 0.0])],
                    (Activation::Swiglu, false) => vec![Pointwise::Swiglu.apply([x, u, 0.0])],
                    (Activation::Gelu, true) => vec![Pointwise::GeluGradient.apply([x, dh, 0.0])],
                    (Activation::Swiglu, true) => vec![
                        Pointwise::SwigluGradient.apply([x, u, dh]),
                        Pointwise::Swiglu.apply([x, dh, 0.0]),
                    ],
                };
                for (index, want) in wanted.iter().enumerate() {
                    let got = interleaved(&got, wanted.len(), at, index);
                    // Another variant may round C the other way.
                    assert!(
                        (got - want).abs() <= 16.0 * dtype.roundoff() * (want.abs() + 4.0),
                        "{name} {activation} {at:?}: {got} is not {want}"
                    );
                }
            }
        }
    }
}
