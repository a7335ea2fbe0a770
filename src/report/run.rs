//! What was run, when, and with which software.

use std::collections::BTreeMap;

use jiff::{Timestamp, Unit};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Finding;
use crate::{error::Exit, types::named_enum};

/// Prefixes of the variables that a report may hold.
const ALLOWED_PREFIXES: &[&str] = &[
    "SLURM_JOB_",
    "SLURM_STEP_",
    "SLURM_NTASKS",
    "SLURM_NNODES",
    "SLURM_CLUSTER_NAME",
    "SLURM_CPUS_PER_TASK",
    "SLURM_CPU_BIND",
    "SLURM_GPUS",
    "SLURM_MPI_TYPE",
    "OMPI_MCA_btl",
    "OMPI_MCA_pml",
    "OMPI_MCA_mtl",
    "OMPI_MCA_coll",
    "OMPI_MCA_mpi_",
    "OMPI_MCA_hwloc_",
    "MPICH_",
    "MPIR_CVAR_",
    "NCCL_",
    "CUDA_",
    "CUBLAS",
    "FI_",
    "UCX_",
];
/// Parts of a name that mark a secret, even under an allowed prefix.
const SECRET_WORDS: &[&str] = &["TOKEN", "SECRET", "PASS", "KEY", "CRED", "AUTH", "JWT"];

named_enum! {
    /// How a run ended. It repeats the exit status, which a launcher can mask.
    Outcome {
        /// The run had not ended when the report was saved
        Incomplete = "incomplete",
        Passed = "passed",
        /// Every check passed, but a host is faulty or unchecked. With --strict, that is `failed`
        Degraded = "degraded",
        Failed = "failed",
        NothingRan = "nothing_ran",
        TimedOut = "timed_out",
    }
}

impl Outcome {
    /// The status that a command ends with.
    pub(crate) fn exit(self) -> Exit {
        match self {
            Self::Passed | Self::Degraded => Exit::Fine,
            Self::Failed => Exit::WrongResult,
            Self::Incomplete | Self::NothingRan => Exit::Broken,
            Self::TimedOut => Exit::Timeout,
        }
    }
}

/// Versions of the libraries in use.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Libraries {
    pub mpi: Option<String>,
    /// The newest CUDA version that the driver supports.
    pub cuda: Option<String>,
    pub driver: Option<String>,
    pub nvrtc: Option<String>,
    pub cublas: Option<String>,
    pub nccl: Option<String>,
}

impl Libraries {
    /// Whether NCCL is older than 2.17, the first release that lets a communicator be limited to some SMs.
    pub(crate) fn nccl_ignores_sm_limit(&self) -> bool {
        let numbers = |version: &String| version.split('.').map(|part| part.parse().ok()).collect();
        self.nccl.as_ref().and_then(numbers).is_some_and(|version: Vec<u32>| version < vec![2, 17])
    }
}

/// A node that `--keep-going` left out.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Excluded {
    pub host: String,
    /// Slurm's name for the host, where that differs.
    pub slurm_node: Option<String>,
    pub reason: String,
}

/// A host whose ranks hung or crashed, and so ended the run.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Lost {
    pub host: String,
    /// Slurm's name for the host, where that differs.
    pub slurm_node: Option<String>,
    /// The ranks on it that hung or crashed.
    pub ranks: Vec<usize>,
    pub reason: String,
    /// Whether `health` has evidence that the hardware caused it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub faulty: bool,
}

/// All calls of one kind that benchmarks made, warm-up included, averaged over the ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Calls {
    /// As in `all-reduce` or `send`.
    pub call: String,
    pub count: f64,
    pub bytes: f64,
    pub seconds: f64,
}

/// The run's seconds on the average rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Spent {
    /// In the benchmarks' kernels, tuning included.
    pub compute: f64,
    /// In their transfers, while no kernel ran.
    pub communication: f64,
    /// Set-up, compiling, checks and rests.
    pub other: f64,
    pub calls: Vec<Calls>,
}

/// The run as a whole.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Run {
    pub id: String,
    #[schemars(with = "String", extend("format" = "date-time"))]
    pub started: Timestamp,
    /// Wall time so far.
    pub seconds: f64,
    /// Whether every planned case has its result.
    pub complete: bool,
    pub outcome: Outcome,
    pub command: Vec<String>,
    pub version: String,
    pub seed: u64,
    /// The fault that `--inject` planted, as in `slow:1`.
    pub drill: Option<String>,
    /// Whether it is a run of `health`, which fails if its host is faulty.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub health_check: bool,
    pub tags: BTreeMap<String, String>,
    pub libraries: Libraries,
    /// Rank 0's Slurm, MPI, NCCL, CUDA, libfabric and UCX settings.
    pub environment: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub excluded: Vec<Excluded>,
    /// The hosts that ended the run early, as far as they are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub lost: Vec<Lost>,
    /// Findings about imported files, which the results alone do not show.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<Finding>,
    /// Once the run is complete.
    pub spent: Option<Spent>,
}

impl Run {
    /// Describes this process, starting now.
    pub(crate) fn begin(seed: u64, tags: BTreeMap<String, String>, libraries: Libraries) -> Self {
        let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let now = Timestamp::now();
        Self {
            id: uuid::Uuid::new_v4().to_string(),
            started: now.round(Unit::Second).unwrap_or(now),
            seconds: 0.0,
            complete: false,
            outcome: Outcome::Incomplete,
            command: std::iter::once("tpbench".to_owned())
                .chain(std::env::args_os().skip(1).map(lossy))
                .collect(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            seed,
            drill: None,
            health_check: false,
            tags,
            libraries,
            excluded: Vec::new(),
            lost: Vec::new(),
            notes: Vec::new(),
            spent: None,
            environment: std::env::vars_os()
                .map(|(name, value)| (lossy(name), lossy(value)))
                .filter(|(name, _)| is_reportable(name))
                .collect(),
        }
    }
}

fn is_reportable(name: &str) -> bool {
    let upper = name.to_ascii_uppercase();
    ALLOWED_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        && !SECRET_WORDS.iter().any(|word| upper.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_settings_are_reportable() {
        for name in ["SLURM_JOB_ID", "NCCL_PROTO", "FI_CXI_RX_MATCH_MODE", "UCX_TLS"] {
            assert!(is_reportable(name), "{name}");
        }
        for name in ["MY_TOKEN", "HOME", "SLURM_JWT", "NCCL_API_TOKEN", "FI_CXI_auth_key"] {
            assert!(!is_reportable(name), "{name}");
        }
    }
}
