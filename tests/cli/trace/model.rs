//! A small seeded simulation of a training job, written as PyTorch's profiler would.
//!
//! A layer is a norm, a persistent GEMM, attention and an activation. The ranks form pipeline stages, whose replicas
//! all-reduce their gradients at the end of each step. Times are in microseconds.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::support::*;

pub const LAYERS: usize = 4;
pub const GEMM: f64 = 2000.0;
pub const ATTENTION: f64 = 1000.0;
/// The four kernels of each layer, and the optimiser.
pub const COMPUTE: f64 = LAYERS as f64 * (300.0 + GEMM + ATTENTION + 400.0) + 200.0;
pub const GRADIENTS: usize = 50_000_000;

#[derive(Clone)]
pub struct Job {
    pub seed: u64,
    pub replicas: usize,
    pub stages: usize,
    pub steps: usize,
    /// Ranks whose kernels take this many times as long.
    pub slow: Vec<(usize, f64)>,
    /// Whether that spares the kernels that wait for memory, as a low clock does.
    pub low_clock: bool,
    /// A rank, a step, and how long its host then waits for data, before the step's range opens.
    pub late: Vec<(usize, usize, f64)>,
    /// Whether one rank after the other gets sequences that take attention four times as long.
    pub packed: bool,
    /// A rank with twice the tokens.
    pub larger_batch: Option<usize>,
    /// How far each rank's clock is ahead of the previous rank's.
    pub skew: f64,
    /// The all-reduce, once all ranks have arrived.
    pub transfer: f64,
    /// The host's time for one launch.
    pub launch: f64,
    /// Whether groups, sizes and shapes are recorded.
    pub details: bool,
    pub gemm_name: &'static str,
    pub all_reduce_name: &'static str,
    pub range: &'static str,
}

impl Default for Job {
    fn default() -> Self {
        Self {
            seed: 1,
            replicas: 4,
            stages: 1,
            steps: 5,
            slow: Vec::new(),
            low_clock: false,
            late: Vec::new(),
            packed: false,
            larger_batch: None,
            skew: 0.0,
            transfer: 1000.0,
            launch: 5.0,
            details: true,
            gemm_name: "nvjet_gemm",
            all_reduce_name: "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)",
            range: "ProfilerStep#",
        }
    }
}

/// One rank's clocks and events.
#[derive(Clone, Default)]
struct Rank {
    host: f64,
    gpu: f64,
    events: Vec<Value>,
}

struct Simulation<'a> {
    job: &'a Job,
    ranks: Vec<Rank>,
    random: u64,
}

