//! Another program's traces: the cause first, then where the time goes.

pub mod compare;
mod pictures;

use itertools::Itertools;

use super::{about, findings, pop};
use crate::{
    render::{
        View,
        block::{Block, Headline, Table, Topic, first_rows},
        words::{plural, shorten},
    },
    report::{FindingCode, HostStatus, MachineRate, RankTime, Report, Trace, TracedRank, some_ranks},
    types::{
        format_bytes, kernel_name,
        units::{byte_rate, flop_rate, percent, ratio, seconds},
    },
};

/// The most rows of a table in the summary.
const FEW_ROWS: usize = 8;
const NAME_LETTERS: usize = 56;

pub fn headline(report: &Report, common: Headline) -> Headline {
    let Some(trace) = &report.trace else { return common };
    let cause = report.findings.iter().find_map(|finding| {
        let ranks = some_ranks(&finding.ranks.iter().copied().collect());
        Some(match finding.code {
            FindingCode::SlowRank => format!("A slow GPU holds the job back: {ranks}"),
            FindingCode::LateRank => format!("A late host holds the job back: {ranks}"),
            FindingCode::UnevenWork => "The ranks are given uneven work".to_owned(),
            FindingCode::ExposedCommunication => "Exposed communication bounds the step".to_owned(),
            FindingCode::LaunchBound => "The GPUs wait for their hosts".to_owned(),
            FindingCode::CopyBound => "Copies bound the step".to_owned(),
            FindingCode::ComputeBound => "Compute bounds the step".to_owned(),
            _ => return None,
        })
    });
    let ranks = match trace.world_size.filter(|&all| all > trace.ranks.len()) {
        Some(all) => format!("{} of {all} ranks", trace.ranks.len()),
        None => plural(trace.ranks.len(), "rank"),
    };
    let within = trace.within.as_ref().map(|name| format!(", within '{}'", shorten(name, 40)));
    Headline {
        outcome: "TRACED",
        summary: format!(
            "{} of {} on {ranks}{}",
            plural(trace.steps.len(), "step"),
            seconds(trace.step_seconds()),
            within.unwrap_or_default()
        ),
        answer: cause.unwrap_or_else(|| "No cause can be named".to_owned()),
        context: trace
            .ranks
            .iter()
            .filter_map(|rank| rank.device.clone())
            .unique()
            .chain(common.context)
            .collect(),
        status: common.status.or(Some(HostStatus::Ok)),
        ..common
    }
}

pub fn topics(report: &Report, trace: &Trace, view: View) -> Vec<Topic> {
    let most = if view == View::Text { FEW_ROWS } else { view.most_rows() };
    let mut topics = vec![findings::topic(report, view), Topic::new("Ranks", ranks(report, trace, most))];
    if view != View::Text {
        topics.push(Topic::new("Steps", steps(report, trace, most)));
    }
    topics.push(Topic::new("Kernels", kernels(trace, most.min(View::Text.most_rows()))));
    topics.push(Topic::new("Collectives", collectives(trace, most)));
    if view != View::Text || trace.gemms.iter().any(|gemm| gemm.machine.is_some()) {
        topics.push(Topic::new("GEMMs", gemms(trace, most)));
    }
    topics.push(about::run(report, view));
    topics
}

/// The ranks that a finding names come first.
fn by_interest<'a>(report: &Report, trace: &'a Trace) -> Vec<&'a TracedRank> {
    let named = report.findings.iter().flat_map(|finding| &finding.ranks).counts();
    trace.ranks.iter().sorted_by_key(|rank| !named.contains_key(&rank.time.rank)).collect()
}

/// Adds the four parts of a step's time, which is the mean of `times`.
fn with_parts<Row: Copy>(table: Table<Row>, times: impl Fn(Row) -> Vec<RankTime>) -> Table<Row> {
    let mean = |row, part: fn(&RankTime) -> f64| {
        let times = times(row);
        (!times.is_empty()).then(|| times.iter().map(part).sum::<f64>() / times.len() as f64)
    };
    let with_times = pictures::PARTS
        .iter()
        .fold(table, |table, part| table.right(part.name, |row| mean(row, part.time).map(seconds)));
    with_times
        .right("hidden communication", |row| {
            let all = mean(row, |time| time.communication_seconds).filter(|&all| all > 0.0)?;
            Some(percent((1.0 - mean(row, |time| time.exposed_communication_seconds)? / all).max(0.0)))
        })
        .pictures("", |row| Some(pictures::stack(&times(row))))
}

