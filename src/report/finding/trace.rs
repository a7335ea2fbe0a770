//! Findings about another program's traces.

use serde::Serialize;

use super::{Evidence, Finding, FindingCode::*, Grade, Part, Wording};
use crate::{
    report::TracedRank,
    types::{
        HostList, IdSet,
        units::{byte_rate, flop_rate, percent, ratio, seconds},
    },
};

/// What a cause adds to the mean step, and its share of that step.
#[derive(Clone, Copy, Serialize)]
pub struct Cost {
    pub cost_seconds: f64,
    pub cost_share: f64,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Traced {
    Slow {
        slowdown: f64,
        #[serde(flatten)]
        cost: Cost,
    },
    /// It was late in `late_steps` of the steps, and most of all in `worst_step`.
    Late {
        late_steps: usize,
        steps: usize,
        worst_step: String,
        worst_seconds: f64,
        #[serde(flatten)]
        cost: Cost,
    },
    /// `kernel` adds most to the busiest rank's time.
    Uneven {
        load_balance: f64,
        kernel: String,
        #[serde(flatten)]
        cost: Cost,
    },

    Exposed {
        most: String,
        #[serde(flatten)]
        cost: Cost,
    },
    Idle(Cost),
    Copies(Cost),
    Compute {
        kernel: String,
        kernel_share: f64,
        #[serde(flatten)]
        cost: Cost,
    },
    CollectiveBelowMachine {
        collective: String,
        rate: f64,
        machine_rate: f64,
    },
    GemmBelowMachine {
        gemm: String,
        rate: f64,
        machine_rate: f64,
    },

    OtherGpu {
        traced: String,
        measured: String,
    },
    MissingRanks {
        present: usize,
        world_size: usize,
        #[serde(skip)]
        missing: IdSet,
    },
    UnreadableTrace {
        error: String,
    },
    NoSteps,
    OpaqueGraphs,
}

impl std::fmt::Display for Cost {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} per step ({})", seconds(self.cost_seconds), percent(self.cost_share))
    }
}

impl Evidence for Traced {
    fn wording(&self) -> Wording {
        match self {
            Self::Slow { slowdown, cost } => Grade::ADVICE.words(
                SlowRank,
                Part::Gpu,
                format!("takes {}x as long as the other ranks for the same kernels, which costs {cost}", ratio(*slowdown)),
                "run tpbench on its host, and look for another process on its GPU",
            ),
            Self::Late { late_steps, steps, worst_step, worst_seconds, cost } => Grade::ADVICE.words(
                LateRank,
                Part::Cpu,
                format!(
                    "its host starts the work late in {late_steps} of {steps} steps, by up to {} in {worst_step}, which costs {cost}",
                    seconds(*worst_seconds)
                ),
                "look at its data loader, garbage collection, logging and CPU binding",
            ),
            Self::Uneven { load_balance, kernel, cost } => Grade::ADVICE.words(
                UnevenWork,
                Part::Job,
                format!(
                    "the ranks are given different work, most of all in {kernel}: a load balance of {} costs {cost}",
                    percent(*load_balance)
                ),
                "even out their sequence lengths, batches or pipeline stages",
            ),
            Self::Exposed { most, cost } => Grade::NOTE.words(
                ExposedCommunication,
                Part::Job,
                format!("communication that no compute hides takes {cost}, most of all {most}"),
                "overlap it or use smaller groups, and add --against to see whether the links can do better",
            ),
            Self::Idle(cost) => Grade::NOTE.words(
                LaunchBound,
                Part::Job,
                format!("the GPUs wait for their hosts for {cost}"),
                "look at the data loader and at calls that synchronise, or use CUDA graphs or larger batches",
            ),
            Self::Copies(cost) => Grade::NOTE.words(
                CopyBound,
                Part::Job,
                format!("copies that no kernel hides take {cost}"),
                "pin the host's buffers, and copy ahead on another stream",
            ),
            Self::Compute { kernel, kernel_share, cost } => Grade::NOTE.words(
                ComputeBound,
                Part::Job,
                format!("compute kernels take {cost}, and {kernel} is {} of that", percent(*kernel_share)),
                "place the longest kernels under the roofs with `tpbench roofline --ncu`",
            ),
            Self::CollectiveBelowMachine { collective, rate, machine_rate } => Grade::ADVICE.words(
                BelowMachine,
                Part::Job,
                format!("{collective} reaches {}, and tpbench {} on this machine", byte_rate(*rate), byte_rate(*machine_rate)),
                "compare the job's placement and NCCL settings with those of that run",
            ),
            Self::GemmBelowMachine { gemm, rate, machine_rate } => Grade::ADVICE.words(
                BelowMachine,
                Part::Job,
                format!("GEMM {gemm} reaches {}, and tpbench {} on this machine", flop_rate(*rate), flop_rate(*machine_rate)),
                "check its operands' alignment, and what runs beside it",
            ),
            Self::OtherGpu { traced, measured } => Grade::ADVICE.words(
                UnlikeHardware,
                Part::Job,
                format!("the job ran on {traced}, and the report of --against on {measured}"),
                "give a report from the job's machine",
            ),
            Self::MissingRanks { present, world_size, missing } => Grade::NOTE.words(
                MissingRanks,
                Part::Job,
                format!("only {present} of {world_size} ranks have a trace, so the cause may lie with {}", some_ranks(missing)),
                "give every rank's file",
            ),
            Self::UnreadableTrace { error } => Grade::ADVICE.words(NotMeasured, Part::Job, error, "it is left out"),
            Self::NoSteps => Grade::NOTE.words(
                NoSteps,
                Part::Job,
                "no range marks the steps, so the whole trace counts as one",
                "put an NVTX range around each step or call the profiler's step(), or name a range with --step",
            ),
            Self::OpaqueGraphs => Grade::ADVICE.words(
                NotMeasured,
                Part::Job,
                "CUDA graphs were recorded without their kernels, so their collectives count as compute and no cause can be named",
                "record with nsys profile --cuda-graph-trace=node",
            ),
        }
    }
}

/// As in `ranks 0-3,8`, or `40 ranks` where the list would be long.
pub(crate) fn some_ranks(ranks: &IdSet) -> String {
    match ranks.len() {
        1 => format!("rank {ranks}"),
        count if ranks.runs().len() > super::MOST_NAMES => format!("{count} ranks"),
        _ => format!("ranks {ranks}"),
    }
}

impl Finding {
    /// A finding about some ranks of a trace.
    pub(crate) fn on_traced(these: &[&TracedRank], evidence: Traced) -> Self {
        let finding = Self::new(evidence);
        let ranks: IdSet = these.iter().map(|rank| rank.time.rank).collect();
        let hosts: HostList = these.iter().filter_map(|rank| rank.host.as_deref()).collect();
        let place = if hosts.0.is_empty() { String::new() } else { format!(" ({})", hosts.brief()) };
        Self {
            message: format!("{}{place}: {}", some_ranks(&ranks), finding.message),
            ranks: ranks.iter().copied().collect(),
            hosts: hosts.0.into_iter().collect(),
            ..finding
        }
    }
}
