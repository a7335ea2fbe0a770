//! The verdict on each host, and what it needs beyond the results: who was expected, and which runs were merged.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{FindingCode, Part, Rank};
use crate::types::{IdSet, named_enum};

named_enum! {
    /// What the evidence says about a host, from the mildest to the gravest.
    #[derive(Default)]
    HostStatus {
        /// It ran everything asked of it, and nothing stands against it
        #[default]
        Ok = "ok",
        /// The evidence is unconfirmed, or cannot tell it from a neighbour or a switch
        Suspect = "suspect",
        /// It hung, crashed, ran less than the others, or is expected and absent
        Unchecked = "unchecked",
        /// The evidence points at this host
        Faulty = "faulty",
    }
}

impl HostStatus {
    /// Whether `--format hostlist` prints such a host.
    pub fn is_listed(self) -> bool {
        self >= Self::Unchecked
    }
}

/// The verdict on one host.
#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostVerdict {
    pub host: String,
    /// Slurm's name for the host, where that differs.
    pub slurm_node: Option<String>,
    pub status: HostStatus,
    /// The findings that count against it.
    pub codes: BTreeSet<FindingCode>,
    /// Its ranks that have a status other than `ok`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ranks: Vec<RankVerdict>,
}

/// The verdict on one rank's GPU or cores, and on its NIC.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RankVerdict {
    pub rank: usize,
    pub device: HostStatus,
    pub nic: HostStatus,
}

impl HostVerdict {
    /// The name that Slurm knows it by.
    pub fn node(&self) -> &str {
        self.slurm_node.as_ref().unwrap_or(&self.host)
    }
}

impl Rank {
    /// The NIC that MPI was asked to use, or else the one that it most likely chose.
    pub fn likely_nic(&self) -> Option<&str> {
        self.nic.as_deref().or(self.nearest_nic.as_deref())
    }

    /// The name that Slurm knows its host by.
    pub fn node(&self) -> &str {
        self.slurm_node.as_ref().unwrap_or(&self.host)
    }
}

/// A kind of part that was timed, but has no peers, no known hardware and no past to be held to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Unjudged {
    pub part: Part,
    /// How many ranks have such a part.
    pub ranks: usize,
}

/// The hardware that should be there.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Roster {
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub hosts: BTreeSet<String>,
    /// The GPUs of each host.
    pub gpus: Option<usize>,
    /// The ports of each host's fabric that should be up.
    pub nics: Option<usize>,
    /// The rate that they should have.
    pub nic_bits_per_second: Option<u64>,
}

impl Roster {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Adds the hosts of `later`, and takes its numbers of GPUs and NICs if it has them.
    pub(crate) fn extend(&mut self, later: &Self) {
        self.hosts.extend(later.hosts.iter().cloned());
        self.gpus = later.gpus.or(self.gpus);
        self.nics = later.nics.or(self.nics);
        self.nic_bits_per_second = later.nic_bits_per_second.or(self.nic_bits_per_second);
    }
}

/// What a merged report remembers of its runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Merged {
    pub runs: Vec<MergedRun>,
    pub gaps: Vec<Gap>,
}

/// One of the runs in a merged report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MergedRun {
    pub id: String,
    /// Its ranks, by their numbers in the merged report.
    pub ranks: IdSet,
}

named_enum! {
    /// Why some hosts left work undone.
    #[derive(Default)]
    GapCause {
        /// Their ranks hung or crashed
        #[default]
        Lost = "lost",
        /// They could not run a case that others could
        Skipped = "skipped",
        /// The run ended early, and no host is known to have caused that
        Unfinished = "unfinished",
        /// Another host is known to have caused it
        HeldUp = "held_up",
        NothingRan = "nothing_ran",
        /// `health` read their state, and was to run no test
        Passive = "passive",
    }
}

/// Work that some hosts did not do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Gap {
    /// The hosts, by Slurm's names.
    pub nodes: BTreeSet<String>,
    #[serde(default)]
    pub cause: GapCause,
    /// `unchecked`, or `suspect` if another host has, or may have, caused it.
    pub status: HostStatus,
    pub reason: String,
}
