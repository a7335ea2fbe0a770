//! The hosts that are not `ok`, and the findings that call for attention.

use std::cmp::Reverse;

use itertools::Itertools;
use maud::Markup;

use crate::{
    render::{
        View,
        block::{Block, Item, Topic},
        words::{cut, first_few, plural},
    },
    report::{Finding, FindingCode, HostStatus, HostVerdict, Report, Severity},
};

/// A page has any further findings behind a click.
const OPEN_FINDINGS: usize = 3;
pub const NOT_OK: [HostStatus; 3] = [HostStatus::Faulty, HostStatus::Unchecked, HostStatus::Suspect];

/// Whether a finding describes normal behaviour, and so goes after the results.
pub fn is_footnote(finding: &Finding) -> bool {
    finding.code == FindingCode::PowerCap
}

pub fn topic(report: &Report, view: View) -> Topic {
    if view == View::Html {
        return Topic::new("Findings", for_page(report, |_| Markup::default()));
    }
    let line = |status: HostStatus| {
        let hosts = report.hosts.iter().filter(|host| host.status == status).map(HostVerdict::node);
        let names = first_few(hosts, view.most_lines());
        (!names.is_empty()).then(|| format!("{status}: {names}"))
    };
    let hosts = Block::lines(NOT_OK.into_iter().filter_map(line));
    Topic::new("Findings", [hosts].into_iter().chain(list(report, view, |finding| !is_footnote(finding))))
}

/// As many of the `wanted` findings as the view has room for.
pub fn list(report: &Report, view: View, wanted: fn(&Finding) -> bool) -> [Block; 2] {
    let all = report.findings.iter().enumerate().filter(|(_, finding)| wanted(finding));
    let mut items = all.map(item).collect();
    let more = cut(&mut items, view.most_lines()).map(|more| format!("{more}, in --format tables"));
    [Block::Findings(items), Block::lines(more)]
}

/// The most severe first. Among equals, one that repeats another's code and hosts comes later.
pub fn for_page(report: &Report, links: impl Fn(&Finding) -> Markup) -> [Block; 2] {
    let all = report.findings.iter().enumerate().filter(|(_, finding)| !is_footnote(finding));
    let fresh = all.clone().unique_by(|(_, finding)| (finding.code, &finding.hosts));
    let fresh_first = fresh.chain(all).unique_by(|&(index, _)| index);
    let mut open = Vec::new();
    for (index, finding) in fresh_first.sorted_by_key(|(_, finding)| Reverse(finding.severity)) {
        open.push(Item { links: links(finding), ..item((index, finding)) });
    }
    // One more finding takes no more room than the line that would hide it.
    let rest = open.split_off(if open.len() > OPEN_FINDINGS + 1 { OPEN_FINDINGS } else { open.len() });
    [Block::Findings(open), Block::folded(plural(rest.len(), "more finding"), [Block::Findings(rest)])]
}

pub fn item((index, finding): (usize, &Finding)) -> Item {
    Item {
        index,
        severity: finding.severity.to_string(),
        code: finding.code.to_string(),
        message: finding.message.clone(),
        status: match finding.severity {
            Severity::Error => Some(HostStatus::Faulty),
            Severity::Info if finding.status == HostStatus::Ok => None,
            Severity::Info | Severity::Warning => Some(finding.status.max(HostStatus::Suspect)),
        },
        links: Markup::default(),
    }
}
