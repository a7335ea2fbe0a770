//! The figures of each compute kernel and each GEMM, and the timelines of one step.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;

use super::{events::Event, job::Job, rank::Step};
use crate::{
    report::{Bin, Span, TracedGemm, TracedKernel, TracedTimeline, Work},
    types::kernel_name,
};

/// A launch counts as alone up to the first share of its time beside communication, and as beside it from the second.
const ALONE: f32 = 0.05;
const BESIDE: f32 = 0.5;
/// Where the first bin of a histogram begins.
const SHORTEST_SECONDS: f64 = 1e-7;
/// A timeline joins neighbours that together are shorter than this share of the step.
const SHORTEST_SPAN: f64 = 0.004;

/// A number of launches with their time.
#[derive(Clone, Copy, Default)]
struct Sum {
    launches: usize,
    seconds: f64,
}

impl Sum {
    fn add(&mut self, seconds: f64) {
        self.launches += 1;
        self.seconds += seconds;
    }
}

#[derive(Clone, Default)]
struct Tally {
    all: Sum,
    bins: BTreeMap<i32, usize>,
    /// Its launches beside communication: their time, and what they take alone.
    beside_seconds: f64,
    alone_seconds: f64,
    /// Summed over the steps: its time on the job's mean rank, and on the mean and the busiest of those that run it.
    job_seconds: f64,
    mean_seconds: f64,
    most_seconds: f64,
    is_shared: bool,
}

/// The time of each compute kernel in a step.
pub fn seconds_in(job: &Job, step: &Step) -> BTreeMap<u32, f64> {
    let mut seconds = BTreeMap::new();
    for event in job.compute(&step.events) {
        *seconds.entry(event.activity).or_default() += event.seconds();
    }
    seconds
}

pub fn summarise(job: &Job) -> Vec<TracedKernel> {
    let mut tallies = vec![Tally::default(); job.activities.len()];
    for rank in job.ranks {
        let mut alike: HashMap<_, [Sum; 2]> = HashMap::new();
        let mut previous = 0;
        for event in job.compute(rank.events()) {
            let tally = &mut tallies[event.activity as usize];
            tally.all.add(event.seconds());
            let bin = Bin::PER_DOUBLING * event.seconds().max(SHORTEST_SECONDS).log2();
            *tally.bins.entry(bin.floor() as i32).or_default() += 1;
            // A persistent kernel has one grid for all shapes. Where none was recorded, the kernel before it tells them apart.
            let shape = if event.flop > 0.0 { event.flop.to_bits() } else { previous };
            previous = event.activity;
            let [alone, beside] = alike.entry((event.activity, event.blocks.to_bits(), shape)).or_default();
            match event.overlapped {
                ..ALONE => alone.add(event.seconds()),
                BESIDE.. => beside.add(event.seconds()),
                _ => {}
            }
        }
        for ((activity, ..), [alone, beside]) in alike.into_iter().sorted_by_key(|&(key, _)| key) {
            if alone.launches > 1 && beside.launches > 1 {
                let tally = &mut tallies[activity as usize];
                tally.beside_seconds += beside.seconds;
                tally.alone_seconds += alone.seconds * beside.launches as f64 / alone.launches as f64;
            }
        }
    }
    for members in &job.steps {
        for (activity, times) in members.iter().flat_map(|step| seconds_in(job, step)).into_group_map() {
            let tally = &mut tallies[activity as usize];
            let total: f64 = times.iter().sum();
            tally.job_seconds += total / members.len() as f64;
            tally.mean_seconds += total / times.len() as f64;
            tally.most_seconds += times.iter().copied().fold(0.0, f64::max);
            tally.is_shared |= times.len() > 1;
        }
    }
    let mut timed =
        tallies.iter().zip(job.activities).filter(|(tally, _)| tally.all.seconds > 0.0).collect_vec();
    timed.sort_by(|a, b| b.0.all.seconds.total_cmp(&a.0.all.seconds).then(a.1.name.cmp(&b.1.name)));
    let total: f64 = timed.iter().map(|(tally, _)| tally.all.seconds).sum();
    let bin = |(&bin, &launches)| Bin { seconds: (f64::from(bin) / Bin::PER_DOUBLING).exp2(), launches };
    let quotient = |part: f64, whole: f64| (whole > 0.0).then(|| part / whole);
    let kernels = timed.into_iter().map(|(tally, activity)| TracedKernel {
        name: activity.name.clone(),
        launches: tally.all.launches,
        seconds: tally.all.seconds,
        share: tally.all.seconds / total,
        step_seconds: tally.job_seconds / job.steps.len() as f64,
        load_balance: quotient(tally.mean_seconds, tally.most_seconds).filter(|_| tally.is_shared),
        slowdown_beside_communication: quotient(tally.beside_seconds, tally.alone_seconds),
        histogram: tally.bins.iter().map(bin).collect(),
    });
    kernels.collect()
}

pub fn gemms(job: &Job) -> Vec<TracedGemm> {
    let mut sums: BTreeMap<_, Sum> = BTreeMap::new();
    for (&gemm, calls) in job.ranks.iter().flat_map(|rank| &rank.process.gemms) {
        let sum = sums.entry(gemm).or_default();
        for call in calls {
            sum.add(call.seconds);
        }
    }
    let timed = sums.into_iter().filter(|(_, sum)| sum.seconds > 0.0);
    let gemms = timed.map(|((shape, dtype), Sum { launches, seconds })| {
        let flops_per_second = shape.flops() * launches as f64 / seconds;
        TracedGemm { shape, dtype, calls: launches, seconds, flops_per_second, machine: None }
    });
    gemms.sorted_by(|a, b| b.seconds.total_cmp(&a.seconds)).collect()
}

/// A step's events, with `shift` added to their times.
pub fn timeline(job: &Job, step: &Step, shift: f64) -> TracedTimeline {
    let shortest = SHORTEST_SPAN * step.time.seconds();
    let mut spans: Vec<Span> = Vec::new();
    for work in [Work::Compute, Work::Communication, Work::Copy] {
        for event @ Event { start, end, .. } in
            step.events.iter().filter(|event| job.activity(event).work == work)
        {
            match spans.last_mut() {
                Some(last) if last.work == work && end + shift - last.start < shortest => {
                    last.name = "several short events".to_owned();
                    last.end = last.end.max(end + shift);
                }
                _ => spans.push(Span {
                    name: kernel_name(&job.activity(event).name, 60),
                    work,
                    start: start + shift,
                    end: end + shift,
                }),
            }
        }
    }
    TracedTimeline { rank: step.time.rank, step: step.name.clone(), spans }
}
