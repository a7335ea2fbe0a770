//! Findings about work that was left undone, and about the launch, its settings and its input.

use serde::Serialize;

use super::{Evidence, FindingCode::*, Grade, Part, Wording, list};
use crate::{
    report::{GapCause, HostStatus},
    types::{format_bytes, units::byte_rate},
};

/// Rates are in bytes per second.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Setup {
    Undone {
        cause: GapCause,
        reason: String,
        #[serde(skip)]
        status: HostStatus,
    },
    LeftOut {
        reason: String,
    },
    FewerCases {
        missing: Vec<String>,
    },
    UnusedGpus {
        measured: usize,
        wanted: usize,
    },
    Absent,
    Unreadable {
        error: String,
    },

    TooManyRanks,
    CoresOverlap,
    CoresFarFromGpu,
    SingleCore,
    RefusedBinding,
    PeersHidden,
    NicNotNearest,
    SmLimitIgnored {
        nccl: String,
    },

    /// NCCL across nodes, beside MPI's rate between two of them. Without that, `NCCL_NET` asks for sockets.
    SlowNccl {
        case: String,
        rate: f64,
        mpi_rate: Option<f64>,
    },
    /// `network_rate` is a usual NIC's unless it `is_measured`.
    NoNvlink {
        case: String,
        rate: f64,
        network_rate: f64,
        is_measured: bool,
    },
    Cliff {
        case: String,
        fall: f64,
        from_bytes: usize,
        to_bytes: usize,
    },

    EmptyTable {
        file: String,
    },
    UnusedRow {
        file: String,
        line: usize,
        column: &'static str,
        pattern: String,
        nearest: String,
    },
    MoreUnusedRows {
        file: String,
        count: usize,
    },

    EstimatedTensorWork {
        file: String,
        flops_per_instruction: f64,
    },
    /// `kernel` is the launch with the most of such `work`. It `is_countable` if Nsight Compute has a counter for it.
    Uncounted {
        file: String,
        work: String,
        kernel: String,
        busy_percent: Option<f64>,
        launches: usize,
        is_countable: bool,
    },
    ProfileCutShort {
        file: String,
    },
    ProfileRounded {
        file: String,
    },
    UnlikeProfiles,

    /// What a prediction had to assume, and how to replace the assumption.
    Assumed {
        #[serde(skip)]
        assumption: String,
        #[serde(skip)]
        remedy: String,
        widths: Option<[usize; 2]>,
    },
}

