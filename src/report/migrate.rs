//! Reports from before `kind`, brought up to date as they are loaded. No other module knows of older reports.

use std::collections::HashSet;

use itertools::Itertools;

use super::{
    Gap, GapCause, HostStatus, Kind, Label, PairTime, Rank, Record, Report, Seconds, Series, Spread, Status,
    case::Judged,
};
use crate::types::{Dtype, IdSet, Link};

/// Stands in for `kind` until [`migrate`] has worked it out.
pub(super) fn unknown_kind() -> Kind {
    Kind::Run
}

/// A layout from before `cp` and `virtual_stages` has one of each.
pub(super) fn undivided() -> usize {
    1
}

/// Stands in for a layout's `gradients` until [`migrate`] has worked them out.
pub(super) fn unknown_gradients() -> Dtype {
    Dtype::Fp32
}

impl Seconds {
    /// The longest sample, or the 95th percentile where the first release did not keep that.
    pub(crate) fn slowest(&self) -> f64 {
        self.max.unwrap_or(self.p95)
    }
}

impl Report {
    /// Replaces `scaling`. A series that is unchanged keeps what was saved of its model's memory, and its advice, since
    /// earlier releases counted and advised differently.
    pub(crate) fn update_scaling(&mut self, mut fresh: Vec<Series>) {
        let times = |series: &Series| {
            series.points.iter().map(|point| (point.case.clone(), point.seconds)).collect_vec()
        };
        for series in &mut fresh {
            let Some(saved) = self.scaling.iter().find(|saved| times(saved) == times(series)) else {
                continue;
            };
            series.advice = saved.advice;
            for (point, saved) in series.points.iter_mut().zip(&saved.points) {
                point.fit = saved.fit.or(point.fit);
            }
        }
        self.scaling = fresh;
    }
}

pub(super) fn migrate(report: &mut Report) {
    report.kind = kind(report);
    report.run.drill = drill(report);
    for record in &mut report.results {
        add_own_spread(record);
        add_peer_copy_pairs(&report.ranks, record);
        record.refused_by = refusing_hosts(&report.ranks, record);
    }
    for gap in report.merged.iter_mut().flat_map(|merged| &mut merged.gaps) {
        gap.cause = gap_cause(gap);
    }
    complete_layouts(report);
    // These had only a message. All other findings are derived again.
    for note in &mut report.run.notes {
        note.cause = note.message.clone();
    }
}

/// The first layout that fitted was recommended, with gradients in the weights' type.
fn complete_layouts(report: &mut Report) {
    let Some(plan) = &mut report.plan else { return };
    for layout in report.layouts.iter_mut().chain(&mut plan.with_sequence_parallel) {
        layout.gradients = if plan.dtype == Dtype::Tf32 { Dtype::Fp32 } else { plan.dtype };
        layout.tokens_per_second_per_gpu = layout.tokens_per_second / plan.gpus.max(1) as f64;
        layout.flops_per_second_per_gpu =
            layout.tokens_per_second_per_gpu * plan.model.flops_per_token(plan.seq_len);
    }
    if let Some(best) = report.layouts.iter_mut().find(|layout| layout.fits) {
        best.recommended = true;
    }
}

fn kind(report: &Report) -> Kind {
    let was_run_as = |command: &str| report.run.command.iter().any(|word| word == command);
    if report.plan.is_some() {
        Kind::Plan
    } else if report.count(Status::Predicted) > 0 {
        Kind::Prediction
    } else if report.count(Status::Imported) > 0 || (report.ranks.is_empty() && !report.results.is_empty()) {
        Kind::Profile
    } else if report.results.is_empty() && report.run.complete && was_run_as("topo") {
        Kind::Placement
    } else if report.results.iter().all(|record| record.seconds.is_none()) && was_run_as("predict") {
        Kind::Prediction
    } else {
        Kind::Run
    }
}

/// A drill was known by its results' labels. Its command line names the fault, unless it was merged.
fn drill(report: &Report) -> Option<String> {
    let command = &report.run.command;
    let apart =
        command.iter().tuple_windows().find(|(flag, _)| *flag == "--inject").map(|(_, fault)| &fault[..]);
    let joined = command.iter().find_map(|word| word.strip_prefix("--inject="));
    let is_labelled = report.results.iter().any(|record| record.labels.contains(&Label::Injected));
    (is_labelled && report.kind == Kind::Run).then(|| apart.or(joined).unwrap_or("unknown").to_owned())
}

