//! The data from which page.js draws one host beside the fleet. A table for each of thousands of hosts would be slow
//! to open.

use std::collections::HashMap;

use anyhow::Result;
use itertools::Itertools;
use maud::{Markup, PreEscaped, html};
use serde::Serialize;
use serde_json::{Value, json};

use super::title;
use crate::{
    render::{
        chart::heat::LEVELS,
        topics::{
            findings::NOT_OK,
            fleet::{Fleet, Host},
            overview,
        },
        words::{bracketed, common_labels, other_labels, quoted_rate, rate_quantity},
    },
    report::{Rank, Record, Report},
    types::units::Quantity,
    verdict::parts::{Device, Time, processors},
};

/// The most times in the page, over all cases and ranks. The cases with the slowest ranks are kept.
const MOST_TIMES: usize = 600_000;

#[derive(Serialize)]
struct Data {
    hosts: Value,
    cases: Vec<Case>,
    levels: &'static [f64],
    /// Whether ranks took turns on a core or a GPU.
    took_turns: bool,
    /// The host that is shown before any is chosen.
    first: Option<usize>,
}

#[derive(Serialize)]
struct Case {
    title: String,
    /// The healthy ranks' median, in `unit`.
    median: f64,
    unit: &'static str,
    /// Whether the figure is a rate, which falls as the time grows.
    is_rate: bool,
    /// The ranks that the verdict finds slower than their peers.
    slow_ranks: Vec<usize>,
    /// Its place among the cases of its kind, so that a short list can have one of each kind.
    place: usize,
    /// Each rank's time over the median, in thousandths, or 0 if it has none.
    slowdowns: Vec<u32>,
}

pub fn data(fleet: &Fleet, groups: &[Vec<Time>]) -> Result<Markup> {
    let report = fleet.report;
    let worst = NOT_OK.into_iter().flat_map(|status| fleet.with_status(status)).next();
    let is_lone_host = fleet.hosts.len() == 1;
    let data = Data {
        hosts: hosts(fleet),
        cases: cases(report, groups),
        levels: &LEVELS,
        took_turns: report.results.iter().any(Record::took_turns),
        first: worst.or(is_lone_host.then_some(0)),
    };
    // Without `<`, no name can end the script element.
    let json = serde_json::to_string(&data)?.replace('<', "\\u003c");
    Ok(html! {
        div #panel aria-live="polite" {
            @if !is_lone_host { p.note { "Choose a host to see its figures beside the fleet's." } }
        }
        script #fleet type="application/json" { (PreEscaped(json)) }
    })
}

fn hosts(fleet: &Fleet) -> Value {
    let devices = processors(fleet.report);
    let host = |host: &Host| {
        let models = host.ranks.iter().map(|rank| rank.device.name.clone()).unique();
        let rank = |rank: &&Rank| json!({"rank": rank.rank, "status": host.status_of(rank), "about": about(&devices[rank.rank])});
        json!({
            "name": host.verdict.node(),
            "status": host.verdict.status,
            "about": models.chain(host.switches().last().map(|switch| format!("switch {switch}"))).join(" · "),
            "findings": host.findings,
            "ranks": host.ranks.iter().map(rank).collect_vec(),
        })
    };
    fleet.hosts.iter().map(host).collect()
}

/// The lines under a rank's heading.
fn about(Device { rank, celsius, watts, .. }: &Device) -> String {
    let readings =
        [celsius.map(|celsius| format!("{celsius:.0} °C")), watts.map(|watts| format!("{watts:.0} W"))];
    let highest = readings.iter().flatten().join(", ");
    let highest = (!highest.is_empty()).then(|| format!("≤ {highest}"));
    [rank.device.pci.as_deref(), rank.likely_nic(), highest.as_deref()].iter().flatten().join("\n")
}

fn cases(report: &Report, groups: &[Vec<Time>]) -> Vec<Case> {
    let uses = groups.iter().map(|times| times[0].record).unique_by(|record| &record.name).counts_by(title);
    let common = common_labels(report);
    let mut counts = HashMap::new();
    let mut cases = Vec::new();
    for times in groups.iter().sorted_by_key(|times| !overview::is_customary(times[0].record)) {
        let Time { record, usual, .. } = times[0];
        let name =
            Some(title(record)).filter(|title| uses[title] == 1).unwrap_or_else(|| record.name.clone());
        let rate = quoted_rate(record).and(record.rate_at(usual));
        let median = rate.unwrap_or(usual);
        let unit = rate.map_or(Quantity::Seconds, |_| rate_quantity(record)).unit(median);
        let mut slowdowns = vec![0; report.ranks.len()];
        for time in times {
            slowdowns[time.ranks[0]] = (1000.0 * time.ratio()).round().max(1.0) as u32;
        }
        cases.push(Case {
            title: bracketed(name, other_labels(&record.labels, &common)),
            median: median / unit.size,
            unit: unit.name,
            is_rate: rate.is_some(),
            slow_ranks: times.iter().filter(|time| time.is_slow).map(|time| time.ranks[0]).collect(),
            place: *counts.entry(overview::kind(record)).and_modify(|count| *count += 1).or_insert(0),
            slowdowns,
        });
    }
    let most = MOST_TIMES / report.ranks.len().max(1);
    let kept = cases
        .into_iter()
        .enumerate()
        .k_largest_by_key(most, |(_, case)| case.slowdowns.iter().copied().max());
    kept.sorted_by_key(|(index, _)| *index).map(|(_, case)| case).collect()
}