impl Evidence for Setup {
    fn wording(&self) -> Wording {
        let unchecked =
            |code, cause: &str, action: &str| Grade::UNCHECKED.words(code, Part::Host, cause, action);
        let advice = |code, cause: &str, action: &str| Grade::ADVICE.words(code, Part::Job, cause, action);
        let note = |code, cause: &str, action: &str| Grade::NOTE.words(code, Part::Job, cause, action);
        match self {
            Self::Undone { cause, reason, status } => {
                let action = match cause {
                    GapCause::Lost => "run `tpbench health` there, and read the kernel's log",
                    GapCause::Skipped | GapCause::NothingRan => "mend that, and run it again",
                    GapCause::Unfinished => "read the job's log, and run it again",
                    GapCause::Passive => "run `tpbench health` while it is idle to test it too",
                    GapCause::HeldUp => "run it again without that host",
                };
                let grade = match status {
                    HostStatus::Ok => Grade::NOTE,
                    HostStatus::Suspect => Grade::HINT,
                    HostStatus::Unchecked => Grade::UNCHECKED,
                    HostStatus::Faulty => Grade::FAULT,
                };
                grade.words(NotMeasured, Part::Host, reason, action)
            }
            Self::LeftOut { reason } => {
                unchecked(NodeExcluded, &format!("it was left out: {reason}"), "run `tpbench doctor` there")
            }
            Self::FewerCases { missing } => {
                let cause = format!("ran less than the others, with no result for {}", list(missing));
                unchecked(NotMeasured, &cause, "run those cases there")
            }
            Self::UnusedGpus { measured, wanted } => unchecked(
                NotMeasured,
                &format!("{measured} of the {wanted} expected GPUs ran"),
                "start one rank per GPU",
            ),
            Self::Absent => {
                unchecked(NotMeasured, "expected, but in no report", "check the job's state and its log")
            }
            Self::Unreadable { error } => advice(NotMeasured, error, "copy it again, or repeat its job"),

            Self::TooManyRanks => advice(
                MoreRanksThanCores,
                "more ranks than cores, so they take turns",
                "start fewer per node",
            ),
            Self::CoresOverlap => {
                advice(SharedCores, "cores overlap", "give each rank more with --cpus-per-task")
            }
            Self::CoresFarFromGpu => {
                advice(FarCores, "no core is beside the GPU", "launch with --cpu-bind=none")
            }
            Self::SingleCore => advice(
                OneCore,
                "the launcher allows one core",
                "use srun --cpus-per-task, or mpirun --bind-to none",
            ),
            Self::RefusedBinding => advice(
                BindingRefused,
                "a binding was refused",
                "allow the job the whole node, or pass --no-pin",
            ),
            Self::PeersHidden => advice(
                HiddenPeers,
                "other ranks' GPUs are hidden, which can cut off NVLink",
                "use --gpus-per-node and --gpu-bind=none",
            ),
            Self::NicNotNearest => note(
                FarNic,
                "MPI was not given the nearest NIC",
                "unset UCX_NET_DEVICES, and launch with --cpu-bind=none",
            ),
            Self::SmLimitIgnored { nccl } => {
                let cause = format!("--comm-sms does not limit NCCL {nccl}, which takes the SMs it wants");
                note(CommSmsIgnored, &cause, "load 2.17 or later")
            }

            Self::SlowNccl { case, rate, mpi_rate } => {
                let evidence = match mpi_rate {
                    Some(rate) => format!("MPI has {} between the same nodes", byte_rate(*rate)),
                    None => "NCCL_NET is Socket".to_owned(),
                };
                let cause = format!(
                    "NCCL seems to use TCP sockets, or to lack GPUDirect RDMA: it has {} at best, in {case}, and {evidence}",
                    byte_rate(*rate)
                );
                let action = "load the site's network plug-in (aws-ofi-nccl on Slingshot), and look for NET/Socket and \
                              GDRDMA under NCCL_DEBUG=INFO";
                advice(NcclSockets, &cause, action)
            }
            Self::NoNvlink { case, rate, network_rate, is_measured } => {
                let whose = if *is_measured { "the network's" } else { "a usual NIC's" };
                let cause = format!(
                    "GPUs of one node exchange at {} in {case}, and {whose} speed is {}, so NVLink is not in use",
                    byte_rate(*rate),
                    byte_rate(*network_rate)
                );
                let action = "let each rank see all GPUs (--gpu-bind=none), and check `nvidia-smi topo -m` and the \
                              library's IPC settings";
                advice(PeersAtNicSpeed, &cause, action)
            }
            Self::Cliff { case, fall, from_bytes, to_bytes } => {
                let [from, to] = [from_bytes, to_bytes].map(|&bytes| format_bytes(bytes));
                advice(
                    BandwidthCliff,
                    &format!(
                        "{case}: the rate falls {fall:.1} times from {from} to {to}, as at a switch of protocol"
                    ),
                    "move the library's threshold (UCX_RNDV_THRESH, FI_CXI_RDZV_THRESHOLD, an eager limit or NCCL_PROTO)",
                )
            }

            Self::EmptyTable { file } => advice(
                UnusedExpectation,
                &format!("{file}: it has no rows, and it replaces the built-in table"),
                "add rows, or leave --expected out",
            ),
            Self::UnusedRow { file, line, column, pattern, nearest } => advice(
                UnusedExpectation,
                &format!(
                    "{file}: line {line} matches nothing, since no {column} is '{pattern}'. The nearest is '{nearest}'"
                ),
                "write * for any text",
            ),
            Self::MoreUnusedRows { file, count } => advice(
                UnusedExpectation,
                &format!("{file}: {count} more rows match nothing"),
                "check their patterns",
            ),

            Self::EstimatedTensorWork { file, flops_per_instruction } => advice(
                TensorEstimate,
                &format!(
                    "{file}: tensor FLOP are an estimate, at {flops_per_instruction} per instruction. On Hopper, 512 is 128 times too low"
                ),
                "collect the sm__ops_path_tensor counters",
            ),
            Self::Uncounted { file, work, kernel, busy_percent, launches, is_countable } => {
                let busy =
                    busy_percent.map(|busy| format!(" (the pipe is {busy:.0}% busy)")).unwrap_or_default();
                let others = match launches - 1 {
                    0 => String::new(),
                    1 => " and 1 other launch".to_owned(),
                    others => format!(" and {others} other launches"),
                };
                let action = match is_countable {
                    true => "profile again with scripts/ncu-roofline",
                    false => "read it as a lower bound",
                };
                advice(
                    UncountedWork,
                    &format!("{file}: in {kernel}{busy}{others}, {work}, so the rate is too low"),
                    action,
                )
            }
            Self::ProfileCutShort { file } => advice(
                InterruptedProfile,
                &format!("{file}: it was cut short, so its last launch is left out"),
                "export it again",
            ),
            Self::ProfileRounded { file } => advice(
                RoundedProfile,
                &format!("{file}: a spreadsheet has rounded counters to a few digits"),
                "use ncu's own file for exact figures",
            ),
            Self::UnlikeProfiles => advice(
                MixedProfiles,
                "the profiles' peaks differ, so none is used",
                "import one device's at a time, or pass --roofs",
            ),

            Self::Assumed { assumption, remedy, widths } => {
                let widths = match widths {
                    None => String::new(),
                    Some([first, last]) if first == last => format!("at width {first}, "),
                    Some([first, last]) => format!("at widths {first} to {last}, "),
                };
                advice(RoughPrediction, &format!("{widths}{assumption}"), remedy)
            }
        }
    }
}
