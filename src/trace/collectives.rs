//! Collectives, matched across ranks by their group and their order in a step.
//!
//! The rank that arrives last spends the least time in a collective, so the shortest duration is the transfer and the
//! rest is waiting. A collective ends on all its ranks at about the same time. That aligns their clocks, and shows the
//! groups where the traces name none.

use std::{cmp::Reverse, collections::BTreeMap};

use clap::ValueEnum;
use itertools::Itertools;

use super::{
    events::{Activity, Event, Group},
    job::Job,
};
use crate::{
    report::{TracedCollective, Work},
    statistics::{lower_median, median},
    types::{Collective, kernel_name},
};

const SEND_RECV: &str = "send-recv";
/// The names of operations, by a word in PyTorch's or NCCL's name. The first that fits counts.
const OPS: [(&str, &str); 8] = [
    ("allreduce", "all-reduce"),
    ("allgather", "all-gather"),
    ("reducescatter", "reduce-scatter"),
    ("alltoall", "all-to-all"),
    ("broadcast", "broadcast"),
    ("reduce", "reduce"),
    ("send", SEND_RECV),
    ("recv", SEND_RECV),
];
/// Two ranks are in one group if, in most of their first `COMPARED_CALLS`, the ends differ by less than this share of
/// the transfer plus `END_JITTER` seconds.
const END_SHARE: f64 = 0.25;
const END_JITTER: f64 = 20e-6;
const COMPARED_CALLS: usize = 64;

/// One rank's calls of one operation in one group, or on one stream where the group is not known.
struct Lane<'a> {
    /// Its place among the job's ranks.
    rank: usize,
    /// Each with its step's number.
    calls: Vec<(usize, &'a Event)>,
}

/// The lanes of one operation in one group.
pub struct Matched<'a> {
    op: String,
    group: Option<&'a Group>,
    lanes: Vec<Lane<'a>>,
}

fn op(Activity { name, call, .. }: &Activity) -> String {
    let name = kernel_name(name, 60);
    let known = |name: &String| {
        let plain = name.to_lowercase().replace('_', "");
        OPS.iter().find(|(word, _)| plain.contains(word))
    };
    call.op.iter().chain([&name]).find_map(known).map_or(name.clone(), |(_, op)| (*op).to_owned())
}

pub fn matched<'a>(job: &'a Job) -> Vec<Matched<'a>> {
    let ops =
        job.activities.iter().map(|activity| (activity.work == Work::Communication).then(|| op(activity)));
    let ops = ops.collect_vec();
    let mut named: BTreeMap<_, Vec<Lane>> = BTreeMap::new();
    let mut unnamed: BTreeMap<_, Vec<Vec<Lane>>> = BTreeMap::new();
    for (rank, own) in job.ranks.iter().enumerate() {
        let mut lanes: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for step in &own.steps {
            for event in &step.events {
                let Some(op) = &ops[event.activity as usize] else { continue };
                // A send involves only two ranks of its group.
                let group = job.activity(event).call.group.as_ref().filter(|_| op != SEND_RECV);
                lanes.entry((op, group.ok_or(event.stream))).or_default().push((step.number, event));
            }
        }
        for ((op, group), calls) in lanes {
            let lane = Lane { rank, calls };
            if let Ok(group) = group {
                named.entry((op, group)).or_default().push(lane);
                continue;
            }
            let groups = unnamed.entry((op, lane.calls.len())).or_default();
            let fits = |lanes: &&mut Vec<Lane>| {
                lanes[lanes.len() - 1].rank != rank && end_together(job, &lanes[0], &lane)
            };
            match groups.iter_mut().find(fits) {
                Some(lanes) => lanes.push(lane),
                None => groups.push(vec![lane]),
            }
        }
    }
    let mut all = Vec::new();
    for ((op, group), lanes) in named {
        all.push(Matched { op: op.clone(), group: Some(group), lanes });
    }
    for ((op, _), groups) in unnamed {
        all.extend(groups.into_iter().map(|lanes| Matched { op: op.clone(), group: None, lanes }));
    }
    all
}

impl<'a> Lane<'a> {
    /// Each call by its step, that step's number of calls, and its place among them. So a step that was recorded only
    /// in part matches nothing.
    fn keyed(&self) -> impl Iterator<Item = ([usize; 3], &'a Event)> {
        let steps = self.calls.chunk_by(|a, b| a.0 == b.0);
        steps.flat_map(|calls| {
            calls.iter().enumerate().map(|(place, &(step, event))| ([step, calls.len(), place], event))
        })
    }
}

