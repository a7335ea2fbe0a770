//! The block: sharded against unsharded, its gradients against differences and against PyTorch, and its check against
//! damage.

use std::{
    collections::HashMap,
    io::{self, Write},
    process::{Command, Stdio},
};

use serde_json::{Value, json};

use super::{fp8::in_fp8, *};
use crate::{
    device::{
        Queue, testing,
        testing::{on_each_device, values},
    },
    layer::{Form, Shard},
    reference::{Pointwise, Random},
    types::{Block, Norm},
};

pub const LLAMA_LIKE: Block =
    Block { seq_len: 5, heads: 4, kv_heads: 2, head_dim: 2, norm: Norm::Rms, rope: true };
pub const GPT_LIKE: Block = Block { kv_heads: 4, norm: Norm::Layer, rope: false, ..LLAMA_LIKE };

/// Two sequences.
pub fn small(block: Block, sequence_parallel: bool) -> Layer {
    let activation = if block.norm == Norm::Rms { Activation::Swiglu } else { Activation::Gelu };
    let tokens = 2 * block.seq_len;
    Layer { tokens, activation, block: Some(block), ..layer(LayerKind::Block, sequence_parallel) }
}

/// A block that a GPU has kernels for, in the device's usual type.
pub fn runnable(device: &dyn Device, block: Block) -> Layer {
    if device.info().kind == DeviceKind::Cpu {
        return small(block, false);
    }
    let block = Block { seq_len: 150, head_dim: 64, ..block };
    Layer { hidden: 200, ffn: 328, dtype: Dtype::Bf16, ..small(block, false) }
}

/// Calls `test` with the loaded buffers of a layer on one rank.
pub fn on_one_rank<T>(device: &dyn Device, layer: Layer, test: impl FnOnce(&StepBuffers) -> T) -> T {
    on_rank_0(
        device,
        Job { layer, ranks: 1, replicas: 1, overlap: Overlap::None, chunks: 1, emulated: false },
        test,
    )
}

pub fn on_rank_0<T>(device: &dyn Device, job: Job, test: impl FnOnce(&StepBuffers) -> T) -> T {
    let step = job.steps_on(device.info().kind).swap_remove(0);
    let arena = Arena::new(device, Footprint::of([&step.schedule])).unwrap();
    let kernel = if device.info().kind == DeviceKind::Cpu { Kernel::Naive } else { Kernel::Best };
    let buffers =
        StepBuffers::new(StepContext { device, arena: &arena, kernel, fault: None }, &step).unwrap();
    buffers.load().unwrap();
    test(&buffers)
}

fn run_step(buffers: &StepBuffers) {
    for operation in &buffers.step.schedule.operations {
        let Action::Compute(compute) = &operation.action else { panic!("one rank does not communicate") };
        buffers.context.device.run(&buffers.work(compute, 0)).unwrap();
    }
}

fn inputs<'a>(buffers: &StepBuffers<'a>) -> impl Iterator<Item = &'a Shard> {
    let data = buffers.data();
    data.constant.iter().chain(&data.fresh).map(|input| &input.shard)
}

type Tensors = HashMap<&'static str, Vec<Vec<f64>>>;

/// One rank's inputs and results by name.
fn tensors(buffers: &StepBuffers) -> Tensors {
    let device = buffers.context.device;
    let read = |shard: &Shard| {
        let matrix = buffers.shard(shard).every_nth_column(device, shard.col_step).unwrap();
        (shard.tensor.name, values(device, &matrix))
    };
    let shards = buffers.data().stored.iter().chain(inputs(buffers)).chain(buffers.data().delivered());
    shards.filter(|shard| shard.tensor.form == Form::Values).map(read).collect()
}

/// The inputs and results of one step on one rank.
pub fn tensors_after_a_step(device: &dyn Device, layer: Layer) -> Tensors {
    on_one_rank(device, layer, |buffers| {
        run_step(buffers);
        tensors(buffers)
    })
}

/// The tensors of a layer on one rank, after each step.
pub struct Unsharded {
    steps: [Tensors; STEPS],
}

impl Unsharded {
    pub fn of(device: &dyn Device, layer: Layer) -> Self {
        let step = |buffers: &StepBuffers| {
            run_step(buffers);
            let all = tensors(buffers);
            buffers.refresh().unwrap();
            all
        };
        let steps = on_one_rank(device, layer, |buffers| std::array::from_fn(|_| step(buffers)));
        Self { steps }
    }

