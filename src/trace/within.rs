//! Reading only a part of a trace: what some ranges launch, without the time between them.
//!
//! Nothing in a trace tells a wait for data from a benchmark's rest, or a training step from one of the warm-up. So the
//! program marks what counts with ranges named `measured`, or the user names some of its other ranges.

use glob::Pattern;
use itertools::Itertools;

use super::{
    events::{Process, Range},
    steps,
};

const MEASURED: &str = "measured";

/// The ranges to read, in order: those that match `pattern`, or the `measured` ones inside them. There may be none.
pub fn find(process: &Process, pattern: Option<&Pattern>) -> Vec<Range> {
    let launching = |is_chosen: &dyn Fn(&Range) -> bool| {
        let ranges = steps::outermost(process.ranges.iter().filter(|range| is_chosen(range)));
        let launches = process.events.iter().any(|event| holder(&ranges, event.launched).is_some());
        if launches { ranges } else { Vec::new() }
    };
    let Some(pattern) = pattern else { return launching(&|range| range.name == MEASURED) };
    let named = launching(&|range| pattern.matches(&range.name));
    let measured = launching(&|range| range.name == MEASURED && holder(&named, range.start).is_some());
    if measured.is_empty() { named } else { measured }
}

/// The place of the first range that ends after a time.
fn next(ranges: &[Range], time: f64) -> usize {
    ranges.partition_point(|range| range.end <= time)
}

/// The place of the range that is open at a time.
fn holder(ranges: &[Range], time: f64) -> Option<usize> {
    let place = next(ranges, time);
    (ranges.get(place)?.start <= time).then_some(place)
}

/// Drops all that is launched outside the ranges, and notes the pauses between the GPU's turns at them.
pub fn keep(process: &mut Process, ranges: &[Range]) {
    // A host runs ahead of its GPU, which may be at earlier work when a range opens, and at the range's when it closes.
    let mut turns = ranges.iter().map(|range| range.start..range.end).collect_vec();
    let mut first_starts = vec![f64::MAX; ranges.len()];
    for event in &process.events {
        if let Some(place) = holder(ranges, event.launched) {
            first_starts[place] = first_starts[place].min(event.start);
            turns[place].end = turns[place].end.max(event.end);
        } else if let Some(turn) = turns.get_mut(next(ranges, event.launched)) {
            turn.start = turn.start.max(event.end);
        }
    }
    let mut reached = process.ranges.iter().map(|range| range.start).fold(f64::MAX, f64::min);
    for (turn, first_start) in turns.into_iter().zip(first_starts) {
        process.pauses.push(reached..turn.start.min(first_start).max(reached));
        reached = reached.max(turn.start.min(first_start)).max(turn.end);
    }

    process.events.retain(|event| holder(ranges, event.launched).is_some());
    for calls in process.gemms.values_mut() {
        calls.retain(|call| holder(ranges, call.launched).is_some());
    }
    process
        .ranges
        .retain(|other| ranges.get(next(ranges, other.start)).is_some_and(|range| range.start < other.end));
}
