//! A site's table for `--expected`, from the healthy hosts of a report.

use std::collections::HashSet;

use anyhow::Result;
use glob::Pattern;
use itertools::Itertools;

use crate::{
    error::usage,
    report::{HostStatus, Label, Report},
    types::DeviceKind,
    verdict::{
        expected::is_comparable,
        speed::{middle, observations},
    },
};

/// No floor is higher than this, so that a small or very even fleet does not set a table that a healthy node fails.
const HIGHEST_FLOOR: f64 = 0.9;
/// The floor lies this far under the slowest healthy rank or link.
const HEADROOM: f64 = 0.97;

pub fn render(report: &Report) -> Result<String> {
    let ranks = &report.ranks;
    let healthy: HashSet<&str> =
        report.hosts.iter().filter(|host| host.status == HostStatus::Ok).map(|host| host.node()).collect();
    if healthy.is_empty() {
        usage!(
            "no host of this report is ok, so it has no rate to expect: see its findings, and give the report of a healthy run"
        );
    }
    let day = report.run.started.strftime("%Y-%m-%d");
    let mut rows = Vec::new();
    for record in report
        .results
        .iter()
        .filter(|record| is_comparable(record) && !record.labels.contains(&Label::Injected))
    {
        let mut all = observations(ranks, record);
        all.retain(|seen| seen.subject.ranks().iter().all(|&rank| healthy.contains(ranks[rank].node())));
        let kinds = all.into_iter().into_group_map_by(|seen| {
            let rank = &ranks[seen.subject.ranks()[0]];
            (
                &rank.device.name,
                (record.device == DeviceKind::Cpu).then(|| record.resolved.threads.unwrap_or(rank.threads)),
            )
        });
        for ((device, threads), alike) in kinds.into_iter().sorted_by_key(|(kind, _)| *kind) {
            let typical = middle(alike.iter().map(|seen| seen.times.median));
            let Some(rate) = record.rate_at(typical) else { continue };
            let slowest = alike.iter().map(|seen| seen.times.median).fold(typical, f64::max);
            let floor = (100.0 * HIGHEST_FLOOR.min(HEADROOM * typical / slowest)).floor().max(1.0) / 100.0;
            rows.push([
                inert_pattern(device),
                inert_pattern(&record.name),
                threads.map(|threads| threads.to_string()).unwrap_or_default(),
                format!("{rate:.0}"),
                floor.to_string(),
                format!("the median of {} at this site on {day}", alike.len()),
            ]);
        }
    }
    if rows.is_empty() {
        usage!(
            "no healthy host has a rate to expect: give a full run's report, without --quick, --inject or --share-gpu"
        );
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(["device", "case", "threads", "published", "floor", "source"])?;
    rows.iter().try_for_each(|row| writer.write_record(row))?;
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// A pattern that matches just this name. A first character that starts a formula or a comment goes in brackets.
fn inert_pattern(name: &str) -> String {
    match name.strip_prefix(['=', '+', '-', '@', '#']) {
        Some(rest) => format!("[{}]{}", &name[..1], Pattern::escape(rest)),
        None => Pattern::escape(name),
    }
}
