//! Slurm's notation for a list of hosts, such as `nid[001-064,070],login1`.
//!
//! The crates for this expand a list before its size can be checked, so one mistyped range would exhaust the memory.

use std::{collections::BTreeSet, fmt, str::FromStr};

use itertools::Itertools;

const MOST_HOSTS: usize = 100_000;

/// The names that a host list stands for.
#[derive(Clone, Debug, PartialEq)]
pub struct HostList(pub BTreeSet<String>);

impl FromStr for HostList {
    type Err = String;

    /// Items are separated by commas or white space, so the output of `scontrol show hostnames` is a list too.
    fn from_str(text: &str) -> Result<Self, String> {
        let mut in_brackets = false;
        let separates = |character: char| {
            in_brackets = character == '[' || (in_brackets && character != ']');
            !in_brackets && (character == ',' || character.is_whitespace())
        };
        let mut hosts = BTreeSet::new();
        for item in text.trim_start_matches('\u{feff}').split(separates).filter(|item| !item.is_empty()) {
            hosts.extend(expand(item, MOST_HOSTS - hosts.len())?);
        }
        if hosts.is_empty() { Err(malformed(text)) } else { Ok(Self(hosts)) }
    }
}

impl<Name: Into<String>> FromIterator<Name> for HostList {
    fn from_iter<Names: IntoIterator<Item = Name>>(names: Names) -> Self {
        Self(names.into_iter().map(Into::into).collect())
    }
}

/// Folds the names as Slurm does: those that differ only in their last number share a pair of brackets.
impl fmt::Display for HostList {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let names = self.0.iter().map(|name| Numbered::of(name)).sorted().collect_vec();
        let groups = names.chunk_by(|a, b| a.prefix == b.prefix && a.number.is_some());
        let fold = |group: &[Numbered]| match group {
            [one] => format!("{}{}", one.prefix, one.digits),
            _ => format!("{}[{}]", group[0].prefix, ranges(group)),
        };
        write!(out, "{}", groups.map(fold).format(","))
    }
}

/// A host's name, split before the number that ends it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Numbered<'a> {
    prefix: &'a str,
    number: Option<u32>,
    digits: &'a str,
}

impl<'a> Numbered<'a> {
    fn of(name: &'a str) -> Self {
        let (prefix, digits) = name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        match digits.parse() {
            Ok(number) => Self { prefix, number: Some(number), digits },
            Err(_) => Self { prefix: name, number: None, digits: "" },
        }
    }
}

/// As in `009-011,20`. A range's numbers are padded to the width of its first.
fn ranges(group: &[Numbered]) -> String {
    let mut ranges: Vec<[&Numbered; 2]> = Vec::new();
    for name in group {
        let successor = |[first, last]: &[&Numbered; 2]| {
            Some(format!("{:01$}", last.number?.checked_add(1)?, first.digits.len()))
        };
        match ranges.last_mut() {
            Some(range) if successor(range).as_deref() == Some(name.digits) => range[1] = name,
            _ => ranges.push([name, name]),
        }
    }
    ranges.iter().map(|range| range.iter().map(|end| end.digits).dedup().join("-")).join(",")
}

impl HostList {
    /// The list for a sentence: if it would fill over a line, its first hosts and the number of the rest.
    pub fn brief(&self) -> String {
        const LONGEST: usize = 80;
        const FIRST: usize = 6;
        let whole = self.to_string();
        if whole.len() <= LONGEST || self.0.len() <= FIRST {
            return whole;
        }
        format!("{} and {} more", self.0.iter().take(FIRST).collect::<Self>(), self.0.len() - FIRST)
    }
}

fn malformed(text: &str) -> String {
    format!("'{text}' is not a list of hosts: write one like 'nid[0001-0064],login1'")
}

/// The names of one item, of which there may be `room`.
fn expand(item: &str, room: usize) -> Result<Vec<String>, String> {
    let too_many = || format!("the list has over {MOST_HOSTS} hosts: check the ranges in '{item}'");
    let mut names = vec![String::new()];
    let mut rest = item;
    while let Some((prefix, after)) = rest.split_once('[') {
        let (ranges, suffix) = after.split_once(']').ok_or_else(|| malformed(item))?;
        let mut numbers = Vec::new();
        for range in ranges.split(',').map(str::trim) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let width = first.len();
            let ends = first.parse::<u32>().ok().zip(last.parse::<u32>().ok());
            let (first, last) = ends.filter(|(first, last)| first <= last).ok_or_else(|| malformed(item))?;
            if (numbers.len() + (last - first) as usize + 1) * names.len() > room {
                return Err(too_many());
            }
            numbers.extend((first..=last).map(|number| format!("{prefix}{number:0width$}")));
        }
        names = names
            .iter()
            .cartesian_product(&numbers)
            .map(|(name, number)| format!("{name}{number}"))
            .collect();
        rest = suffix;
    }
    for name in &mut names {
        name.push_str(rest);
    }
    match names.len() {
        _ if names[0].contains(']') => Err(malformed(item)),
        count if count > room => Err(too_many()),
        _ => Ok(names),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_folds_as_in_slurm_and_expands_to_the_same_names() {
        for folded in
            ["login,login1,nid[009-011,20]", "n[8-11]", "n[1,03,3,04]", "a.org,r1n[8-9],r2n8", "n99999999999"]
        {
            assert_eq!(folded.parse::<HostList>().unwrap().to_string(), folded);
        }
        assert_eq!(HostList(BTreeSet::new()).to_string(), "");
    }

    #[test]
    fn lists_expand_as_in_slurm_and_bad_ones_name_their_cause() {
        let names = |text: &str| text.parse::<HostList>().map(|list| list.0.iter().join(" "));
        assert_eq!(names("nid[009-011,20],login1").unwrap(), "login1 nid009 nid010 nid011 nid20");
        assert_eq!(names("r[1-2]n[8-9]-ib\r\nx\n").unwrap(), "r1n8-ib r1n9-ib r2n8-ib r2n9-ib x");
        for text in ["", "n[1-", "n[3-1]", "n1]", "n[a]", "n[]"] {
            assert!(names(text).unwrap_err().contains("not a list of hosts"), "{text}");
        }
        assert!(names("n[1-9999][1-9999]").unwrap_err().contains("over 100000"));
    }
}
