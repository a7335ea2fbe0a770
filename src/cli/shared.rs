//! The flags that all commands accept. `relevance` says which commands use each.

use std::path::PathBuf;

use clap::{ArgAction, Args, builder::BoolishValueParser};

use crate::{
    import::expected::Expected,
    render::Format,
    report::{Libraries, Roster, Run},
    types::{DeviceChoice, FaultInjection, HostList, JobSize, parse_count, parse_seconds, parse_tag},
    verdict::Criteria,
};

const OUTPUT: &str = "Output";
const SAMPLING: &str = "Sampling";
const VERDICT: &str = "Verdict";
const LAUNCH: &str = "Launch";
const PROFILING: &str = "Profiling and drills";

#[derive(Debug, Args)]
pub struct Shared {
    /// Where to save the JSON report [default: a new file under results/]
    #[arg(long, global = true, help_heading = OUTPUT, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// What goes to standard output
    #[arg(long, global = true, help_heading = OUTPUT, default_value_t = Format::Text)]
    pub format: Format,
    /// A note to keep in the report; may be repeated
    #[arg(long, global = true, help_heading = OUTPUT, value_name = "KEY=VALUE", value_parser = parse_tag)]
    pub tag: Vec<(String, String)>,
    /// Log more: -v for tuning, -vv for the compiler's output too
    #[arg(short, long, global = true, help_heading = OUTPUT, action = ArgAction::Count)]
    pub verbose: u8,

    /// Small sizes and few samples
    #[arg(long, global = true, help_heading = SAMPLING)]
    pub quick: bool,
    /// Timed samples per case; in p2p, OSU's iterations
    #[arg(long, global = true, help_heading = SAMPLING, value_name = "N", value_parser = parse_count, conflicts_with = "duration")]
    pub iterations: Option<usize>,
    /// Untimed operations before the first sample
    #[arg(long, global = true, help_heading = SAMPLING, value_name = "N")]
    pub warmup: Option<u32>,
    /// How long to sample each case; a bare number is seconds
    #[arg(long, global = true, help_heading = SAMPLING, value_name = "TIME", value_parser = parse_seconds)]
    pub duration: Option<f64>,
    /// The seed of all data
    #[arg(long, global = true, help_heading = SAMPLING, value_name = "N", default_value_t = 1)]
    pub seed: u64,

    /// How much longer than the others a rank or link may take
    #[arg(long, global = true, help_heading = VERDICT, value_name = "PERCENT", default_value = "10%", value_parser = parse_percent)]
    pub tolerance: f64,
    /// A CSV file of this site's expected rates, in place of the built-in published ones
    #[arg(long, global = true, help_heading = VERDICT, value_name = "FILE", env = "TPBENCH_EXPECTED", hide_env_values = true, value_parser = Expected::load)]
    expected: Option<Expected>,
    /// The hosts that should be there, as a Slurm host list
    #[arg(long, global = true, help_heading = VERDICT, value_name = "HOSTLIST")]
    expect_hosts: Option<HostList>,
    /// The GPUs that each host should have
    #[arg(long, global = true, help_heading = VERDICT, value_name = "N", value_parser = parse_count)]
    expect_gpus: Option<usize>,
    /// The InfiniBand or Slingshot ports that should be up on each host
    #[arg(long, global = true, help_heading = VERDICT, value_name = "N", value_parser = parse_count)]
    expect_nics: Option<usize>,
    /// End with status 1 on any warning
    #[arg(long, global = true, help_heading = VERDICT)]
    pub strict: bool,

    /// The device to run on
    #[arg(long, global = true, help_heading = LAUNCH, default_value_t = DeviceChoice::Auto)]
    pub device: DeviceChoice,
    /// List the cases and their memory, and run none. =64 plans for 64 ranks, 4 on a node, and =8x8 for 8 nodes of 8
    #[arg(long, global = true, help_heading = LAUNCH, value_name = "RANKS", num_args = 0..=1, require_equals = true)]
    pub dry_run: Option<Option<JobSize>>,
    /// How long a case may take [default: 5 minutes, and more for large cases]
    #[arg(long, global = true, help_heading = LAUNCH, value_name = "TIME", value_parser = parse_seconds)]
    pub timeout: Option<f64>,
    /// How long starting MPI and the GPUs may take [default: 5 minutes, or --timeout if that is longer]
    #[arg(long, global = true, help_heading = LAUNCH, value_name = "TIME", value_parser = parse_seconds)]
    pub start_timeout: Option<f64>,
    /// Leave out the nodes on which a rank cannot start, and measure the rest
    #[arg(long, global = true, help_heading = LAUNCH)]
    pub keep_going: bool,
    /// Let several ranks use one GPU. Results are checked, but their times mean little
    #[arg(long, global = true, help_heading = LAUNCH)]
    pub share_gpu: bool,
    /// Keep the launcher's CPU and memory binding
    #[arg(long, global = true, help_heading = LAUNCH)]
    pub no_pin: bool,
    /// Whether MPI takes GPU buffers [default: ask the library]
    #[arg(long, global = true, help_heading = LAUNCH, value_name = "yes|no", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub cuda_aware: Option<bool>,

    /// For a run under a profiler: no timeout, no CUDA graphs, and Nsight Compute kept off transfers
    #[arg(long, global = true, help_heading = PROFILING)]
    pub profile: bool,
    /// Mark the timed samples as nsys's capture range, for cudaProfilerApi and for nvtx (capture@tpbench)
    #[arg(long, global = true, help_heading = PROFILING)]
    pub capture: bool,
    /// Inject a fault on one rank: corrupt, nan, swap, drop, stale, transient, bitflip, slow, slow-link, panic, error, kill, stall or dead
    #[arg(long, global = true, help_heading = PROFILING, value_name = "FAULT:RANK")]
    pub inject: Option<FaultInjection>,
}

fn parse_percent(text: &str) -> Result<f64, String> {
    let percent = text
        .trim()
        .trim_end_matches('%')
        .trim_end()
        .parse()
        .ok()
        .filter(|percent| (0.0..1e6).contains(percent));
    percent
        .map(|percent: f64| percent / 100.0)
        .ok_or_else(|| "write a percentage from 0 to under 1000000, such as 10%".to_owned())
}

impl Shared {
    pub fn criteria(&self) -> Criteria {
        Criteria {
            tolerance: self.tolerance,
            expected: self.expected.clone().unwrap_or_default(),
            roster: Roster {
                hosts: self.expect_hosts.clone().map(|list| list.0).unwrap_or_default(),
                gpus: self.expect_gpus,
                nics: self.expect_nics,
            },
            strict: self.strict,
        }
    }

    /// A run that starts now.
    pub fn begin_run(&self, libraries: Libraries) -> Run {
        Run::begin(self.seed, self.tag.iter().cloned().collect(), libraries)
    }
}
