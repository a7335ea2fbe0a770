//! Why the steps take as long as they do.
//!
//! The ranks of a step wait for each other, so each spends about the same time in it: computing, idle, or in collectives.
//! A rank that holds the others back has more of the first two, and they have more of the last. More compute is a slow
//! rank if the same kernels take longer, and otherwise uneven work. More idle time is a late host. Time in collectives is
//! never held against a rank. The large parts of the step that no such cause explains are what bounds it.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;
use rayon::prelude::*;

use super::{job::Job, kernels::seconds_in, slowdown};
use crate::{
    report::{Cost, Finding, RankTime, Trace, Traced, TracedCollective, some_ranks},
    statistics::lower_median,
    types::kernel_name,
};

/// A rank is slow in a step from this slowdown, and is named if that makes up `SLOW_SHARE` of its compute.
const SLOW: f64 = 1.1;
const SLOW_SHARE: f64 = 0.05;
/// A rank is named if it is late by the first share of any step, or by the second in most of at least `REPEATS` steps.
const LATE_ONCE: f64 = 0.2;
const LATE_OFTEN: f64 = 0.05;
const REPEATS: usize = 3;
/// Work is uneven below this load balance, if that costs `UNEVEN_COST` of the step.
const UNEVEN: f64 = 0.9;
const UNEVEN_COST: f64 = 0.02;
/// Exposed communication, idle time and copies bound a step from this share of it.
const BOUNDING: f64 = 0.2;
const NAME_LETTERS: usize = 60;

pub struct Cause {
    pub finding: Finding,
    cost: Cost,
    /// The step that shows it best, by its place, and the rank that held it back.
    pub step: usize,
    pub rank: usize,
}

/// The seconds by which one rank held back one step.
#[derive(Clone, Copy)]
struct Delay {
    step: usize,
    rank: usize,
    seconds: f64,
}

/// The costliest first.
pub fn find(job: &Job, trace: &Trace) -> Vec<Cause> {
    let mut causes = Vec::from_iter(slow(job, trace).into_iter().chain(late(trace)));
    let named = causes.iter().flat_map(|cause| cause.finding.ranks.iter().copied()).collect();
    causes.extend(uneven(job, trace, &named));
    causes.sort_by(|a, b| b.cost.cost_seconds.total_cmp(&a.cost.cost_seconds));
    causes
}

fn cost(trace: &Trace, cost_seconds: f64) -> Cost {
    Cost { cost_seconds, cost_share: cost_seconds / trace.step_seconds() }
}

/// The longest of the delays, and their cost. Delays in one step run side by side, so only its longest counts.
fn weigh(trace: &Trace, delays: &[Delay]) -> Option<(Delay, Cost)> {
    let mut longest = vec![0.0; trace.steps.len()];
    for delay in delays {
        longest[delay.step] = delay.seconds.max(longest[delay.step]);
    }
    let worst = delays.iter().max_by(|a, b| a.seconds.total_cmp(&b.seconds))?;
    Some((*worst, cost(trace, longest.iter().sum::<f64>() / longest.len() as f64)))
}

/// The cause that the ranks with these delays are named for.
fn blame(trace: &Trace, delays: &[Delay], evidence: impl FnOnce(Delay, Cost) -> Traced) -> Option<Cause> {
    let (worst, cost) = weigh(trace, delays)?;
    let named: BTreeSet<usize> = delays.iter().map(|delay| delay.rank).collect();
    let ranks = trace.ranks.iter().filter(|rank| named.contains(&rank.time.rank)).collect_vec();
    Some(Cause {
        finding: Finding::on_traced(&ranks, evidence(worst, cost)),
        cost,
        step: worst.step,
        rank: worst.rank,
    })
}

fn slow(job: &Job, trace: &Trace) -> Option<Cause> {
    let comparable = slowdown::comparable(job);
    let slowdowns: Vec<_> =
        job.steps.par_iter().map(|members| slowdown::in_step(job, members, &comparable)).collect();
    let mut by_rank: BTreeMap<usize, Vec<_>> = BTreeMap::new();
    for (step, (traced, slowdowns)) in trace.steps.iter().zip(slowdowns).enumerate() {
        for (time, slowdown) in traced.ranks.iter().zip(slowdowns) {
            by_rank.entry(time.rank).or_default().push((step, time.compute_seconds, slowdown));
        }
    }
    let mut delays = Vec::new();
    let mut slowdowns = Vec::new();
    for (rank, steps) in by_rank {
        let slow = steps.iter().filter(|&&(.., slowdown)| slowdown >= SLOW);
        let own = slow.clone().map(|&(step, compute, slowdown)| Delay {
            step,
            rank,
            seconds: compute - compute / slowdown,
        });
        let compute: f64 = steps.iter().map(|&(_, compute, _)| compute).sum();
        if own.clone().map(|delay| delay.seconds).sum::<f64>() > SLOW_SHARE * compute {
            delays.extend(own);
            slowdowns.extend(slow.map(|&(.., slowdown)| slowdown));
        }
    }
    blame(trace, &delays, |_, cost| Traced::Slow { slowdown: lower_median(slowdowns), cost })
}

