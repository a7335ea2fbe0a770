//! The flags that say how a job starts and how it samples.

use clap::{ArgAction, Args, builder::BoolishValueParser};

use super::{FleetJudging, Output, Tags};
use crate::types::{DeviceChoice, FaultInjection, JobSize, parse_count, parse_seconds};

pub const DEFAULT_SEED: u64 = 1;
pub const LAUNCH: &str = "Launch";
const SAMPLING: &str = "Sampling";
const DEBUGGING: &str = "Debugging";

/// The flags of the suite and of every benchmark.
#[derive(Clone, Debug, Args)]
#[command(mut_arg("output", |flag| flag.help("Where to save the JSON report [default: a new file under results/]")))]
pub struct Measuring {
    #[command(flatten)]
    pub output: Output,
    #[command(flatten)]
    pub sampling: Sampling,
    #[command(flatten)]
    pub judging: FleetJudging,
    /// List the cases and their memory, and run none. =64 plans for 64 ranks, 4 on a node, and =8x8 for 8 nodes of 8
    #[arg(long, help_heading = LAUNCH, value_name = "RANKS", num_args = 0..=1, require_equals = true)]
    pub dry_run: Option<Option<JobSize>>,
    #[command(flatten)]
    pub launch: Launch,
    /// For a run under a profiler: no timeout, no CUDA graphs, and Nsight Compute kept off transfers
    #[arg(long, help_heading = DEBUGGING)]
    pub profile: bool,
    /// Mark the timed samples as nsys's capture range, for cudaProfilerApi and for nvtx (capture@tpbench)
    #[arg(long, help_heading = DEBUGGING)]
    pub capture: bool,
    #[command(flatten)]
    pub tags: Tags,
}

#[derive(Clone, Debug, Args)]
pub struct Sampling {
    /// Small sizes and few samples
    #[arg(long, help_heading = SAMPLING)]
    pub quick: bool,
    /// Timed samples per case; in p2p, OSU's iterations
    #[arg(long, help_heading = SAMPLING, value_name = "N", value_parser = parse_count, conflicts_with = "duration")]
    pub iterations: Option<usize>,
    /// Untimed operations before the first sample
    #[arg(long, help_heading = SAMPLING, value_name = "N")]
    pub warmup: Option<u32>,
    /// How long to sample each case; a bare number is seconds
    #[arg(long, help_heading = SAMPLING, value_name = "TIME", value_parser = parse_seconds)]
    pub duration: Option<f64>,
    /// The seed of all data
    #[arg(long, help_heading = SAMPLING, value_name = "N", default_value_t = DEFAULT_SEED)]
    pub seed: u64,
}

/// How the ranks of an MPI job start.
#[derive(Clone, Debug, Args)]
pub struct Launch {
    #[command(flatten)]
    pub binding: Binding,
    /// How long a case may take [default: 5 minutes, and more for large cases]
    #[arg(long, help_heading = LAUNCH, value_name = "TIME", value_parser = parse_seconds)]
    pub timeout: Option<f64>,
    /// How long starting MPI and the GPUs may take [default: 5 minutes, or --timeout if that is longer]
    #[arg(long, help_heading = LAUNCH, value_name = "TIME", value_parser = parse_seconds)]
    pub start_timeout: Option<f64>,
    /// Leave out the nodes on which a rank cannot start, and measure the rest
    #[arg(long, help_heading = LAUNCH)]
    pub keep_going: bool,
    /// Log more: -v for tuning, -vv for the compiler's output too
    #[arg(short, long, help_heading = DEBUGGING, action = ArgAction::Count)]
    pub verbose: u8,
    #[command(flatten)]
    pub drill: Drill,
}

#[derive(Clone, Debug, Args)]
pub struct Binding {
    #[command(flatten)]
    pub placing: Placing,
    /// Let several ranks use one GPU. Results are checked, but their times mean little
    #[arg(long, help_heading = LAUNCH)]
    pub share_gpu: bool,
}

#[derive(Clone, Copy, Debug, Args)]
pub struct Placing {
    /// The device to run on
    #[arg(long, help_heading = LAUNCH, default_value_t = DeviceChoice::Auto)]
    pub device: DeviceChoice,
    /// Keep the launcher's CPU and memory binding
    #[arg(long, help_heading = LAUNCH)]
    pub no_pin: bool,
}

#[derive(Clone, Debug, Args)]
pub struct Drill {
    /// Inject a fault on one rank: corrupt, nan, swap, drop, stale, transient, bitflip, slow, slow-link, panic, error, kill, stall or dead
    #[arg(long, help_heading = DEBUGGING, value_name = "FAULT:RANK")]
    pub inject: Option<FaultInjection>,
}

/// For the commands that hand a GPU's buffers to MPI.
#[derive(Clone, Copy, Debug, Default, Args)]
pub struct Mpi {
    /// Whether MPI takes GPU buffers [default: ask the library]
    #[arg(long, help_heading = LAUNCH, value_name = "yes|no", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub cuda_aware: Option<bool>,
}
