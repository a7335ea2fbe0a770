//! Phrases that several topics and exports share.

use std::{cmp::Reverse, fmt::Display};

use itertools::Itertools;

use crate::{
    report::{Label, Record, Report, case::CollectiveCase},
    types::{
        one_line,
        units::{Quantity, percent, seconds},
    },
};

/// As in `4 x NVIDIA GH200`. Ranks that share a GPU or a host's CPU count it once.
pub fn devices(report: &Report) -> Option<String> {
    let distinct = report.ranks.iter().unique_by(|rank| (rank.node(), &rank.device.uuid, &rank.device.name));
    let models = distinct.counts_by(|rank| &rank.device.name);
    let by_count = models.into_iter().sorted_by_key(|&(name, count)| (Reverse(count), name));
    let describe =
        |(name, count): (&String, usize)| if count > 1 { format!("{count} x {name}") } else { name.clone() };
    (!report.ranks.is_empty()).then(|| by_count.map(describe).join(", "))
}

pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Keeps the first `most` items. If there were others, returns a phrase such as `and 3 more`.
pub fn cut<T>(items: &mut Vec<T>, most: usize) -> Option<String> {
    let more = items.len().saturating_sub(most);
    items.truncate(most);
    (more > 0).then(|| format!("and {more} more"))
}

/// As in `n1, n2 and 3 more`.
pub fn first_few(names: impl IntoIterator<Item = impl Display>, most: usize) -> String {
    let mut names = names.into_iter().collect_vec();
    let more = cut(&mut names, most);
    [names.iter().join(", ")].into_iter().chain(more).join(" ")
}

/// `text` on one line, with its middle left out if it has over `most` characters.
pub fn shorten(text: &str, most: usize) -> String {
    let letters = one_line(text).chars().collect_vec();
    if letters.len() <= most {
        return letters.into_iter().collect();
    }
    let head = &letters[..most / 2 - 1];
    let tail = &letters[letters.len() - most.div_ceil(2)..];
    head.iter().chain(&['…']).chain(tail).collect()
}

/// A name, then any labels in brackets.
pub fn bracketed(name: impl Display, labels: impl IntoIterator<Item = impl Display>) -> String {
    let labels = labels.into_iter().join(", ");
    if labels.is_empty() { name.to_string() } else { format!("{name} [{labels}]") }
}

/// A name with the labels that any of its records has.
pub fn labelled(name: impl Display, records: &[&Record]) -> String {
    bracketed(name, records.iter().flat_map(|record| &record.labels).sorted().dedup())
}

/// The labels that every result has, which are printed once, in the headline. A drill always has its label there.
pub fn common_labels(report: &Report) -> Vec<Label> {
    let measured = report.results.iter().filter(|record| record.seconds.is_some());
    let mut common = measured.map(|record| record.labels.clone()).reduce(|a, b| &a & &b).unwrap_or_default();
    if report.is_drill() {
        common.insert(Label::Injected);
    }
    common.into_iter().collect()
}

/// The labels that the headline does not have.
pub fn other_labels<'a>(labels: impl IntoIterator<Item = &'a Label>, common: &[Label]) -> Vec<String> {
    labels.into_iter().filter(|label| !common.contains(label)).map(ToString::to_string).collect()
}

/// What tells a case from its benchmark's others, in a few words.
pub fn describe(record: &Record) -> String {
    record.case.definition().summary(record.scope()).join(" ")
}

/// A case's rate, unless it is quoted by its time.
pub fn quoted_rate(record: &Record) -> Option<f64> {
    record.rate().filter(|_| !record.case.of().is_some_and(CollectiveCase::is_latency))
}

/// What a result's rate counts.
pub fn rate_quantity(record: &Record) -> Quantity {
    if record.metrics.flops_per_second.is_some() { Quantity::FlopRate } else { Quantity::ByteRate }
}

/// What resting the pointer on a result shows.
pub fn hover(record: &Record) -> String {
    let figures = [
        quoted_rate(record).map(|rate| record.format_rate(rate)),
        record.metrics.share_of_peak.map(|share| format!("{} of peak", percent(share))),
        record.seconds.map(|time| seconds(time.median)),
    ];
    format!("{}\n{}", labelled(&record.name, &[record]), figures.iter().flatten().join(", "))
}

/// Tells descriptions apart: the words that they all share, and each one's other words.
pub struct Contrast {
    pub shared: String,
    pub own: Vec<String>,
}

impl Contrast {
    pub fn of(descriptions: impl IntoIterator<Item = Vec<String>>) -> Self {
        let descriptions = descriptions.into_iter().collect_vec();
        let is_shared = |word: &&String| descriptions.iter().all(|words| words.contains(word));
        let own = |words: &Vec<String>| words.iter().filter(|word| !is_shared(word)).join(", ");
        Self {
            shared: descriptions.first().into_iter().flatten().filter(is_shared).join(", "),
            own: descriptions.iter().map(own).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_name_keeps_both_ends() {
        assert_eq!(shorten("rack-12-chassis-4-node-007", 12), "rack-…de-007");
    }
}