impl Simulation<'_> {
    fn event(&mut self, rank: usize, category: &str, name: &str, start: f64, duration: f64, args: Value) {
        let ts = 1e9 + start + self.job.skew * rank as f64;
        let event = json!({"ph": "X", "cat": category, "name": name, "pid": 0, "ts": ts, "dur": duration, "args": args});
        self.ranks[rank].events.push(event);
    }

    /// Launches a kernel, and returns its start and its arguments.
    fn launch(&mut self, rank: usize, blocks: f64) -> (f64, Value) {
        let Rank { host, gpu, ref events } = self.ranks[rank];
        let id = events.len();
        self.event(
            rank,
            "cuda_runtime",
            "cudaLaunchKernel",
            host,
            self.job.launch,
            json!({"correlation": id}),
        );
        self.ranks[rank].host += self.job.launch;
        let args = json!({"correlation": id, "External id": id + 1, "device": 0, "stream": 7, "grid": [blocks, 1, 1]});
        (gpu.max(host + self.job.launch), args)
    }

    /// Returns the number of its operator.
    fn kernel(&mut self, rank: usize, name: &str, duration: f64, blocks: f64) -> Value {
        self.random =
            self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let noise = 0.97 + 0.06 * (self.random >> 40) as f64 / f64::from(1 << 24);
        let is_spared = self.job.low_clock && ["rms_norm", "silu", "adam"].contains(&name);
        let slowdown =
            self.job.slow.iter().find(|slow| slow.0 == rank && !is_spared).map_or(1.0, |slow| slow.1);
        let (start, args) = self.launch(rank, blocks);
        self.ranks[rank].gpu = start + duration * noise * slowdown;
        self.event(rank, "kernel", name, start, duration * noise * slowdown, args.clone());
        args["External id"].clone()
    }

    fn layers(&mut self, rank: usize, step: usize) {
        let job = self.job;
        let batch = if job.larger_batch == Some(rank) { 2.0 } else { 1.0 };
        let lengths = if job.packed && step % job.replicas == rank { 4.0 } else { 1.0 };
        for _ in 0..LAYERS {
            self.kernel(rank, "rms_norm", 300.0 * batch, 8192.0 * batch);
            let operator = self.kernel(rank, job.gemm_name, GEMM * batch, 132.0);
            if job.details {
                let dims = [[8192 * batch as usize, 8192], [8192, 8192]];
                let args = json!({"External id": operator, "Input Dims": dims, "Input type": ["c10::BFloat16", "c10::BFloat16"]});
                self.event(rank, "cpu_op", "aten::mm", self.ranks[rank].host, 1.0, args);
            }
            self.kernel(rank, "flash_fwd_kernel", ATTENTION * batch * lengths, 2048.0 * batch);
            self.kernel(rank, "silu", 400.0 * batch, 32768.0 * batch);
        }
        if job.stages > 1 && rank / job.replicas == job.stages - 1 {
            self.kernel(rank, job.gemm_name, 4.0 * GEMM, 132.0);
            self.kernel(rank, "cross_entropy", 1000.0, 1e6);
        }
    }

    fn collective(&mut self, group: &[usize], name: &str, transfer: f64, details: &Value) {
        let launches = group.iter().map(|&rank| self.launch(rank, 16.0)).collect_vec();
        let end = launches.iter().map(|launch| launch.0).fold(0.0, f64::max) + transfer;
        for (&rank, (start, mut args)) in group.iter().zip(launches) {
            for (key, value) in details.as_object().into_iter().flatten().filter(|_| self.job.details) {
                args[key] = value.clone();
            }
            self.event(rank, "kernel", name, start, end - start, args);
            self.ranks[rank].gpu = end;
        }
    }

    fn step(&mut self, step: usize) {
        let job = self.job;
        for &(rank, _, wait) in job.late.iter().filter(|late| late.1 == step) {
            self.ranks[rank].host += wait;
        }
        let starts = self.ranks.iter().map(|rank| rank.host).collect_vec();
        for rank in 0..self.ranks.len() {
            self.layers(rank, step);
            if rank + job.replicas < self.ranks.len() {
                self.collective(&[rank, rank + job.replicas], "ncclDevKernel_SendRecv", 100.0, &Value::Null);
            }
        }
        // Each stage waits for the next one's gradients.
        for rank in (job.replicas..self.ranks.len()).rev() {
            self.collective(&[rank - job.replicas, rank], "ncclDevKernel_SendRecv", 100.0, &Value::Null);
        }
        for (stage, group) in (0..self.ranks.len()).collect_vec().chunks(job.replicas).enumerate() {
            let details = json!({
                "Collective name": "allreduce", "In msg nelems": GRADIENTS, "Out msg nelems": GRADIENTS, "dtype": "BFloat16",
                "Group size": group.len(), "Process Group Name": stage.to_string(), "Process Group Description": "dp",
            });
            self.collective(group, job.all_reduce_name, job.transfer, &details);
        }
        for (rank, start) in starts.into_iter().enumerate() {
            self.kernel(rank, "adam", 200.0, 320.0);
            let end = self.ranks[rank].gpu;
            self.event(
                rank,
                "user_annotation",
                &format!("{}{step}", job.range),
                start,
                end - start,
                json!({}),
            );
            self.ranks[rank].host = end + 10.0;
        }
    }
}

impl Job {
    /// Each rank's trace.
    pub fn traces(&self) -> Vec<Value> {
        let count = self.replicas * self.stages;
        let mut simulation = Simulation { job: self, ranks: vec![Rank::default(); count], random: self.seed };
        for step in 0..self.steps {
            simulation.step(step);
        }
        let trace = |(rank, Rank { events, .. })| {
            json!({
                "deviceProperties": [{"id": 0, "name": "NVIDIA H200"}],
                "distributedInfo": {"rank": rank, "world_size": count},
                "traceEvents": events,
            })
        };
        simulation.ranks.into_iter().enumerate().map(trace).collect()
    }

    /// tpbench, in a folder with `0.json`, `1.json` and so on.
    pub fn launch(&self, arguments: &str) -> Launch {
        let files = self.traces().into_iter().enumerate();
        files.fold(tpbench(arguments), |launch, (rank, trace)| {
            launch.file(&format!("{rank}.json"), &trace.to_string())
        })
    }

    #[track_caller]
    pub fn report(&self) -> Value {
        self.launch("trace . --format json").exits(0).json()
    }
}
