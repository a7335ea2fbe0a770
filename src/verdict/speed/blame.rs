//! From the table's slow rows to findings. Each part gets one, about its gravest evidence.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use itertools::Itertools;

use super::{Row, Table, links, table::Slow};
use crate::report::{Finding, Grade, HostStatus, Part, Reference, Speed, Unjudged};

/// Why a host is faulty. The references are asked in turn, and a rank that one of them accuses needs no further finding:
/// it also explains why its links and its groups are slow.
pub fn findings(table: &Table) -> Vec<Finding> {
    let (under_floor, others): (Vec<Slow>, Vec<Slow>) =
        slow_rows(table).into_iter().partition(|slow| slow.reference == Reference::Hardware);
    let (cliffs, others): (Vec<Slow>, Vec<Slow>) =
        others.into_iter().partition(|slow| slow.reference == Reference::Subgroups);
    let (fleet_wide, others): (Vec<Slow>, Vec<Slow>) =
        others.into_iter().partition(|slow| slow.check.grade == Grade::ADVICE);
    let mut blame = Blame { table, findings: Vec::new(), accused: BTreeSet::new() };

    blame.each_part(&others, |row| row.ranks.len() == 1);
    blame.floors(&under_floor, |row| row.ranks.len() == 1);
    blame.add(links::explain(table, &others, blame.accused.clone()));
    blame.floors(&under_floor, |row| row.part == Part::PeerLink);
    blame.cliffs(&cliffs);
    blame.each_part(&others, |row| row.part == Part::Group);
    blame.floors(&under_floor, |row| matches!(row.part, Part::Group | Part::Nic));
    blame
        .findings
        .extend(fleet_wide.first().map(|worst| Finding::new(Speed::AllSlower { worst: worst.slowness() })));
    blame.findings
}

/// Every check that a finding may tell of, the strongest and slowest first.
fn slow_rows<'a>(table: &'a Table) -> Vec<Slow<'a>> {
    let mut slow = Vec::new();
    for case in &table.cases {
        for row in &case.rows {
            for (reference, check) in row.references().filter(|(_, check)| check.is_reported()) {
                slow.push(Slow { case, row, reference, check });
            }
        }
    }
    slow.sort_by(|a, b| b.strength().cmp(&a.strength()).then(b.check.ratio().total_cmp(&a.check.ratio())));
    slow
}

struct Blame<'a> {
    table: &'a Table<'a>,
    findings: Vec<Finding>,
    /// The ranks that the findings so far have made faulty.
    accused: BTreeSet<usize>,
}

impl<'a> Blame<'a> {
    fn add(&mut self, findings: Vec<Finding>) {
        for finding in findings {
            if finding.status == HostStatus::Faulty {
                self.accused.extend(&finding.ranks);
            }
            self.findings.push(finding);
        }
    }