    /// Whether every result on a rank of the `job` is its part of the unsharded tensor. Replicas have only their
    /// gradients in common with that.
    pub fn matches(&self, buffers: &StepBuffers, step: usize, job: Job) -> bool {
        // Each rank that holds a KV head has its own term of dK.
        let shares_kv_heads = job.layer.block.is_some_and(|block| block.kv_replicas(job.ranks) > 1);
        let is_whole = |shard: &&Shard| shard.tensor.name != "dK" || !shares_kv_heads;
        let gradients = buffers.data().sums.iter().filter(|sum| sum.among.replicas > 1);
        let shards = match job.replicas {
            1 => buffers.data().delivered().filter(is_whole).collect_vec(),
            _ => gradients.map(|sum| &sum.term.shard).collect(),
        };
        shards.into_iter().all(|shard| {
            let whole = &self.steps[step][shard.tensor.name][shard.first_row..];
            let rows = values(buffers.context.device, &buffers.shard(shard));
            let mut pairs =
                rows.iter().zip(whole).flat_map(|(own, whole)| own.iter().zip(&whole[shard.first_col..]));
            pairs.all(|(own, whole)| (own - whole).abs() < 1e-10)
        })
    }
}

fn block_jobs(ranks: usize, emulated: bool) -> impl Iterator<Item = Job> {
    iproduct!([false, true], OVERLAPS).map(move |(sequence_parallel, overlap)| Job {
        layer: small(LLAMA_LIKE, sequence_parallel),
        ranks,
        replicas: 1,
        overlap,
        chunks: 2,
        emulated,
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_legal_order_gives_the_unsharded_block(
        (like, sequence_parallel) in (select(&[LLAMA_LIKE, GPT_LIKE]), any::<bool>()),
        (seq_len, hidden, ffn) in (1..7_usize, 4..9_usize, 1..9_usize),
        (ranks, kv_heads) in select(&[(1, 2), (2, 1), (2, 4), (3, 1), (3, 3), (4, 1), (4, 2), (4, 4)]),
        (chunks, emulated) in (1..4_usize, prop::bool::weighted(0.25)),
        (overlap, seed) in (select(&OVERLAPS), any::<u64>()),
    ) {
        let heads = if ranks % 3 == 0 { 6 } else { 4 };
        let layer = Layer { hidden, ffn, ..small(Block { seq_len, heads, kv_heads, ..like }, sequence_parallel) };
        let job = Job { layer, ranks, replicas: 1, overlap, chunks, emulated };
        prop_assert!(is_right(job, Sabotage::None, at_random(seed)));
    }
}

#[test]
fn its_lists_run_strictly_in_order() {
    block_jobs(4, false).for_each(assert_runs_in_order);
}

/// Three rounds, so that one is neither the first nor the last.
fn pipelined_job(emulated: bool) -> Job {
    Job {
        layer: small(LLAMA_LIKE, true),
        ranks: 2,
        replicas: 1,
        overlap: Overlap::Fused,
        chunks: 3,
        emulated,
    }
}

#[test]
fn a_pipeline_of_three_rounds_is_right_in_any_order() {
    assert_runs_in_order(pipelined_job(false));
    for (emulated, seed) in iproduct!([false, true], 0..4) {
        assert!(is_right(pipelined_job(emulated), Sabotage::None, at_random(seed)), "{emulated} {seed}");
    }
}

#[test]
fn a_down_gemm_hides_each_later_all_gather_of_the_mlps_input() {
    let schedule = pipelined_job(true).steps().swap_remove(0).schedule;
    let names = schedule.launches().map(|blocks| blocks[0].name.as_str());
    let [gather, up, down, reduce] = ["all-gather N2", "MLP up", "MLP down", "reduce-scatter M"];
    assert_eq!(
        names.filter(|name| [gather, up, down, reduce].contains(name)).collect_vec(),
        [gather, up, gather, down, reduce, up, gather, down, reduce, up, down, reduce]
    );
}

#[test]
fn every_removed_dependency_of_a_fused_block_is_found() {
    let is_fused = |job: &Job| job.overlap == Overlap::Fused && job.layer.sequence_parallel;
    let jobs = block_jobs(2, false).chain(block_jobs(2, true)).filter(is_fused);
    let tried: usize = jobs.map(remove_each_dependency).sum();
    assert!(tried > 50, "{tried}");
}

fn dot(a: &[Vec<f64>], b: &[Vec<f64>]) -> f64 {
    a.iter().flatten().zip_eq(b.iter().flatten()).map(|(a, b)| a * b).sum()
}

/// The loss is Y · dY. Each input moves in a random direction, and the loss must change as its gradient says.
#[test]
fn every_gradient_is_the_slope_of_the_forward_pass() {
    const STEP: f64 = 1e-5;
    let device: &dyn Device = &one_core();
    for (block, count) in [(LLAMA_LIKE, 10), (GPT_LIKE, 11)] {
        on_one_rank(device, small(block, false), |buffers| {
            run_step(buffers);
            let start = tensors(buffers);
            let differentiable = inputs(buffers).filter(|input| input.tensor.name != "dY").collect_vec();
            assert_eq!(differentiable.len(), count);
            for input in differentiable {
                let target = buffers.shard(input);
                let direction = Matrix::new(device, [target.rows(), target.cols()], Dtype::Fp64).unwrap();
                device.run(&Work::fill(&direction, Random::new(5, 0), [0, 0])).unwrap();
                let loss_after = |distance: f64| {
                    let arguments = vec![target.clone(), direction.clone()];
                    let function = Pointwise::AddScaled(distance);
                    device.run(&Work::Pointwise { function, arguments, target: target.clone() }).unwrap();
                    run_step(buffers);
                    dot(&tensors(buffers)["Y"], &start["dY"])
                };
                let slope = (loss_after(STEP) - loss_after(-2.0 * STEP)) / (2.0 * STEP);
                loss_after(STEP);
                let name = input.tensor.name;
                let claimed = dot(&start[&*format!("d{name}")], &values(device, &direction));
                assert!(
                    (slope - claimed).abs() < 1e-6 * (1.0 + slope.abs()),
                    "{name}: {slope} is not {claimed}"
                );
            }
        });
    }
}

/// Each kernel in turn leaves a tile of one of its outputs zero, or does not run at all in the second step.
fn the_check_finds_a_zeroed_tile_or_a_stale_buffer_after_any_kernel(device: &dyn Device) {
    for block in [LLAMA_LIKE, GPT_LIKE] {
        let layer = runnable(device, block);
        let limit = |_| if layer.dtype == Dtype::Fp64 { 1e-12 } else { 0.018 };
        on_one_rank(device, layer, |buffers| {
            let kernels = buffers.step.schedule.operations.iter().map(|operation| match &operation.action {
                Action::Compute(compute) => (operation, device.prepare(&buffers.work(compute, 0)).unwrap()),
                Action::Communication(_) => panic!("one rank does not communicate"),
            });
            let kernels = kernels.collect_vec();
            let check_after = |run: &dyn Fn(usize)| {
                buffers.refresh().unwrap();
                (0..kernels.len()).for_each(run);
                buffers.verify(limit).unwrap()
            };
            let run = |index: usize| kernels[index].1.run(Queue::MAIN).unwrap();
            for (victim, (operation, _)) in kernels.iter().enumerate() {
                let healthy = check_after(&run);
                assert!(healthy.passed(), "{}", healthy.reason());
                let stale = check_after(&|index| {
                    if index != victim {
                        run(index)
                    }
                });
                assert!(!stale.passed(), "{} did not run", operation.name);

                // A GEMM's epilogue is its last output. It need not store dH, and its Z is read only later.
                let written = buffers.view(operation.action.accesses().writes.last().unwrap());
                let tile = written.part(
                    written.rows() / 2..written.rows().min(written.rows() / 2 + 16),
                    0..written.cols().min(16),
                );
                let damaged = check_after(&|index| {
                    run(index);
                    if index == victim {
                        device.run(&Work::Zero(tile.clone())).unwrap();
                    }
                });
                assert!(!damaged.passed(), "{} zeroed a tile", operation.name);
            }
        });
    }
}

on_each_device!(the_check_finds_a_zeroed_tile_or_a_stale_buffer_after_any_kernel);

/// A block's tensors, for `autograd.py` to compare with PyTorch's in fp64.
fn for_autograd(device: &dyn Device, layer: Layer, limit: f64) -> Value {
    let Block { seq_len, head_dim, rope, .. } = layer.block.unwrap();
    let tensors = tensors_after_a_step(device, layer);
    json!({
        "seq_len": seq_len, "head_dim": head_dim, "rope": rope, "dtype": layer.dtype, "limit": limit, "tensors": tensors
    })
}

mod on_gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn the_block_matches_pytorchs_autograd() {
        let python = |code: &str| Command::new("python3").args(["-c", code]).stdin(Stdio::piped()).spawn();
        let has_torch = python("import importlib.util as util; exit(not util.find_spec('torch'))")
            .is_ok_and(|mut python| python.wait().unwrap().success());
        if !has_torch {
            return writeln!(io::stderr(), "SKIPPED the comparison with autograd: python3 has no torch")
                .unwrap();
        }
        let mut autograd = python(include_str!("autograd.py")).unwrap();
        let cpu = testing::cpu();
        let gpu = testing::gpu();
        let problems = [LLAMA_LIKE, GPT_LIKE].map(|block| {
            let on_cpu = small(Block { head_dim: 6, ..block }, false);
            let on_gpu = runnable(&*gpu, block);
            [
                for_autograd(&*cpu, on_cpu, 1e-9),
                for_autograd(&*cpu, in_fp8(on_cpu), 1e-5),
                for_autograd(&*gpu, on_gpu, 0.03),
                for_autograd(&*gpu, in_fp8(on_gpu), 0.02),
            ]
        });
        let problems = json!(problems.concat()).to_string();
        autograd.stdin.take().unwrap().write_all(problems.as_bytes()).unwrap();
        assert!(autograd.wait().unwrap().success());
    }
}