fn ranks(report: &Report, trace: &Trace, most: usize) -> Vec<Block> {
    let mut shown = by_interest(report, trace);
    let first = most.min(shown.len());
    shown[..first].sort_by_key(|rank| rank.time.rank);
    let by_rank =
        trace.steps.iter().flat_map(|step| step.ranks.iter().copied()).into_group_map_by(|time| time.rank);
    let has_hosts = !trace.ranks.iter().map(|rank| &rank.host).all_equal();
    let mut blocks =
        vec![Block::Heading("the mean step".to_owned()), Block::Drawing(pictures::parts_legend())];
    blocks.extend(first_rows(shown, most, |table| {
        let table = table
            .right("rank", |rank| Some(rank.time.rank))
            .left("host", |rank| rank.host.as_ref().filter(|_| has_hosts).map(|host| shorten(host, 24)));
        with_parts(table, |rank| by_rank.get(&rank.time.rank).cloned().unwrap_or_default())
    }));
    blocks.push(Block::Lines(vec![pop::device_product(&trace.pop)]));
    blocks
}

fn steps(report: &Report, trace: &Trace, most: usize) -> Vec<Block> {
    let figures =
        pictures::map(trace, &by_interest(report, trace)).into_iter().chain(pictures::timeline(trace));
    let mut blocks = vec![Block::Figures(figures.collect())];
    blocks.extend(first_rows(&trace.steps, most, |table| {
        let table = table
            .left("step", |step| Some(shorten(&step.name, 40)))
            .right("time", |step| Some(seconds(step.seconds)))
            .right("load balance", |step| Some(percent(step.pop.common.load_balance)));
        with_parts(table, |step| step.ranks.clone())
    }));
    blocks
}

fn kernels(trace: &Trace, most: usize) -> [Block; 2] {
    first_rows(&trace.kernels, most, |table| {
        table
            .left("kernel", |kernel| Some(kernel_name(&kernel.name, NAME_LETTERS)))
            .drawn(|kernel| Some(pictures::full_name(&kernel.name, NAME_LETTERS)))
            .right("per step", |kernel| Some(seconds(kernel.step_seconds)))
            .shares("share", |kernel| Some(kernel.share))
            .right("load balance", |kernel| kernel.load_balance.map(percent))
            .right("beside communication", |kernel| {
                Some(format!("{}x", ratio(kernel.slowdown_beside_communication?)))
            })
            .pictures("durations", |kernel| pictures::histogram(&kernel.histogram))
    })
}

/// Adds what `--against` found. `~` marks a case that is too unlike for the rates to agree.
fn with_machine<'a, Row: Copy>(
    table: Table<Row>,
    machine: fn(Row) -> &'a Option<MachineRate>,
    rate: fn(f64) -> String,
) -> Table<Row> {
    table
        .right("machine", |row| {
            machine(row)
                .as_ref()
                .map(|own| format!("{}{}", if own.is_alike { "" } else { "~" }, rate(own.rate)))
        })
        .left("in its case", |row| machine(row).as_ref().map(|own| &own.case))
}

fn collectives(trace: &Trace, most: usize) -> [Block; 2] {
    let per_step = |time: f64| seconds(time / trace.steps.len() as f64);
    first_rows(&trace.collectives, most, |table| {
        let table = table
            .left("collective", |row| Some(shorten(&row.op, 30)))
            .left("group", |row| row.group.as_ref().map(|group| shorten(group, 24)))
            .left("on", |row| Some(some_ranks(&row.ranks.iter().copied().collect())))
            .right("size", |row| row.bytes.map(format_bytes))
            .right("calls", |row| Some(row.calls))
            .right("transfer/step", |row| Some(per_step(row.transfer_seconds)))
            .right("waiting/step", |row| row.waiting_seconds.map(per_step))
            .right("bus", |row| row.bus_bytes_per_second.map(byte_rate));
        with_machine(table, |row| &row.machine, byte_rate)
    })
}

fn gemms(trace: &Trace, most: usize) -> [Block; 2] {
    first_rows(&trace.gemms, most, |table| {
        let table = table
            .left("GEMM", |gemm| Some(format!("{} {}", gemm.dtype, gemm.shape)))
            .right("calls", |gemm| Some(gemm.calls))
            .right("each", |gemm| Some(seconds(gemm.seconds / gemm.calls as f64)))
            .right("rate", |gemm| Some(flop_rate(gemm.flops_per_second)));
        with_machine(table, |gemm| &gemm.machine, flop_rate)
    })
}
