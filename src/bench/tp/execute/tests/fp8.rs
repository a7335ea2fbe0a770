//! Layers in fp8: their schedules in any order, and their check against each way in which a cast or a GEMM can go wrong.

use super::{
    block::{GPT_LIKE, LLAMA_LIKE, on_one_rank, on_rank_0, runnable, small, tensors_after_a_step},
    *,
};
use crate::{
    bench::{
        harness::{Injector, check::Checked},
        tp::trial::limit,
    },
    device::{Gemm, testing::on_each_device},
    layer::{BACKGROUND, SliceCopy},
    reference::{Cast, Fp8Pass, Pointwise},
    types::{Block, Layout, Phase},
};

pub fn in_fp8(layer: Layer) -> Layer {
    Layer { dtype: Dtype::Fp8, ..layer }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_legal_order_passes_the_check(
        (kind, like, sequence_parallel) in (select(LayerKind::value_variants()), select(&[LLAMA_LIKE, GPT_LIKE]), any::<bool>()),
        (hidden, ffn) in (4..9_usize, 1..9_usize),
        (ranks, chunks, emulated) in (select(&[1, 2, 4]), 1..4_usize, prop::bool::weighted(0.25)),
        (overlap, seed) in (select(&OVERLAPS), any::<u64>()),
    ) {
        let block = (kind == LayerKind::Block).then_some(like);
        let layer = in_fp8(Layer { kind, hidden, ffn, block, ..small(like, sequence_parallel) });
        let job = Job { layer, ranks, replicas: 1, overlap, chunks, emulated };
        prop_assert!(is_right(job, Sabotage::None, at_random(seed)));
    }
}

#[test]
fn gemms_read_k_major_casts_and_only_gathers_move_fp8() {
    let job = Job {
        layer: in_fp8(small(LLAMA_LIKE, true)),
        ranks: 2,
        replicas: 1,
        overlap: Overlap::None,
        chunks: 1,
        emulated: false,
    };
    let operations = job.steps_on(DeviceKind::Cuda).swap_remove(0).schedule.operations;
    let mut gathered = Vec::new();
    for Operation { name, phase, action, .. } in &operations {
        if let Some(gemm) = action.gemm() {
            let is_forward = *phase == Phase::Forward;
            let a = if is_forward { Dtype::Fp8 } else { Dtype::E5m2 };
            assert_eq!([gemm.a.dtype, gemm.b.dtype, gemm.c.dtype], [a, Dtype::Fp8, Dtype::Bf16], "{name}");
            assert_eq!(gemm.layout, Layout::Nt, "{name}");
            assert_eq!(gemm.scaling.as_ref().unwrap().fast_accumulation, is_forward, "{name}");
        }
        match action.communication() {
            Some(Communication::Collective { op: Collective::AllGather, data, .. }) => {
                gathered.push(format!("{} in {}", name.strip_prefix("all-gather ").unwrap(), data.dtype));
            }
            Some(Communication::Collective { op: Collective::ReduceScatter, data, .. }) => {
                assert_eq!(data.dtype, Dtype::Bf16, "{name}");
            }
            _ => {}
        }
    }
    assert_eq!(
        gathered.join(", "),
        "max N1 in fp32, fp8 N1 in fp8, max N2 in fp32, fp8 N2 in fp8, max dY in fp32, fp8 dY in e5m2, \
         fp8 saved N2 in fp8, max dR in fp32, fp8 dR in e5m2, fp8 saved N1 in fp8"
    );
}

