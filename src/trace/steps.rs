//! Which of a process's ranges are its training steps.

use glob::Pattern;
use itertools::Itertools;

use super::events::{Process, Range};

/// The steps in order: the ranges that match `pattern`, or else the likeliest family of ranges. There may be none.
pub fn find(process: &Process, pattern: Option<&Pattern>) -> Vec<Range> {
    if let Some(pattern) = pattern {
        return outermost(process.ranges.iter().filter(|range| pattern.matches(&range.name)));
    }
    let launches = process.events.iter().map(|event| event.launched).sorted_by(f64::total_cmp).collect_vec();
    let before = |time: f64| launches.partition_point(|&launch| launch < time);
    let mut best = None;
    for (family, ranges) in process.ranges.iter().into_group_map_by(|range| family(&range.name)) {
        let steps = outermost(ranges);
        let held: usize = steps.iter().map(|step| before(step.end) - before(step.start)).sum();
        let is_profilers = family.starts_with("ProfilerStep");
        let is_named_so = ["step", "iter"].iter().any(|word| family.to_lowercase().contains(word));
        // Any two of these signs will do.
        let signs = [is_named_so, steps.len() > 1, 2 * held > launches.len()];
        if held > 0 && (is_profilers || signs.iter().filter(|&&sign| sign).count() > 1) {
            let merit = (is_profilers, signs, held, family);
            if best.as_ref().is_none_or(|(most, _)| merit > *most) {
                best = Some((merit, steps));
            }
        }
    }
    best.map(|(_, steps)| steps).unwrap_or_default()
}

/// A range's name without its numbers.
pub fn family(name: &str) -> String {
    name.replace(|letter: char| letter.is_ascii_digit() || letter == '-', "")
}

/// The ranges in order, without those that begin inside another.
pub fn outermost<'a>(ranges: impl IntoIterator<Item = &'a Range>) -> Vec<Range> {
    let mut kept: Vec<Range> = Vec::new();
    for range in
        ranges.into_iter().sorted_by(|a, b| a.start.total_cmp(&b.start).then(b.end.total_cmp(&a.end)))
    {
        // Rounding can make a range begin just before the previous one ends.
        if kept.last().is_none_or(|last| range.start.midpoint(range.end) > last.end) {
            kept.push(range.clone());
        }
    }
    kept
}

/// What the ranks know each step by: the number in its name if those rise, and otherwise its place.
pub fn numbers(steps: &[Range]) -> Vec<usize> {
    let named: Option<Vec<usize>> = steps.iter().map(|step| last_number(&step.name)).collect();
    named.filter(|numbers| numbers.is_sorted_by(|a, b| a < b)).unwrap_or_else(|| (0..steps.len()).collect())
}

pub fn last_number(text: &str) -> Option<usize> {
    text.rsplit(|letter: char| !letter.is_ascii_digit()).find(|digits| !digits.is_empty())?.parse().ok()
}