    fn unexplained(&self, all: &[Slow<'a>], is_chosen: fn(&Row) -> bool) -> Vec<Slow<'a>> {
        let is_explained = |row: &Row| row.ranks.iter().any(|rank| self.accused.contains(rank));
        all.iter().filter(|slow| is_chosen(slow.row) && !is_explained(slow.row)).copied().collect()
    }

    /// A finding for each rank or group that is slower than its peers or its past. The work in which it is normal helps
    /// to find the cause.
    fn each_part(&mut self, all: &[Slow<'a>], is_chosen: fn(&Row) -> bool) {
        let ranks = self.table.ranks;
        let by_part = self.unexplained(all, is_chosen).into_iter().into_group_map_by(|slow| &slow.row.ranks);
        let normal = self
            .table
            .evidence()
            .filter(|(case, row)| by_part.contains_key(&row.ranks) && case.is_normal(row));
        let normal = normal.map(|(case, row)| (&row.ranks, case.record)).into_group_map();
        // A small group comes before the larger ones that it explains.
        for (&members, slow) in by_part.iter().sorted_by_key(|(members, _)| (members.len(), *members)) {
            let spans_hosts = slow[0].row.hosts(ranks) > 1;
            if members.iter().any(|rank| self.accused.contains(rank))
                || (spans_hosts && self.has_suspects(members))
            {
                continue;
            }
            let mut worst = slow[0].slowness();
            if spans_hosts {
                worst.grade = worst.grade.min(Grade::SUSPECT);
            }
            let is_sure = worst.grade >= Grade::SUSPECT;
            let sure = slow.iter().filter(|other| is_sure && other.check.grade >= Grade::SUSPECT);
            let also_slow = sure.map(|other| other.case.record.topic()).unique().skip(1).collect_vec();
            let normal = normal.get(members).into_iter().flatten().map(|record| record.topic()).unique();
            let normal =
                normal.filter(|work| is_sure && *work != worst.work && !also_slow.contains(work)).collect();
            self.add(vec![Finding::on_ranks(
                ranks,
                members.clone(),
                Speed::Slow { worst, also_slow, normal },
            )]);
        }
    }

    /// Whether a suspect link or group lies inside `group`. One slow cable would otherwise make ever wider groups suspect,
    /// up to half of the job.
    fn has_suspects(&self, group: &[usize]) -> bool {
        let group: HashSet<&usize> = group.iter().collect();
        let mut suspects = self.findings.iter().filter(|finding| finding.grade() == Grade::SUSPECT);
        suspects.any(|finding| {
            matches!(finding.part, Part::Nic | Part::Group)
                && finding.ranks.iter().all(|rank| group.contains(rank))
        })
    }

    /// One finding for each size at which groups are slow while the narrower ones inside them are not. It names their
    /// ranks, unless all groups of that size are slow.
    ///
    /// A large job nearly always has an accused rank. That explains nothing here if its narrower group has been timed.
    fn cliffs(&mut self, all: &[Slow]) {
        let ranks = self.table.ranks;
        let is_explained = |slow: &&Slow| {
            let mut untried = slow.row.subgroups.iter().flat_map(|subgroups| &subgroups.untried);
            untried.any(|rank| self.accused.contains(rank))
        };
        let by_size = all
            .iter()
            .filter(|slow| !is_explained(slow))
            .into_group_map_by(|slow| slow.case.record.rank_count);
        for (size, mut alike) in by_size.into_iter().sorted_by_key(|(size, _)| *size) {
            let first = *alike[0];
            let Slow { case, row, .. } = first;
            alike.retain(|slow| slow.case.index == case.index && slow.check.grade == first.check.grade);
            let Some((subgroups, rate)) =
                row.subgroups.as_ref().zip(case.record.bus_rate_at(row.times.median))
            else {
                continue;
            };
            let is_everywhere = alike.len() == case.rows.len();
            let mut worst = first.slowness();
            if is_everywhere && first.check.is_slow() {
                worst.grade = Grade::ADVICE;
            }
            let evidence = Speed::Cliff {
                worst,
                group_ranks: size,
                group_hosts: row.hosts(ranks),
                slow_groups: alike.len(),
                groups: case.rows.len(),
                rate,
                subgroup_ranks: subgroups.ranks,
                subgroup_rate: subgroups.rate,
            };
            let these = alike.iter().flat_map(|slow| &slow.row.ranks).copied().sorted().collect();
            self.findings.push(if is_everywhere {
                Finding::new(evidence)
            } else {
                Finding::on_ranks(ranks, these, evidence)
            });
        }
    }

    /// One finding for all parts of one kind that are under a floor in one benchmark.
    fn floors(&mut self, all: &[Slow<'a>], is_chosen: fn(&Row) -> bool) {
        let key = |slow: &Slow| (slow.row.part, slow.case.record.benchmark(), slow.check.grade);
        let alike = self.unexplained(all, is_chosen).into_iter().into_group_map_by(key);
        let findings = alike
            .into_iter()
            .sorted_by_key(|(key, _)| *key)
            .filter_map(|(_, alike)| self.under_floor(&alike));
        self.add(findings.collect());
    }

    fn under_floor(&self, alike: &[Slow]) -> Option<Finding> {
        // Rates across hosts are no one host's, and count only if most of a case's rows fall short.
        let spans_hosts = alike[0].row.hosts(self.table.ranks) > 1;
        let worst = if spans_hosts {
            let by_case = alike.iter().into_group_map_by(|slow| slow.case.index).into_values();
            let medians = by_case.filter_map(|short| short.get(short[0].case.rows.len() / 2).copied());
            medians.max_by(|a, b| a.check.excess.total_cmp(&b.check.excess))?
        } else {
            &alike[0]
        };
        let record = worst.case.record;
        let floor = record.rate_at(worst.check.reference)?;
        let evidence = Speed::UnderFloor {
            worst: worst.slowness(),
            rate: floor / worst.check.ratio(),
            floor,
            is_arithmetic: record.metrics.flops_per_second.is_some(),
            source: worst.row.floor?.1.to_owned(),
        };
        let these = alike.iter().flat_map(|slow| &slow.row.ranks).copied().sorted().dedup().collect();
        Some(if spans_hosts {
            Finding::new(evidence)
        } else {
            Finding::on_ranks(self.table.ranks, these, evidence)
        })
    }
}

/// The parts that were timed, and have no reference in any case.
pub fn unjudged(table: &Table) -> Vec<Unjudged> {
    let mut has_reference: BTreeMap<Part, Vec<Option<bool>>> = BTreeMap::new();
    for row in table
        .cases
        .iter()
        .flat_map(|case| &case.rows)
        .filter(|row| row.part != Part::Group || row.ranks.len() > 1)
    {
        let of_ranks = has_reference.entry(row.part).or_insert_with(|| vec![None; table.ranks.len()]);
        let is_judged = row.floor.is_some() || (row.is_evidence && row.checks().next().is_some());
        for &rank in &row.ranks {
            of_ranks[rank] = of_ranks[rank].max(Some(is_judged));
        }
    }
    let parts = has_reference.into_iter().map(|(part, of_ranks)| Unjudged {
        part,
        ranks: of_ranks.iter().filter(|&&is_judged| is_judged == Some(false)).count(),
    });
    parts.filter(|unjudged| unjudged.ranks > 0).collect()
}