/// For the first calls that two lanes share: how much later `other`'s ends by its own clock, and the transfer.
fn lags(job: &Job, one: &Lane, other: &Lane) -> Vec<(f64, f64)> {
    let origins = job.ranks[other.rank].process.origin - job.ranks[one.rank].process.origin;
    let shared =
        one.keyed().merge_join_by(other.keyed(), |a, b| a.0.cmp(&b.0)).filter_map(|pair| pair.both());
    let lag = |((_, one), (_, other)): ((_, &Event), (_, &Event))| {
        (origins + other.end - one.end, one.seconds().min(other.seconds()))
    };
    shared.take(COMPARED_CALLS).map(lag).collect()
}

fn end_together(job: &Job, one: &Lane, other: &Lane) -> bool {
    let lags = lags(job, one, other);
    let share_a_clock = job.ranks[one.rank].process.file == job.ranks[other.rank].process.file;
    let offset = if share_a_clock { 0.0 } else { lower_median(lags.iter().map(|&(lag, _)| lag)) };
    let close =
        lags.iter().filter(|&&(lag, transfer)| (lag - offset).abs() <= END_SHARE * transfer + END_JITTER);
    4 * close.count() >= 3 * one.calls.len().min(COMPARED_CALLS)
}

/// How far each rank's clock is ahead of the first rank's that a chain of collectives ties it to.
pub fn clock_offsets(job: &Job, matched: &[Matched]) -> Vec<f64> {
    // In the other operations, a rank that only sends may end early.
    let tying = matched.iter().filter(|group| group.op.starts_with("all-") || group.op == "reduce-scatter");
    let mut tying =
        tying.sorted_by_key(|group| (group.group.is_none(), Reverse(group.lanes.len()))).collect_vec();
    let mut offsets: Vec<Option<f64>> = vec![None; job.ranks.len()];
    while let Some(first) = offsets.iter().position(Option::is_none) {
        offsets[first] = Some(0.0);
        while let Some((place, anchor, base)) = tying.iter().enumerate().find_map(|(place, group)| {
            group.lanes.iter().find_map(|lane| Some((place, lane, offsets[lane.rank]?)))
        }) {
            for lane in &tying.remove(place).lanes {
                let lags = lags(job, anchor, lane).into_iter().map(|(lag, _)| lag).collect_vec();
                if offsets[lane.rank].is_none() && !lags.is_empty() {
                    offsets[lane.rank] = Some(base + median(&lags));
                }
            }
        }
    }
    offsets.into_iter().flatten().collect()
}

pub fn summarise(job: &Job, matched: &[Matched]) -> Vec<TracedCollective> {
    let mut all = Vec::new();
    for Matched { op, group, lanes } in matched {
        let mut calls: BTreeMap<_, Vec<&Event>> = BTreeMap::new();
        for (key, event) in lanes.iter().flat_map(Lane::keyed) {
            calls.entry(key).or_default().push(event);
        }
        // A step that some ranks recorded only in part would show their waiting as a transfer.
        let most = calls.values().map(Vec::len).max();
        let whole = calls.values().filter(|events| Some(events.len()) == most);
        let bytes =
            |events: &&Vec<&Event>| events.iter().map(|event| job.activity(event).call.bytes).max().flatten();
        for (bytes, calls) in whole.into_group_map_by(bytes).into_iter().sorted_by_key(|&(bytes, _)| bytes) {
            let shortest =
                |events: &&Vec<&Event>| events.iter().map(|event| event.seconds()).fold(f64::MAX, f64::min);
            let transfers = calls.iter().map(shortest).collect_vec();
            let on_mean_rank = |time: fn(&Event) -> f64| {
                calls.iter().copied().flatten().map(|event| time(event)).sum::<f64>() / calls[0].len() as f64
            };
            let transfer_seconds = transfers.iter().sum();
            let group_size = group.and_then(|group| group.size);
            let bus_factor = Collective::from_str(op, false)
                .ok()
                .zip(group_size)
                .and_then(|(op, size)| op.bus_factor(size));
            let bus_rate =
                bus_factor.zip(bytes).map(|(factor, bytes)| factor * bytes as f64 / median(&transfers));
            all.push(TracedCollective {
                op: op.clone(),
                group: group.map(|group| group.description.clone()),
                group_size,
                ranks: lanes.iter().map(|lane| job.ranks[lane.rank].time.rank).collect(),
                bytes,
                calls: calls.len(),
                transfer_seconds,
                waiting_seconds: (calls[0].len() > 1)
                    .then(|| (on_mean_rank(Event::seconds) - transfer_seconds).max(0.0)),
                exposed_seconds: on_mean_rank(|event| event.seconds() * f64::from(1.0 - event.overlapped)),
                bus_bytes_per_second: bus_rate.filter(|rate| rate.is_normal()),
                machine: None,
            });
        }
    }
    let total = |row: &TracedCollective| row.transfer_seconds + row.waiting_seconds.unwrap_or(0.0);
    all.sort_by(|a, b| total(b).total_cmp(&total(a)));
    all
}
