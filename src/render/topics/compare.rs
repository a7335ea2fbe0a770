//! Two reports side by side.

use itertools::Itertools;

use super::findings;
use crate::{
    render::{
        View,
        block::{Block, Document, Headline, Item, Table, Topic, first_rows},
        words::cut,
    },
    report::{HostStatus, Label},
    types::units::{percent, seconds, signed_percent},
    verdict::compare::{Case, Change, Comparison, HostChange},
};

pub fn document(comparison: &Comparison, view: View) -> Document {
    let Comparison { regressed, cases, hardware, new_findings, hosts, differences } = comparison;
    let (changed, unchanged): (Vec<_>, Vec<_>) = cases.iter().partition(|case| case.change < Change::Noisy);
    let as_new = |item: Item| Item { severity: format!("new {}", item.severity), ..item };
    let mut items = new_findings.iter().enumerate().map(findings::item).map(as_new).collect();
    let more = cut(&mut items, view.most_rows()).map(|more| format!("{more}, in --format json"));
    let settings = Table::of(differences)
        .left("changed", |difference| Some(&difference.what))
        .left("from", |difference| difference.old.as_ref())
        .left("to", |difference| difference.new.as_ref());
    let mut topics = vec![
        Topic::new("New findings", [Block::Findings(items), Block::lines(more)]),
        Topic::new("Hosts", first_rows(hosts, view.most_rows(), host_columns)),
        Topic::new("Changed cases", [with_columns(Table::of(changed)).block()]),
        Topic::new("Slower hardware", first_rows(hardware, view.most_rows(), with_columns)),
        Topic::new("Changed settings", [settings.block()]),
    ];
    if view != View::Text {
        topics.push(Topic::new("Other cases", first_rows(unchanged, view.most_rows(), with_columns)));
    }
    let answer = format!("The new run is {} than the old one", if *regressed { "worse" } else { "no worse" });
    let is_drill = cases.iter().any(|case| case.labels.contains(&Label::Injected));
    let labels = Vec::from_iter(is_drill.then(|| Label::Injected.to_string()));
    Document { headline: Headline { labels, ..headline(*regressed, counts(comparison), answer) }, topics }
}

/// The headline of a comparison or a history.
pub fn headline(regressed: bool, summary: String, answer: String) -> Headline {
    Headline {
        outcome: if regressed { "REGRESSED" } else { "NO REGRESSION" },
        status: Some(if regressed { HostStatus::Faulty } else { HostStatus::Ok }),
        summary,
        answer,
        ..Headline::default()
    }
}

/// The cases by their change, and what else has become worse.
fn counts(Comparison { cases, hardware, new_findings, hosts, .. }: &Comparison) -> String {
    let changes = cases.iter().map(|case| case.change).dedup_with_count();
    let changes = changes.map(|(count, change)| format!("{count} {change}")).join(", ");
    let slower = hardware.iter().map(|case| &case.hardware).dedup().count();
    let slower = (slower > 0).then(|| format!("slower GPUs, ranks or links: {slower}"));
    let findings = (!new_findings.is_empty()).then(|| format!("new findings: {}", new_findings.len()));
    let worse = hosts.iter().filter(|host| host.is_worse()).count();
    let hosts = (worse > 0).then(|| format!("hosts newly faulty, unchecked or absent: {worse}"));
    [Some(changes), hosts, slower, findings].into_iter().flatten().join("; ")
}

fn host_columns(table: Table<&HostChange>) -> Table<&HostChange> {
    let status =
        |status: Option<HostStatus>| Some(status.map_or("absent".to_owned(), |status| status.to_string()));
    table
        .left("host", |host| Some(&host.host))
        .left("was", |host| status(host.old))
        .left("is", |host| status(host.new))
}

fn with_columns(table: Table<&Case>) -> Table<&Case> {
    table
        .left("hardware", |case| case.hardware.as_ref())
        .left("case", |case| Some(&case.case))
        .left("", |case| Some(case.change))
        .right("old", |case| case.old.map(seconds))
        .right("new", |case| case.new.map(seconds))
        .right("time", |case| Some(signed_percent(case.new? / case.old? - 1.0)))
        .right("tolerated", |case| case.margin.map(percent))
        .left("", |case| Some(case.labels.iter().join(", ")))
}
