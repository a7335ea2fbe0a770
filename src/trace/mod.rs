//! Why is my job slow? Other programs' traces.
//!
//! `read` streams each file through `kineto` or `nsys` into the few `events` that matter, and `within` keeps the part
//! that counts. `steps` finds the training steps, and `rank` cuts each rank's time up by them. `collectives` matches
//! calls across ranks and aligns the clocks, `kernels` sums up the rest, and `causes` says what holds the steps back,
//! with `slowdown` as its test of a slow GPU. `against` and `compare` set the result beside a report of the machine, and
//! beside another trace.

pub mod against;
mod causes;
mod collectives;
pub mod compare;
mod events;
mod job;
mod json;
mod kernels;
mod kineto;
mod nsys;
mod rank;
mod read;
mod slowdown;
mod steps;
mod within;

use std::path::PathBuf;

use anyhow::Result;
use glob::Pattern;
use itertools::Itertools;
use rayon::prelude::*;

use self::{
    causes::Cause,
    events::{Catalogue, GRAPH, Process},
    job::Job,
    rank::{Rank, Step},
};
use crate::{
    error::usage,
    figures::pop,
    report::{DevicePop, Finding, GpuTimes, RankTime, Trace, Traced, TracedRank, TracedStep, TracedTimeline},
    statistics::median,
    types::IdSet,
};

/// From this share of the compute time, CUDA graphs without their kernels hide too much for a cause to be named.
const OPAQUE: f64 = 0.1;

/// What the user says of the names in a job's traces.
pub struct Names<'a> {
    /// The ranges to read.
    pub within: Option<&'a Pattern>,
    /// The ranges that are its steps.
    pub step: Option<&'a Pattern>,
    /// The kernels that communicate, besides NCCL's.
    pub communication: &'a [Pattern],
}

/// Reads a job's traces. The findings begin with the costliest cause.
pub fn study(
    paths: &[PathBuf],
    Names { within, step, communication }: Names,
) -> Result<(Trace, Vec<Finding>)> {
    let catalogue = Catalogue::new(communication);
    let (mut processes, unreadable) = read::all(paths, &catalogue)?;
    let activities = catalogue.finish();
    let within = narrow(&mut processes, within)?;
    let mut ranges: Vec<_> = processes.par_iter().map(|process| steps::find(process, step)).collect();
    // The whole of one rank's trace cannot be compared with a step of another's.
    let unmarked = ranges.iter().position(Vec::is_empty);
    if let Some(place) = unmarked {
        if step.is_some() {
            usage!("--step matches no range in {}", ranges_of(&processes[place]));
        }
        ranges.fill(Vec::new());
    }
    let cut = processes
        .into_par_iter()
        .zip(ranges)
        .map(|(process, ranges)| Rank::new(process, &ranges, &activities));
    let ranks: Vec<Rank> = cut.collect();
    let job = Job::new(&activities, &ranks);
    if job.steps.is_empty() {
        usage!(
            "no step of these traces launches a kernel: record steps that train, or name their range with --step"
        );
    }

    let mut trace = Trace { within, ..summarise(&job) };
    let is_opaque = trace.kernels.iter().any(|kernel| kernel.name == GRAPH && kernel.share >= OPAQUE);
    let causes = if is_opaque { Vec::new() } else { causes::find(&job, &trace) };
    trace.timelines = timelines(&job, &trace, causes.first());
    let bounds =
        if is_opaque { vec![Finding::new(Traced::OpaqueGraphs)] } else { causes::bounds(&trace, &causes) };
    let mut findings = causes.into_iter().map(|cause| cause.finding).chain(bounds).collect_vec();
    findings.extend(missing_ranks(&trace).map(Finding::new));
    findings.extend(unmarked.map(|_| Finding::new(Traced::NoSteps)));
    findings.extend(unreadable.into_iter().map(|error| Finding::new(Traced::UnreadableTrace { error })));
    Ok((trace, findings))
}

/// Keeps only what some ranges launch, if all ranks have them, and returns the first one's name.
fn narrow(processes: &mut [Process], pattern: Option<&Pattern>) -> Result<Option<String>> {
    let ranges: Vec<_> = processes.par_iter().map(|process| within::find(process, pattern)).collect();
    if let Some(place) = ranges.iter().position(Vec::is_empty) {
        if pattern.is_some() {
            usage!("--within matches no range that launches GPU work in {}", ranges_of(&processes[place]));
        }
        return Ok(None);
    }
    processes.par_iter_mut().zip(&ranges).for_each(|(process, ranges)| within::keep(process, ranges));
    Ok(Some(ranges[0][0].name.clone()))
}

