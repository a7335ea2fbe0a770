//! A finding together with what it means for the hosts that it names.

use itertools::Itertools;

use crate::report::{Finding, FindingCode, HostStatus, Rank, Severity};

/// A message lists no more than this many hosts or cases.
const MOST_NAMES: usize = 6;

/// The hardware of a rank that a charge is against.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Component {
    Device,
    Nic,
}

pub struct Charge {
    pub finding: Finding,
    /// The least status of the hosts of the finding's ranks, and of `nodes`.
    pub status: HostStatus,
    pub component: Component,
    /// Hosts that it is against as a whole, by Slurm's names. They need not have ranks.
    pub nodes: Vec<String>,
}

impl Charge {
    pub fn new(finding: Finding, status: HostStatus) -> Self {
        Self { finding, status, component: Component::Device, nodes: Vec::new() }
    }

    /// A warning about some of `all` ranks.
    pub fn on_ranks(
        code: FindingCode,
        status: HostStatus,
        all: &[Rank],
        ranks: Vec<usize>,
        text: &str,
    ) -> Self {
        Self::new(Finding::about(code, all, ranks, text), status)
    }

    /// A warning about whole hosts, whose message names them before `text`.
    pub fn on_nodes(code: FindingCode, status: HostStatus, nodes: Vec<String>, text: &str) -> Self {
        let message = format!("{}: {text}", list(&nodes));
        let finding = Finding { code, severity: Severity::Warning, ranks: Vec::new(), message };
        Self { nodes, ..Self::new(finding, status) }
    }

    /// This charge as information, which never fails `--strict`.
    pub fn informative(self) -> Self {
        Self { finding: Finding { severity: Severity::Info, ..self.finding }, ..self }
    }
}

/// As in `a, b, c and 4 more`.
pub fn list(names: &[impl std::fmt::Display]) -> String {
    let first = names.iter().take(MOST_NAMES).join(", ");
    match names.len().saturating_sub(MOST_NAMES) {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