#[test]
fn casts_that_are_not_needed_at_once_run_beside_gemms() {
    let layer = in_fp8(small(LLAMA_LIKE, false));
    let job = Job { layer, ranks: 1, replicas: 1, overlap: Overlap::None, chunks: 1, emulated: false };
    let operations = job.steps().swap_remove(0).schedule.operations;
    let names =
        |chosen: fn(&&Operation) -> bool| operations.iter().filter(chosen).map(|own| &own.name).join(", ");
    assert_eq!(
        names(|operation| operation.queue == BACKGROUND),
        "max Wo, cast Wo, max Wgate+Wup, cast Wgate+Wup, max Wdown, cast Wdown, \
         cast dZ+dZup, cast dR, max dQ+dK+dV, cast dQ+dK+dV"
    );
    assert_eq!(
        names(|operation| matches!(&operation.action, Action::Compute(own) if own.share_for_casts() > 0.0)),
        "QKV, attention, projection, MLP up, MLP down wgrad, MLP up wgrad, projection wgrad"
    );
    assert!(remove_each_dependency(job) >= 6);
}

#[test]
fn the_block_is_near_the_same_block_without_casts() {
    let device: &dyn Device = &one_core();
    let wide =
        Layer { hidden: 32, ffn: 48, ..small(Block { seq_len: 16, head_dim: 8, ..LLAMA_LIKE }, false) };
    let exact = tensors_after_a_step(device, wide);
    let rounded = tensors_after_a_step(device, in_fp8(wide));
    for name in ["Y", "dX", "dWq", "dWv", "dWo", "dWgate", "dWdown", "dG1"] {
        let pairs = || exact[name].iter().flatten().zip_eq(rounded[name].iter().flatten());
        let missed: f64 = pairs().map(|(exact, rounded)| (exact - rounded).powi(2)).sum();
        let distance = (missed / pairs().map(|(exact, _)| exact * exact).sum::<f64>()).sqrt();
        assert!((0.01..0.3).contains(&distance), "{name}: {distance}");
    }
}

/// Checks a step on new tokens, in which the kernel at `victim` is replaced by what `tamper` makes of it.
///
/// Returns `None`, without a step, if `tamper` has nothing for that kernel.
fn check_with(
    buffers: &StepBuffers,
    layer: &Layer,
    victim: usize,
    tamper: impl Fn(Work) -> Option<Vec<Work>>,
) -> Option<Checked> {
    let copy =
        |SliceCopy { from, to }: &SliceCopy| Work::Copy { from: buffers.view(from), to: buffers.view(to) };
    let mut step = Vec::new();
    for (index, operation) in buffers.step.schedule.operations.iter().enumerate() {
        match &operation.action {
            Action::Compute(compute) if index == victim => step.extend(tamper(buffers.work(compute, 0))?),
            _ if index == victim => return None,
            Action::Compute(compute) | Action::Communication(Communication::Reduce(compute)) => {
                step.push(buffers.work(compute, 0));
            }
            Action::Communication(Communication::Emulated { outgoing, incoming }) => {
                step.extend([outgoing, incoming].map(copy));
            }
            Action::Communication(other) => panic!("{other:?} needs peers"),
        }
    }
    buffers.refresh().unwrap();
    step.iter().for_each(|work| buffers.context.device.run(work).unwrap());
    Some(buffers.verify(|dtype| limit(layer, dtype, 1)).unwrap())
}

/// Tampers with each kernel in turn, after a healthy step. Returns the reason of each check, all of which must fail.
fn reasons(buffers: &StepBuffers, layer: &Layer, tamper: impl Fn(Work) -> Option<Vec<Work>>) -> Vec<String> {
    let mut reasons = Vec::new();
    let mut is_healthy = false;
    for (victim, operation) in buffers.step.schedule.operations.iter().enumerate() {
        if !is_healthy {
            let healthy = check_with(buffers, layer, 0, |work| Some(vec![work])).unwrap();
            assert!(healthy.passed(), "{}", healthy.reason());
        }
        let checked = check_with(buffers, layer, victim, &tamper);
        is_healthy = checked.is_none();
        if let Some(checked) = checked {
            assert!(!checked.passed(), "nothing was found wrong with {}", operation.name);
            reasons.push(checked.reason());
        }
    }
    reasons
}

/// The reasons for a block on one rank.
fn reasons_in_block(device: &dyn Device, tamper: impl Fn(Work) -> Option<Vec<Work>>) -> Vec<String> {
    let layer = in_fp8(runnable(device, LLAMA_LIKE));
    on_one_rank(device, layer, |buffers| reasons(buffers, &layer, tamper))
}