/// The first release kept only each member's median. A lone member's other times are the record's.
fn add_own_spread(record: &mut Record) {
    let per_rank = &mut record.per_rank;
    if let (&[median], [], Some(whole)) = (&per_rank.seconds[..], &per_rank.min[..], record.seconds) {
        let scale = median / whole.median;
        per_rank.min = vec![scale * whole.min];
        per_rank.p95 = vec![scale * whole.p95];
    }
}

/// The first release kept a copy between GPUs only under its sender.
fn add_peer_copy_pairs(ranks: &[Rank], record: &mut Record) {
    let (Judged::PeerCopies { distance }, []) = (record.judged(), &record.pairs[..]) else { return };
    let nodes = record.member_times().into_group_map_by(|&(rank, _)| ranks[rank].node());
    let of_node = |mut members: Vec<(usize, Spread)>| {
        members.sort_by_key(|&(rank, _)| ranks[rank].local_rank);
        let targets = members.iter().cycle().skip(distance % members.len());
        let pair = |(&(from, times), &(to, _))| PairTime::new([from, to], Link::IntraNode, times);
        members.iter().zip(targets).map(pair).collect_vec()
    };
    record.pairs = nodes.into_values().flat_map(of_node).sorted_by_key(|pair| pair.ranks).collect();
}

/// The hosts that made the others skip a case were named only in its reason, in lines like `ranks 2-3 on n1, n2: ...`.
fn refusing_hosts(ranks: &[Rank], record: &Record) -> Vec<String> {
    let reason = record.reason.as_deref().filter(|_| record.status == Status::Skipped).unwrap_or_default();
    let mut refusing_ranks = 0;
    let mut named = HashSet::new();
    for (ids, hosts) in reason.lines().filter_map(|line| line.split_once(": ")?.0.split_once(" on ")) {
        let ids = ids.strip_prefix("ranks ").or(ids.strip_prefix("rank "));
        if let Some(ids) = ids.and_then(|ids| ids.parse::<IdSet>().ok()) {
            refusing_ranks += ids.len();
            named.extend(hosts.split(", "));
        }
    }
    if named.is_empty() || refusing_ranks >= ranks.len() {
        return Vec::new();
    }
    ranks
        .iter()
        .map(|rank| &rank.host)
        .filter(|host| named.contains(host.as_str()))
        .unique()
        .cloned()
        .collect()
}

fn gap_cause(gap: &Gap) -> GapCause {
    match gap.reason.as_str() {
        "no case could run" => GapCause::NothingRan,
        "the run timed out" | "the run did not finish" => GapCause::Unfinished,
        _ if gap.status == HostStatus::Suspect => GapCause::HeldUp,
        reason if reason.starts_with("could not run ") => GapCause::Skipped,
        _ => GapCause::Lost,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_report_of_the_last_release_gets_its_kind() {
        for (file, kind, drill) in [
            ("run", Kind::Run, None),
            ("drill", Kind::Run, Some("corrupt:1")),
            ("prediction", Kind::Prediction, None),
            ("plan", Kind::Plan, None),
            ("profile", Kind::Profile, None),
            ("placement", Kind::Placement, None),
        ] {
            let report = Report::load(format!("tests/fixtures/f77087b/{file}.json").as_ref()).unwrap();
            assert_eq!((report.kind, report.run.drill.as_deref()), (kind, drill), "{file}");
        }
    }

    #[test]
    fn the_hosts_that_refused_a_case_are_read_from_its_reason() {
        let mut report = Report::fixture();
        let on = |host: &str| Rank { host: host.to_owned(), ..report.ranks[0].clone() };
        let ranks = [on("n0"), on("n1"), on("n2")];
        let record = report.results.swap_remove(0);
        let hosts = |reason: &str| refusing_hosts(&ranks, &record.clone().skipped(reason.to_owned()));
        assert_eq!(hosts("ranks 1-2 on n1, n2: out of memory"), ["n1", "n2"]);
        assert_eq!(hosts("rank 0 on n0: no room\nranks 1-2 on n1, n2: out of memory"), [""; 0]);
        assert_eq!(hosts("it needs two ranks"), [""; 0]);
    }
}
