//! The data from which page.js draws one host beside the fleet. A table for each of thousands of hosts would be slow
//! to open.

use std::collections::HashMap;

use anyhow::Result;
use itertools::Itertools;
use maud::{Markup, PreEscaped, html};
use serde::Serialize;

use super::{
    fleet::{Comparison, Fleet, Host},
    heat::LEVELS,
};
use crate::{
    render::{
        chart::Quantity,
        export::devices::processors,
        text::{common_labels, overview},
    },
    report::{HostStatus, Rank, Record},
};

/// The most times in the page, over all cases and ranks. The cases with the slowest ranks are kept.
const MOST_TIMES: usize = 600_000;

#[derive(Serialize)]
struct Data<'a> {
    hosts: Vec<HostData<'a>>,
    cases: Vec<CaseData>,
    levels: [f64; LEVELS.len()],
    /// Whether ranks took turns on a core or a GPU.
    took_turns: bool,
    /// The host that is shown before any is chosen.
    first: Option<usize>,
}

#[derive(Serialize)]
struct HostData<'a> {
    name: &'a str,
    status: HostStatus,
    about: String,
    findings: &'a [usize],
    ranks: Vec<RankData>,
}

#[derive(Serialize)]
struct RankData {
    rank: usize,
    status: HostStatus,
    about: String,
}

#[derive(Serialize)]
struct CaseData {
    title: String,
    /// The healthy ranks' median, in `unit`.
    median: f64,
    unit: &'static str,
    /// Whether the figure is a rate, which falls as the time grows.
    is_rate: bool,
    noise: f64,
    /// Its place among the cases of its kind, so that a short list can have one of each kind.
    turn: usize,
    /// Each rank's time over the median, in thousandths, or 0 if it has none.
    slowdowns: Vec<u32>,
}

fn case_data(comparison: &Comparison, title: String, turn: usize, ranks: usize) -> CaseData {
    let Comparison { record, usual, times } = comparison;
    let rate = overview::quoted_rate(record).and(record.rate_at(usual.seconds));
    let median = rate.unwrap_or(usual.seconds);
    let unit = rate.map_or(Quantity::Seconds, |_| Quantity::rate_of(record)).unit(median);
    let mut slowdowns = vec![0; ranks];
    for time in times {
        slowdowns[time.rank] = (1000.0 * time.seconds / usual.seconds).round().max(1.0) as u32;
    }
    CaseData {
        title,
        median: median / unit.size,
        unit: unit.name,
        is_rate: rate.is_some(),
        noise: usual.noise,
        turn,
        slowdowns,
    }
}

pub fn render(fleet: &Fleet) -> Result<Markup> {
    let report = fleet.report;
    let devices = processors(report);
    let rank_data = |rank: &&Rank| {
        let device = &devices[rank.rank];
        let highest = [
            device.celsius.map(|celsius| format!("{celsius:.0} °C")),
            device.watts.map(|watts| format!("{watts:.0} W")),
        ];
        let facts = [
            rank.device.pci.clone(),
            rank.likely_nic().map(str::to_owned),
            highest
                .into_iter()
                .flatten()
                .reduce(|heat, power| format!("{heat}, {power}"))
                .map(|both| format!("≤ {both}")),
        ];
        RankData {
            rank: rank.rank,
            status: fleet.host_of(rank.rank).status_of(rank),
            about: facts.iter().flatten().join("\n"),
        }
    };
    let about = |host: &Host| {
        let models = host.ranks.iter().map(|rank| rank.device.name.clone()).unique();
        models.chain(host.switches().last().map(|switch| format!("switch {switch}"))).join(" · ")
    };
    let hosts = fleet.hosts.iter().map(|host| HostData {
        name: host.name,
        status: host.status(),
        about: about(host),
        findings: &host.findings,
        ranks: host.ranks.iter().map(rank_data).collect(),
    });
    let compared = fleet.comparisons.iter();
    let uses = compared.clone().unique_by(|comparison| &comparison.record.name).counts_by(Comparison::title);
    let common = common_labels(report);
    let title = |comparison: &Comparison| {
        let short = Some(comparison.title()).filter(|title| uses.get(title) == Some(&1));
        let labels = comparison.record.labels.iter().filter(|label| !common.contains(label));
        short.unwrap_or_else(|| comparison.record.name.clone())
            + &labels.map(|label| format!(" [{label}]")).join("")
    };
    let mut turns = HashMap::new();
    let customary_first =
        compared.sorted_by_key(|comparison| !comparison.record.case.definition().headline().customary);
    let cases = customary_first.map(|comparison| {
        let turn = turns.entry(overview::kind(comparison.record)).and_modify(|turn| *turn += 1).or_insert(0);
        case_data(comparison, title(comparison), *turn, report.ranks.len())
    });
    let cases = cases.enumerate();
    let kept = cases.k_largest_by_key(MOST_TIMES / report.ranks.len().max(1), |(_, case)| {
        case.slowdowns.iter().copied().max()
    });
    let gravest = fleet.hosts.iter().map(Host::status).max().filter(|&status| status != HostStatus::Ok);
    let data = Data {
        hosts: hosts.collect(),
        cases: kept.sorted_by_key(|(index, _)| *index).map(|(_, case)| case).collect(),
        levels: LEVELS,
        took_turns: report.results.iter().any(Record::took_turns),
        first: match gravest {
            Some(status) => fleet.with_status(status).first().copied(),
            None => (fleet.hosts.len() == 1 && report.ranks.len() > 1).then_some(0),
        },
    };
    // Without `<`, no name can end the script element.
    let json = serde_json::to_string(&data)?.replace('<', "\\u003c");
    Ok(html! {
        div #panel aria-live="polite" {
            @if fleet.hosts.len() > 1 { p.note { "Choose a host to see its figures beside the fleet's." } }
        }
        script #fleet type="application/json" { (PreEscaped(json)) }
    })
}