#[track_caller]
fn assert_all_start_with(reasons: &[String], count: usize, start: &str) {
    assert!(reasons.len() == count && reasons.iter().all(|reason| reason.starts_with(start)), "{reasons:#?}");
}

fn scaled(matrix: &Matrix, factor: f64) -> Work {
    Work::Pointwise {
        function: Pointwise::Scale(factor),
        arguments: vec![matrix.clone()],
        target: matrix.clone(),
    }
}

fn a_kernel_that_did_not_run_fails(device: &dyn Device) {
    // The wide block's kernels, the casts, the maxima that no producer finds, and their clearing.
    assert_eq!(reasons_in_block(device, |_| Some(vec![])).len(), 21 + 12 + 7 + 1);
}

/// It changes the result by less than the casts do.
fn one_dropped_tile_in_a_long_sum_fails(device: &dyn Device) {
    const LONG: usize = 14336;
    let shorten = |work| {
        let Work::Gemm(gemm) = work else { return None };
        let [a, b] = [&gemm.a, &gemm.b]
            .map(|operand| operand.part(0..operand.rows(), 0..operand.cols().min(LONG - 128)));
        (gemm.shape().k == LONG).then(|| vec![Work::Gemm(Gemm { a, b, ..gemm })])
    };
    let short = in_fp8(Layer { tokens: 2, hidden: 8, ffn: 8, ..layer(LayerKind::Row, false) });
    let long = [
        (Layer { ffn: LONG, ..short }, "Y "),
        (Layer { hidden: LONG, ..short }, "dX "),
        (Layer { tokens: LONG, ..short }, "dW "),
    ];
    for (layer, result) in long {
        assert_all_start_with(
            &on_one_rank(device, layer, |buffers| reasons(buffers, &layer, shorten)),
            1,
            result,
        );
    }
}

fn a_wrong_scale_or_maximum_fails(device: &dyn Device) {
    let after_the_cast = reasons_in_block(device, |work| {
        let Work::Fp8(Fp8Pass::Cast(cast)) = &work else { return None };
        Some(vec![work.clone(), scaled(&cast.inverse_scale, 1.001)])
    });
    assert_all_start_with(&after_the_cast, 12, "the scale of cast");
    // Everything after it agrees with this maximum, as it would with one that is left from an earlier step.
    let before_the_cast = reasons_in_block(device, |work| {
        let Work::Fp8(Fp8Pass::Cast(cast)) = &work else { return None };
        Some(vec![scaled(&cast.maxima, 1.001), work.clone()])
    });
    assert_all_start_with(&before_the_cast, 12, "the maximum of cast");
    let in_the_gemm = reasons_in_block(device, |work| {
        let Work::Gemm(Gemm { scaling: Some(scaling), .. }) = &work else { return None };
        let inverse_scale = &scaling.inverse_scales[0];
        Some(vec![scaled(inverse_scale, 2.0), work.clone(), scaled(inverse_scale, 0.5)])
    });
    assert_eq!(in_the_gemm.len(), 12);
}

/// Rank 0 of four, with sequence parallelism.
fn on_an_emulated_rank<T>(device: &dyn Device, test: impl FnOnce(&StepBuffers, &Layer) -> T) -> T {
    let layer = in_fp8(Layer { tokens: 40, hidden: 24, ffn: 40, ..layer(LayerKind::Mlp, true) });
    let job = Job { layer, ranks: 4, replicas: 1, overlap: Overlap::None, chunks: 1, emulated: true };
    on_rank_0(device, job, |buffers| test(buffers, &layer))
}

