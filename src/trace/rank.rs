//! One rank's events, cut into steps, and where its time went.

use std::{mem, ops};

use itertools::Itertools;

use super::{
    events::{Activity, Event, Process, Range},
    steps,
};
use crate::report::{RankTime, Work};

pub struct Rank {
    /// Its events have moved to `steps` and `outside`.
    pub process: Process,
    /// From its first event's start to its last one's end.
    pub start: f64,
    pub end: f64,
    /// The part of that in its process's pauses, which `time` leaves out.
    pub paused: f64,
    pub time: RankTime,
    pub steps: Vec<Step>,
    /// The events that were launched before the first step or after the last.
    pub outside: Vec<Event>,
}

/// One step on one rank.
pub struct Step {
    pub number: usize,
    pub name: String,
    pub start: f64,
    pub time: RankTime,
    /// Those that it launched, in the order of their starts.
    pub events: Vec<Event>,
}

/// The times at which at least one of some events ran.
struct Cover {
    /// Each stretch's start and end, and the length of all before it.
    stretches: Vec<(f64, f64, f64)>,
}

impl Cover {
    /// The events are in the order of their starts.
    fn of<'a>(events: impl Iterator<Item = &'a Event>) -> Self {
        Self::new(events.map(|event| event.start..event.end))
    }

    fn new(times: impl Iterator<Item = ops::Range<f64>>) -> Self {
        let mut stretches: Vec<(f64, f64, f64)> = Vec::new();
        for event in times {
            match stretches.last_mut() {
                Some((_, end, _)) if event.start <= *end => *end = end.max(event.end),
                Some(&mut (start, end, before)) => {
                    stretches.push((event.start, event.end, before + end - start))
                }
                None => stretches.push((event.start, event.end, 0.0)),
            }
        }
        Self { stretches }
    }

    fn between(&self, start: f64, end: f64) -> f64 {
        let until = |time: f64| {
            let begun = &self.stretches[..self.stretches.partition_point(|&(start, ..)| start < time)];
            begun.last().map_or(0.0, |&(start, end, before)| before + end.min(time) - start)
        };
        (until(end) - until(start)).max(0.0)
    }
}

impl Rank {
    /// Without `ranges`, the whole trace is one step.
    pub fn new(mut process: Process, ranges: &[Range], activities: &[Activity]) -> Self {
        let work = |event: &Event| activities[event.activity as usize].work;
        let mut events = mem::take(&mut process.events);
        events.sort_by(|a, b| a.start.total_cmp(&b.start));
        let cover = |kinds: &[Work]| Cover::of(events.iter().filter(|event| kinds.contains(&work(event))));
        let compute = cover(&[Work::Compute]);
        let communication = cover(&[Work::Communication]);
        let kernels = cover(&[Work::Compute, Work::Communication]);
        let all = Cover::of(events.iter());
        let pauses = Cover::new(process.pauses.iter().cloned());
        let time = |start: f64, end: f64| {
            let [compute, communication, kernels, all] =
                [&compute, &communication, &kernels, &all].map(|cover| cover.between(start, end));
            RankTime {
                rank: process.rank.unwrap_or_default(),
                compute_seconds: compute,
                communication_seconds: communication,
                exposed_communication_seconds: (kernels - compute).max(0.0),
                copy_seconds: (all - kernels).max(0.0),
                busy_seconds: all,
                idle_seconds: (end - start - pauses.between(start, end) - all).max(0.0),
            }
        };
        let start = events[0].start;
        let end = events.iter().map(|event| event.end).fold(start, f64::max);
        for event in events.iter_mut().filter(|event| event.seconds() > 0.0) {
            let other = if work(event) == Work::Communication { &compute } else { &communication };
            event.overlapped = (other.between(event.start, event.end) / event.seconds()).min(1.0) as f32;
        }

        let whole = [Range { name: "the whole trace".to_owned(), start, end }];
        let (by_step, outside) =
            if ranges.is_empty() { (vec![events], Vec::new()) } else { split(events, ranges) };
        let ranges = if ranges.is_empty() { &whole } else { ranges };
        // A host runs ahead of its GPU, which may still be at earlier work when the first step is launched.
        let earlier = outside.iter().filter(|event| event.launched < ranges[0].start);
        let mut reached = earlier.map(|event| event.end).fold(ranges[0].start, f64::max);
        let mut steps = Vec::new();
        for ((range, number), events) in ranges.iter().zip(steps::numbers(ranges)).zip(by_step) {
            // A step's last copy may be the next step's input, after the wait for it.
            let ends = events.iter().filter(|event| work(event) != Work::Copy).map(|event| event.end);
            let end = ends.fold(reached, f64::max);
            if end > reached {
                steps.push(Step {
                    number,
                    name: range.name.clone(),
                    start: reached + pauses.between(reached, events[0].start),
                    time: time(reached, end),
                    events,
                });
                reached = end;
            }
        }
        Self {
            start,
            end,
            paused: pauses.between(start, end),
            time: time(start, end),
            steps,
            outside,
            process,
        }
    }

    pub fn events(&self) -> impl Iterator<Item = &Event> {
        self.steps.iter().flat_map(|step| &step.events).chain(&self.outside)
    }
}

/// The events that each range launched, and the others. What is launched between two ranges belongs to the second.
fn split(events: Vec<Event>, ranges: &[Range]) -> (Vec<Vec<Event>>, Vec<Event>) {
    let mut by_step = ranges.iter().map(|_| Vec::new()).collect_vec();
    let mut outside = Vec::new();
    for event in events {
        match by_step.get_mut(ranges.partition_point(|range| range.end <= event.launched)) {
            Some(step) if event.launched >= ranges[0].start => step.push(event),
            _ => outside.push(event),
        }
    }
    for step in &mut by_step {
        step.shrink_to_fit();
    }
    (by_step, outside)
}