fn ranges_of(Process { file, ranges, .. }: &Process) -> String {
    let examples =
        ranges.iter().map(|range| &range.name).unique_by(|name| steps::family(name)).take(8).join("', '");
    if ranges.is_empty() {
        format!("{file}, which has none: leave it out")
    } else {
        format!("{file}, which has '{examples}'")
    }
}

fn tree(times: impl IntoIterator<Item = RankTime>) -> DevicePop {
    let gpu = |time: RankTime| GpuTimes {
        runtime: 0.0,
        elapsed: time.seconds(),
        useful: time.compute_seconds,
        active: time.busy_seconds,
    };
    pop::device(&times.into_iter().map(gpu).collect_vec())
}

/// What turns a rank's times into the job's.
fn shift(job: &Job, rank: &Rank, clock_offset: f64) -> f64 {
    rank.process.origin - job.ranks[0].process.origin - clock_offset
}

fn summarise(job: &Job) -> Trace {
    let matched = collectives::matched(job);
    let aligned = job.ranks.iter().zip(collectives::clock_offsets(job, &matched)).collect_vec();
    let start =
        aligned.iter().map(|&(rank, offset)| rank.start + shift(job, rank, offset)).fold(f64::MAX, f64::min);
    let end =
        aligned.iter().map(|&(rank, offset)| rank.end + shift(job, rank, offset)).fold(f64::MIN, f64::max);
    let seconds = end - start - job.ranks.iter().map(|rank| rank.paused).fold(f64::MAX, f64::min);
    let traced = |&(Rank { process, time, .. }, clock_offset_seconds): &(&Rank, f64)| TracedRank {
        time: RankTime { idle_seconds: (seconds - time.busy_seconds).max(0.0), ..*time },
        file: process.file.clone(),
        host: process.host.clone(),
        device: process.device.clone(),
        clock_offset_seconds,
    };
    let ranks = aligned.iter().map(traced).collect_vec();
    let step = |members: &Vec<&Step>| {
        let ranks = members.iter().map(|member| member.time).collect_vec();
        let seconds = median(&ranks.iter().map(RankTime::seconds).collect_vec());
        TracedStep { name: members[0].name.clone(), seconds, pop: tree(ranks.iter().copied()), ranks }
    };
    Trace {
        seconds,
        within: None,
        pop: tree(ranks.iter().map(|rank| rank.time)),
        world_size: job.ranks.iter().filter_map(|rank| rank.process.world_size).max(),
        ranks,
        steps: job.steps.iter().map(step).collect(),
        kernels: kernels::summarise(job),
        collectives: collectives::summarise(job, &matched),
        gemms: kernels::gemms(job),
        timelines: Vec::new(),
    }
}

/// The step that shows the cause best, on its rank and on a typical other one. Without a cause, the middle step.
fn timelines(job: &Job, trace: &Trace, cause: Option<&Cause>) -> Vec<TracedTimeline> {
    let members = job.steps[cause.map_or(job.steps.len() / 2, |cause| cause.step)].iter().copied();
    let (mut shown, mut others): (Vec<_>, Vec<_>) =
        members.partition(|step| cause.is_some_and(|cause| cause.rank == step.time.rank));
    let own_time = |step: &Step| step.time.seconds() - step.time.exposed_communication_seconds;
    others.sort_by(|a, b| own_time(a).total_cmp(&own_time(b)));
    shown.extend(others.get(others.len().saturating_sub(1) / 2));
    let shift = |step: &Step| {
        let place = job.ranks.partition_point(|rank| rank.time.rank < step.time.rank);
        shift(job, &job.ranks[place], trace.ranks[place].clock_offset_seconds)
    };
    let start = shown.iter().map(|step| step.start + shift(step)).fold(f64::MAX, f64::min);
    shown.iter().map(|step| kernels::timeline(job, step, shift(step) - start)).collect()
}

/// A gap in the numbers shows a missing rank too.
fn missing_ranks(Trace { ranks, world_size, .. }: &Trace) -> Option<Traced> {
    let present: IdSet = ranks.iter().map(|rank| rank.time.rank).collect();
    let world_size = world_size.unwrap_or(0).max(present.last()? + 1);
    let missing: IdSet = (0..world_size).filter(|rank| !present.contains(rank)).collect();
    (!missing.is_empty()).then_some(Traced::MissingRanks { present: present.len(), world_size, missing })
}