fn a_rank_that_is_left_out_of_a_maximum_fails(device: &dyn Device) {
    // Rank 2 has the largest element, and the cast looks only at ranks 0 and 1.
    let left_out = |work| {
        let Work::Fp8(Fp8Pass::Cast(cast)) = work else { return None };
        (cast.maxima.rows() > 1).then(|| {
            let raise = Work::Pointwise {
                function: Pointwise::Scale(4.0),
                arguments: vec![cast.maxima.part(0..1, 0..1)],
                target: cast.maxima.part(2..3, 0..1),
            };
            vec![raise, Work::Fp8(Fp8Pass::Cast(Cast { maxima: cast.maxima.part(0..2, 0..1), ..cast }))]
        })
    };
    let never_arrived = |work: Work| {
        let Work::Fp8(Fp8Pass::Cast(cast)) = &work else { return None };
        (cast.maxima.rows() > 1).then(|| vec![Work::Zero(cast.maxima.part(2..3, 0..1)), work.clone()])
    };
    on_an_emulated_rank(device, |buffers, layer| {
        let found = reasons(buffers, layer, left_out);
        assert!(found.len() == 3 && found.iter().all(|reason| reason.contains(" of cast ")), "{found:#?}");
        assert_eq!(reasons(buffers, layer, never_arrived).len(), 3);
    });
}

fn one_wrong_bit_in_either_layout_fails(device: &dyn Device) {
    on_an_emulated_rank(device, |buffers, layer| {
        let mut flipped = 0;
        for pass in
            buffers.step.schedule.operations.iter().filter_map(|operation| operation.action.fp8_pass())
        {
            for written in pass.writes().into_iter().filter(|written| written.dtype.is_fp8()) {
                assert!(check_with(buffers, layer, 0, |work| Some(vec![work])).unwrap().passed());
                Injector::default().flip_bit(device, &buffers.view(written)).unwrap();
                let checks = buffers.verify_casts().unwrap();
                assert!(!checks.iter().all(Checked::passed), "{pass:?}");
                flipped += 1;
            }
        }
        // Both layouts of six tensors, and X once more.
        assert_eq!(flipped, 13);
    });
}

on_each_device!(
    a_kernel_that_did_not_run_fails,
    one_dropped_tile_in_a_long_sum_fails,
    a_wrong_scale_or_maximum_fails,
    a_rank_that_is_left_out_of_a_maximum_fails,
    one_wrong_bit_in_either_layout_fails,
    every_variant_of_a_scaled_gemm_is_right,
);

/// The sizes are ragged, and large enough for several tiles per block, epilogues that are fused, and a split K.
fn every_variant_of_a_scaled_gemm_is_right(device: &dyn Device) {
    let on_gpu = device.info().kind == DeviceKind::Cuda;
    let (tokens, hidden, ffn) = if on_gpu { (2500, 1610, 2307) } else { (25, 16, 23) };
    for &activation in Activation::value_variants() {
        let layer = in_fp8(Layer { tokens, hidden, ffn, activation, ..layer(LayerKind::Mlp, false) });
        on_one_rank(device, layer, |buffers| {
            let computes = buffers.step.schedule.operations.iter().map(|operation| match &operation.action {
                Action::Compute(compute) => compute,
                Action::Communication(_) => panic!("one rank does not communicate"),
            });
            let all = computes.map(|compute| buffers.work(compute, 0)).collect_vec();
            let variants_of = |work: &Work| match work {
                Work::Gemm(gemm) => {
                    let count = device.variants(gemm).unwrap().len();
                    (0..count).map(|variant| Gemm { variant, ..gemm.clone() }).collect_vec()
                }
                _ => Vec::new(),
            };
            let variants = all.iter().map(variants_of).collect_vec();
            device.precompile(&variants.concat()).unwrap();
            for turn in 0..variants.iter().map(Vec::len).max().unwrap() {
                buffers.refresh().unwrap();
                for (work, variants) in all.iter().zip(&variants) {
                    device
                        .run(&variants.get(turn).map_or(work.clone(), |gemm| Work::Gemm(gemm.clone())))
                        .unwrap();
                }
                let checked = buffers.verify(|dtype| limit(&layer, dtype, 1)).unwrap();
                assert!(checked.passed(), "{activation}, variant {turn}: {}", checked.reason());
            }
        });
    }
}