/// A rank is late by as much as its GPU is idle for longer than the others, provided that they then wait for it in
/// collectives: in that step, or in the next.
fn late(trace: &Trace) -> Option<Cause> {
    let mut by_rank: BTreeMap<usize, Vec<_>> = BTreeMap::new();
    for (step, traced) in trace.steps.iter().enumerate() {
        let usual_idle = lower_median(traced.ranks.iter().map(|time| time.idle_seconds));
        let usual_wait = -lower_median(traced.ranks.iter().map(|time| -time.exposed_communication_seconds));
        for time in &traced.ranks {
            let awaited = usual_wait - time.exposed_communication_seconds;
            by_rank.entry(time.rank).or_default().push((step, time.idle_seconds - usual_idle, awaited));
        }
    }
    let usual_step = lower_median(trace.steps.iter().map(|step| step.seconds));
    let mut delays = Vec::new();
    for (rank, steps) in by_rank {
        let mut own = Vec::new();
        for (place, &(step, idle, awaited)) in steps.iter().enumerate() {
            let awaited_next =
                steps.get(place + 1).map_or(0.0, |&(_, idle, awaited)| (awaited - idle.max(0.0)).max(0.0));
            own.push(Delay { step, rank, seconds: idle.min(awaited + awaited_next) });
        }
        own.retain(|delay| delay.seconds >= LATE_OFTEN * usual_step);
        if own.len() < REPEATS || 2 * own.len() <= steps.len() {
            own.retain(|delay| delay.seconds >= LATE_ONCE * usual_step);
        }
        delays.extend(own);
    }
    blame(trace, &delays, |worst, cost| Traced::Late {
        late_steps: delays.iter().map(|delay| delay.step).unique().count(),
        steps: trace.steps.len(),
        worst_step: trace.steps[worst.step].name.clone(),
        worst_seconds: worst.seconds,
        cost,
    })
}

/// The imbalance among the ranks that are not `named` already. It is taken step by step, since it may move between ranks.
fn uneven(job: &Job, trace: &Trace, named: &BTreeSet<usize>) -> Option<Cause> {
    let mut delays = Vec::new();
    let mut busiest_seconds = 0.0;
    let mut excess: BTreeMap<&str, f64> = BTreeMap::new();
    for (step, members) in job.steps.iter().enumerate() {
        let members = members.iter().filter(|member| !named.contains(&member.time.rank)).collect_vec();
        let Some(busiest) =
            members.iter().max_by(|a, b| a.time.compute_seconds.total_cmp(&b.time.compute_seconds))
        else {
            continue;
        };
        let each = 1.0 / members.len() as f64;
        let mean: f64 = members.iter().map(|member| each * member.time.compute_seconds).sum();
        busiest_seconds += busiest.time.compute_seconds;
        delays.push(Delay { step, rank: busiest.time.rank, seconds: busiest.time.compute_seconds - mean });
        for (member, weight) in members.iter().map(|member| (member, -each)).chain([(busiest, 1.0)]) {
            for (activity, seconds) in seconds_in(job, member) {
                *excess.entry(&job.activities[activity as usize].name).or_default() += weight * seconds;
            }
        }
    }
    let (worst, cost) = weigh(trace, &delays)?;
    let load_balance = 1.0 - delays.iter().map(|delay| delay.seconds).sum::<f64>() / busiest_seconds;
    let (kernel, _) = excess.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?;
    let finding =
        Finding::new(Traced::Uneven { load_balance, kernel: kernel_name(kernel, NAME_LETTERS), cost });
    let matters = load_balance < UNEVEN && cost.cost_share >= UNEVEN_COST;
    matters.then_some(Cause { finding, cost, step: worst.step, rank: worst.rank })
}

/// What else takes up the step, largest first. The waiting that `causes` explain does not count.
pub fn bounds(trace: &Trace, causes: &[Cause]) -> Vec<Finding> {
    let explained: f64 = causes.iter().map(|cause| cause.cost.cost_share).sum();
    let part = |time: fn(&RankTime) -> f64| cost(trace, trace.mean_of(time));
    let exposed = part(|time| time.exposed_communication_seconds);
    let idle = part(|time| time.idle_seconds);
    let copies = part(|time| time.copy_seconds);
    let compute = part(|time| time.compute_seconds);
    let mut parts = vec![(idle, Traced::Idle(idle)), (copies, Traced::Copies(copies))];
    parts.extend(most_exposed(trace).map(|most| (exposed, Traced::Exposed { most, cost: exposed })));
    parts.retain(|(cost, _)| cost.cost_share - explained >= BOUNDING);
    if let Some(longest) = trace.kernels.first()
        && causes.is_empty()
        && parts.iter().all(|(cost, _)| cost.cost_seconds < compute.cost_seconds)
    {
        let kernel = kernel_name(&longest.name, NAME_LETTERS);
        parts.push((compute, Traced::Compute { kernel, kernel_share: longest.share, cost: compute }));
    }
    parts.sort_by(|a, b| b.0.cost_seconds.total_cmp(&a.0.cost_seconds));
    parts.into_iter().map(|(_, evidence)| Finding::new(evidence)).collect()
}

/// The operation and the kind of group in which the ranks spend the most exposed time.
fn most_exposed(trace: &Trace) -> Option<String> {
    let mut kinds: BTreeMap<_, Vec<&TracedCollective>> = BTreeMap::new();
    for row in &trace.collectives {
        kinds.entry((&row.op, &row.group, row.group_size.unwrap_or(row.ranks.len()))).or_default().push(row);
    }
    let exposed = |rows: &[&TracedCollective]| {
        rows.iter().map(|row| row.exposed_seconds * row.ranks.len() as f64).sum::<f64>()
    };
    let ((op, group, size), rows) =
        kinds.into_iter().max_by(|a, b| exposed(&a.1).total_cmp(&exposed(&b.1)))?;
    Some(match group {
        Some(group) => format!("{op} in {group} ({size} ranks)"),
        None if rows.iter().map(|row| &row.ranks).all_equal() => {
            format!("{op} on {}", some_ranks(&rows[0].ranks.iter().copied().collect()))
        }
        None if size > 1 => format!("{op} in groups of {size} ranks"),
        None => op.clone(),
    })
}
