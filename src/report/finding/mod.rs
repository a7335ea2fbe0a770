//! What a reader of the report should know.
//!
//! A rule that finds something states its [`Evidence`] as data: a variant of [`Speed`], [`Hardware`], [`Setup`] or
//! [`Traced`]. That enum's one `match` gives the variant its code, its grade and its words. Nothing reads those words again.

mod code;
mod hardware;
pub(crate) mod meanings;
mod setup;
mod speed;
mod trace;

use std::fmt::Display;

use itertools::Itertools;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::code::FindingCode;
pub(crate) use self::{hardware::*, setup::*, speed::*, trace::*};
use super::{
    HostStatus,
    rank::{Rank, name_ranks},
};
use crate::types::{DeviceKind, HostList, named_enum};

/// A sentence lists no more than this many names.
const MOST_NAMES: usize = 6;

named_enum! {
    /// How much a finding matters.
    Severity {
        Info = "info",
        Warning = "warning",
        Error = "error",
    }
}

named_enum! {
    /// What a finding is about.
    #[derive(Default)]
    Part {
        /// The launch, its settings or its input, and no hardware
        #[default]
        Job = "job",
        Gpu = "gpu",
        /// A rank's cores and host memory
        Cpu = "cpu",
        /// The PCIe or C2C link between a GPU and its host
        HostLink = "host_link",
        /// Links between the ranks of one host
        PeerLink = "peer_link",
        /// A NIC, or links between hosts
        Nic = "nic",
        /// Ranks that ran a collective or a layer together
        Group = "group",
        /// Whole hosts
        Host = "host",
    }
}

impl Part {
    /// What a rank computes on.
    pub(crate) fn of_device(device: DeviceKind) -> Self {
        if device == DeviceKind::Cuda { Self::Gpu } else { Self::Cpu }
    }
}

/// Something that a reader of the report should know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    pub code: FindingCode,
    pub severity: Severity,
    /// The least status that it gives its hosts.
    #[serde(default)]
    pub status: HostStatus,
    /// By Slurm's names. They need not have ranks.
    #[serde(default)]
    pub hosts: Vec<String>,
    pub ranks: Vec<usize>,
    #[serde(default)]
    pub part: Part,
    /// The serial numbers of the GPUs that it is about, where NVML gives them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub serials: Vec<String>,
    /// What was observed, in base units. The keys depend on the code.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub figures: Map<String, Value>,
    /// What is wrong, without the ranks and hosts.
    #[serde(default)]
    pub cause: String,
    /// What to do about it.
    #[serde(default)]
    pub action: String,
    /// The ranks and hosts, the cause and the action, as one sentence.
    pub message: String,
}

/// A finding's severity, with the status that it gives its hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Grade {
    pub severity: Severity,
    pub status: HostStatus,
}

impl Grade {
    /// Healthy machines show it too.
    pub const NOTE: Self = Self { severity: Severity::Info, status: HostStatus::Ok };
    /// It may be noise.
    pub const HINT: Self = Self { severity: Severity::Info, status: HostStatus::Suspect };
    /// It needs attention, but is no host's fault.
    pub const ADVICE: Self = Self { severity: Severity::Warning, status: HostStatus::Ok };
    pub const SUSPECT: Self = Self { severity: Severity::Warning, status: HostStatus::Suspect };
    pub const UNCHECKED: Self = Self { severity: Severity::Warning, status: HostStatus::Unchecked };
    pub const FAULT: Self = Self { severity: Severity::Warning, status: HostStatus::Faulty };
    /// Data has been lost, or the GPU can no longer be used.
    pub const DAMAGE: Self = Self { severity: Severity::Error, status: HostStatus::Faulty };
    /// A result is wrong, and nothing shows which of several hosts is at fault.
    pub const UNTRACED: Self = Self { severity: Severity::Error, status: HostStatus::Suspect };

    fn words(self, code: FindingCode, part: Part, cause: impl Display, action: impl Display) -> Wording {
        Wording { code, grade: self, part, cause: cause.to_string(), action: action.to_string() }
    }
}

/// What a rule has observed. Its fields become the finding's `figures`.
pub(crate) trait Evidence: Serialize {
    fn wording(&self) -> Wording;
}

pub(crate) struct Wording {
    code: FindingCode,
    grade: Grade,
    part: Part,
    /// If the part is a GPU or its host link, this follows the GPU's name.
    cause: String,
    action: String,
}

impl Finding {
    /// A finding about no host in particular.
    pub(crate) fn new(evidence: impl Evidence) -> Self {
        let Wording { code, grade, part, cause, action } = evidence.wording();
        let mut figures = match serde_json::to_value(evidence) {
            Ok(Value::Object(figures)) => figures,
            _ => Map::new(),
        };
        figures.retain(|_, figure| !figure.is_null());
        Self {
            code,
            severity: grade.severity,
            status: grade.status,
            hosts: Vec::new(),
            ranks: Vec::new(),
            part,
            serials: Vec::new(),
            figures,
            message: format!("{cause}; {action}"),
            cause,
            action,
        }
    }

    /// A finding about whole hosts.
    pub(crate) fn on_hosts(hosts: HostList, evidence: impl Evidence) -> Self {
        let finding = Self::new(evidence);
        let message = format!("{}: {}", hosts.brief(), finding.message);
        Self { hosts: hosts.0.into_iter().collect(), message, ..finding }
    }

    /// A finding about some of `all` ranks.
    pub(crate) fn on_ranks(all: &[Rank], ranks: Vec<usize>, evidence: impl Evidence) -> Self {
        let mut finding = Self::new(evidence);
        let these = ranks.iter().map(|&rank| &all[rank]).collect_vec();
        let gpus = these.iter().copied().unique_by(|rank| (rank.node(), &rank.device.uuid)).collect_vec();
        finding.hosts = these.iter().map(|rank| rank.node()).sorted().dedup().map_into().collect();
        if matches!(finding.part, Part::Gpu | Part::HostLink | Part::PeerLink) {
            finding.serials = gpus.iter().filter_map(|rank| rank.device.serial.clone()).collect();
        }
        match (finding.part, &gpus[..]) {
            (Part::Gpu | Part::HostLink, [one]) => {
                finding.cause = format!("{} {}", one.gpu_name(), finding.cause)
            }
            (Part::Gpu | Part::HostLink, _) => {
                finding.cause = format!("each of {} GPUs {}", gpus.len(), finding.cause)
            }
            (Part::PeerLink, [_] | [_, _]) if gpus.iter().all(|rank| rank.device.pci.is_some()) => {
                let names = gpus.iter().map(|rank| rank.gpu_name()).join(" and ");
                finding.cause = format!("{names}: {}", finding.cause);
            }
            _ => {}
        }
        finding.message = format!("{}: {}; {}", name_ranks(all, &ranks), finding.cause, finding.action);
        Self { ranks, ..finding }
    }

    /// This finding with another grade than its evidence usually has.
    pub(crate) fn graded(self, grade: Grade) -> Self {
        Self { severity: grade.severity, status: grade.status, ..self }
    }

    pub(crate) fn grade(&self) -> Grade {
        Grade { severity: self.severity, status: self.status }
    }
}

/// As in `a, b, c and 4 more`.
fn list(names: &[impl Display]) -> String {
    let first = names.iter().take(MOST_NAMES).join(", ");
    match names.len().saturating_sub(MOST_NAMES) {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
