//! The symptoms in a report. Each case is judged by its own noise, and then with the cases related to it.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;

use super::{
    cohort::{self, NOISY_CPU, Observation, Subject, sample_noise},
    outliers::{Bar, Split, middle, robust_deviation, split},
    symptom::{Ailment, Compared, Confidence, Symptom, should_be_steady},
};
use crate::{
    report::{Label, Rank, Record, Report, Spread, case::Judged},
    types::DeviceKind,
};

/// Below this size, a message's rate depends mostly on the software.
const BULK_BYTES: usize = 64 << 10;
/// ln 1.5. Healthy latencies differ by more than rates do, with the number of hops and the distance between cores.
const LATENCY_TOLERANCE: f64 = 0.405;
/// With fewer samples, a median on a CPU is no evidence.
const FEWEST_CPU_SAMPLES: usize = 3;
/// From this many samples, the 95th percentile is more than one hiccup.
const FEWEST_TAIL_SAMPLES: usize = 40;
/// The worst samples of healthy hardware vary more than its medians, so they get this multiple of the tolerance.
const TAIL_TOLERANCES: f64 = 2.5;
/// Among this many, a median that lies this many standard deviations out is beyond any noise of the samples.
const CROWD: usize = 16;
const CROWD_DEVIATIONS: f64 = 10.0;
/// From this many merged runs, a rank's own history shows how steady it is.
const FEWEST_RUNS: usize = 4;

/// What one result says.
pub struct CaseEvidence<'a> {
    /// The result's place in the report.
    pub index: usize,
    pub record: &'a Record,
    /// For each rank or link that has comparable ones, the logarithm of its time over theirs.
    pub excess: HashMap<Subject, f64>,
    pub symptoms: BTreeMap<Subject, Symptom>,
    /// The largest [`sample_noise`] of its cohorts.
    noise: f64,
    /// The logarithm of the tolerance for this case.
    tolerance: f64,
}

pub fn gather(report: &Report, tolerance: f64) -> Vec<CaseEvidence<'_>> {
    let ranks = &report.ranks;
    let eligible = have_own_hardware(ranks);
    let mut cases = Vec::new();
    for (index, record) in report.results.iter().enumerate().filter(|(_, record)| record.is_evidence()) {
        let Some(tolerance) = tolerance_for(record, tolerance.ln_1p()) else { continue };
        let mut case = CaseEvidence {
            index,
            record,
            excess: HashMap::new(),
            symptoms: BTreeMap::new(),
            noise: 0.0,
            tolerance,
        };
        if record.judged() != Judged::Group {
            let cohorts = cohort::cohorts(ranks, record, |rank| eligible[rank]);
            cohorts.iter().filter(|cohort| cohort.len() > 1).for_each(|cohort| case.compare(ranks, cohort));
        }
        cases.push(case);
    }
    strengthen_by_families(&mut cases, tolerance.ln_1p());
    for case in &mut cases {
        case.apply_rechecks(ranks);
        case.compare_runs(ranks, &eligible);
    }
    doubt_the_unsettled(&mut cases);
    cases
}

/// Whether each rank has cores and a GPU to itself. Otherwise its times mean little.
pub fn have_own_hardware(ranks: &[Rank]) -> Vec<bool> {
    let users = ranks.iter().counts_by(|rank| (rank.node(), &rank.device.uuid));
    let has_own_gpu =
        |rank: &Rank| rank.device.uuid.is_none() || users[&(rank.node(), &rank.device.uuid)] == 1;
    ranks.iter().map(|rank| !rank.shares_cores && has_own_gpu(rank)).collect()
}

/// The logarithm of a result's tolerance, from that of the usual one. `None` if its times say nothing about the hardware.
pub fn tolerance_for(record: &Record, tolerance: f64) -> Option<f64> {
    let is_bulk = record.swept_bytes() >= Some(BULK_BYTES);
    match record.judged() {
        // A staged message also crosses two host links, so it does not measure the link between the ranks.
        _ if record.labels.contains(&Label::Staged) => None,
        Judged::Ranks => Some(tolerance),
        Judged::Links if record.work().is_none() => Some(tolerance.max(LATENCY_TOLERANCE)),
        Judged::Links | Judged::PeerCopies { .. } => is_bulk.then_some(tolerance),
        Judged::Group => (is_bulk && record.device == DeviceKind::Cuda).then_some(tolerance),
        Judged::FarMemory => None,
    }
}

fn samples(record: &Record) -> usize {
    record.seconds.map_or(0, |seconds| seconds.samples)
}

impl CaseEvidence<'_> {
    fn on_cpu(&self) -> bool {
        self.record.device == DeviceKind::Cpu
    }

    /// Finds the symptoms among comparable times.
    fn compare(&mut self, ranks: &[Rank], cohort: &[Observation]) {
        let Self { record, tolerance, .. } = *self;
        let by = |part: fn(&Spread) -> f64, bar| {
            split(cohort.iter().map(|member| part(&member.times).ln()), tolerance, bar)
        };
        let [best, median, tail] =
            [|times: &Spread| times.min, |times: &Spread| times.median, |times: &Spread| times.p95]
                .map(|part| Splits { accuse: by(part, Bar::Accuse), recheck: by(part, Bar::Recheck) });

        let has_spreads = cohort.iter().all(|member| member.times.min < member.times.p95);
        let noise = match record.seconds {
            Some(seconds) if !has_spreads => sample_noise(record.device, seconds.into()),
            _ => {
                let healthy =
                    cohort.iter().filter(|member| !median.recheck.is_slow(member.times.median.ln()));
                middle(healthy.map(|member| sample_noise(record.device, member.times)))
            }
        };
        // Many medians that agree closely are better proof of a quiet case than scattered samples are of a noisy one.
        let medians = cohort.iter().map(|member| member.times.median.ln()).collect_vec();
        let noise = if cohort.len() < CROWD {
            noise
        } else {
            noise.min(CROWD_DEVIATIONS * robust_deviation(&medians))
        };
        self.noise = self.noise.max(noise);

        for &Observation { subject, times } in cohort {
            let best = best.standing(times.min);
            let median = median.standing(times.median);
            let tail = tail.standing(times.p95);
            let excess = best.excess.min(median.excess);
            self.excess.insert(subject, excess);
            // A lone peer cannot show how much healthy CPUs differ.
            let peers = best.peers.min(median.peers);
            let limit = match peers {
                _ if !self.on_cpu() => tolerance,
                1 => tolerance.max(NOISY_CPU),
                _ => tolerance.max(noise.min(NOISY_CPU)),
            };
            let open = |ailment, confidence, excess| Symptom {
                subject,
                ailment,
                confidence,
                excess,
                limit,
                is_open: true,
            };
            let symptom = if excess > tolerance && (best.is_odd || median.is_odd) {
                let is_rank = matches!(subject, Subject::Rank(_));
                let is_thin =
                    samples(record) < FEWEST_CPU_SAMPLES || excess <= limit || (is_rank && peers < 3);
                let confidence = match best.is_slow || median.is_slow {
                    true if median.excess > noise && self.on_cpu() && is_thin => Confidence::Doubtful,
                    true if median.excess > noise => Confidence::Strong,
                    _ => Confidence::Faint,
                };
                Symptom {
                    is_open: excess > limit || confidence != Confidence::Faint,
                    ..open(Ailment::Slow, confidence, excess)
                }
            } else if should_be_steady(ranks, record, subject) && (median.is_odd || tail.is_odd) {
                let is_lasting =
                    median.is_slow && median.excess > noise && samples(record) >= FEWEST_CPU_SAMPLES;
                let has_tail = tail.is_slow && tail.excess > noise.max(TAIL_TOLERANCES * tolerance);
                let is_frequent = has_tail && samples(record) >= FEWEST_TAIL_SAMPLES;
                let confidence = match has_tail {
                    _ if (is_lasting || is_frequent) && !self.on_cpu() => Confidence::Strong,
                    true => Confidence::Doubtful,
                    false => Confidence::Faint,
                };
                open(Ailment::Unsteady, confidence, tail.excess.max(median.excess))
            } else {
                continue;
            };
            self.symptoms.insert(subject, symptom);
        }
    }

    /// Settles the symptoms that were measured again. Other repeats are of links to good partners.
    fn apply_rechecks(&mut self, ranks: &[Rank]) {
        let record = self.record;
        let repeats = record.rechecks.iter().filter_map(|recheck| {
            Some((
                Subject::of(&recheck.ranks)?,
                Compared { seconds: recheck.seconds, reference: recheck.reference? },
            ))
        });
        for (subject, repeats) in repeats.into_group_map() {
            let least = repeats.iter().map(|repeat| (repeat.seconds.min / repeat.reference.min).ln());
            let least = least.fold(f64::INFINITY, f64::min);
            let Some(symptom) = self.symptoms.get_mut(&subject) else {
                self.excess.entry(subject).or_insert(least);
                continue;
            };
            symptom.settle(&repeats, record.device, should_be_steady(ranks, record, subject));
            if !symptom.is_open && symptom.confidence <= Confidence::Cleared {
                self.excess.insert(subject, least.min(0.0));
            }
        }
    }

    /// Finds the ranks and links that were slower than their own usual time in some of the merged runs.
    fn compare_runs(&mut self, ranks: &[Rank], eligible: &[bool]) {
        let record = self.record;
        if record.earlier.is_empty() {
            return;
        }
        let latest: HashMap<Subject, f64> = cohort::observations(ranks, record)
            .iter()
            .map(|seen| (seen.subject, seen.times.median))
            .collect();
        let on_node = ranks.iter().counts_by(Rank::node);
        let noise = record.seconds.map_or(0.0, |seconds| sample_noise(record.device, seconds.into()));
        let mut found = Vec::new();
        for earlier in &record.earlier {
            let Some(subject) = Subject::of(&earlier.ranks) else { continue };
            // A group's time is evidence against a host only if the group lies inside it.
            let is_own = record.judged() != Judged::Group
                || record.rank_count <= on_node[ranks[earlier.ranks[0]].node()];
            let times =
                earlier.seconds.iter().chain(latest.get(&subject)).map(|time| time.ln()).collect_vec();
            let is_eligible = earlier.ranks.iter().all(|&rank| eligible[rank]);
            if !is_own
                || !is_eligible
                || times.len() < FEWEST_RUNS
                || !should_be_steady(ranks, record, subject)
            {
                continue;
            }
            let usual = middle(times.iter().copied());
            let faster = times.iter().copied().filter(|&time| time <= usual + self.tolerance).collect_vec();
            let limit = self.tolerance.max(noise).max(5.0 * robust_deviation(&faster));
            let slow = times.iter().map(|time| time - usual).filter(|&excess| excess > limit).collect_vec();
            let confidence = match slow.len() {
                0 => continue,
                1 => Confidence::Doubtful,
                _ => Confidence::Confirmed,
            };
            let excess = slow.into_iter().fold(0.0, f64::max);
            found.push(Symptom {
                subject,
                ailment: Ailment::Unsteady,
                confidence,
                excess,
                limit,
                is_open: false,
            });
        }
        // What happens to most hosts at once is no one host's fault.
        let affected = found.iter().map(|symptom| ranks[symptom.subject.ranks()[0]].node()).unique().count();
        if on_node.len() < 3 || 2 * affected <= on_node.len() {
            for symptom in found {
                let known = self.symptoms.entry(symptom.subject).or_insert(symptom);
                *known = if known.confidence >= Confidence::Strong { *known } else { symptom };
            }
        }
    }

    /// Whether a rank or link was compared with others in this case, and kept up with them.
    pub fn is_normal(&self, subject: Subject) -> bool {
        self.excess.get(&subject).is_some_and(|&excess| excess <= self.tolerance)
            && self.symptoms.get(&subject).is_none_or(|symptom| symptom.confidence <= Confidence::Cleared)
    }
}

/// One statistic of a cohort, split at both bars.
struct Splits {
    accuse: Split,
    recheck: Split,
}

/// Where one time stands in its cohort.
struct Standing {
    excess: f64,
    /// Whether it is past the bar for accusing.
    is_slow: bool,
    /// Whether it is past the bar for measuring again.
    is_odd: bool,
    /// The healthy times that it is compared with.
    peers: usize,
}

impl Splits {
    fn standing(&self, seconds: f64) -> Standing {
        let value = seconds.ln();
        let is_slow = self.accuse.is_slow(value);
        let is_odd = self.recheck.is_slow(value);
        let split = if is_odd && !is_slow { self.recheck } else { self.accuse };
        Standing { excess: value - split.reference, is_slow, is_odd: is_odd || is_slow, peers: split.healthy }
    }
}

/// A rank that is slow throughout related cases is slow, even if no case alone is beyond its noise.
///
/// All cases on a CPU are one family, since those of one benchmark run in the same moments and share their noise.
fn strengthen_by_families(cases: &mut [CaseEvidence], tolerance: f64) {
    let alone = cases.iter_mut().filter(|case| {
        case.record.judged() == Judged::Ranks
            && (!case.on_cpu() || samples(case.record) >= FEWEST_CPU_SAMPLES)
    });
    let families = alone.into_group_map_by(|case| (!case.on_cpu()).then(|| cohort::family(case.record)));
    for (name, mut family) in families {
        let on_cpu = name.is_none();
        let excesses =
            family.iter().flat_map(|case| &case.excess).map(|(&subject, &excess)| (subject, excess));
        let typical =
            excesses.into_group_map().into_iter().map(|(subject, all)| (subject, middle(all))).collect_vec();
        if typical.is_empty() || (!on_cpu && family.len() < 3) {
            continue;
        }
        let split = split(typical.iter().map(|&(_, excess)| excess), tolerance, Bar::Accuse);
        let noise = middle(family.iter().map(|case| case.noise)) / (family.len() as f64).sqrt();
        let limit = if on_cpu && split.healthy == 1 { tolerance.max(NOISY_CPU) } else { tolerance };
        let is_slow = |excess: f64| split.is_slow(excess) && excess - split.reference > limit.max(noise);
        for (subject, _) in typical.into_iter().filter(|&(_, excess)| is_slow(excess)) {
            for case in &mut family {
                let Some(&excess) = case.excess.get(&subject).filter(|&&excess| excess > limit) else {
                    continue;
                };
                let limit = case.symptoms.get(&subject).map_or(limit, |symptom| symptom.limit);
                let symptom = Symptom {
                    subject,
                    ailment: Ailment::Slow,
                    confidence: Confidence::Strong,
                    excess,
                    limit,
                    is_open: true,
                };
                case.symptoms.insert(subject, symptom);
            }
        }
    }
}

/// A live run cannot repeat everything. Where all that it did repeat of a rank was cleared, the rest is in doubt.
fn doubt_the_unsettled(cases: &mut [CaseEvidence]) {
    let ranks_with = |confidence| -> HashSet<usize> {
        let symptoms = cases.iter().flat_map(|case| case.symptoms.values());
        symptoms
            .filter(|symptom| symptom.confidence == confidence)
            .flat_map(|symptom| symptom.subject.ranks())
            .copied()
            .collect()
    };
    let cleared = &ranks_with(Confidence::Cleared) - &ranks_with(Confidence::Confirmed);
    for symptom in cases.iter_mut().flat_map(|case| case.symptoms.values_mut()) {
        if symptom.confidence == Confidence::Strong
            && symptom.subject.ranks().iter().all(|rank| cleared.contains(rank))
        {
            symptom.confidence = Confidence::Doubtful;
        }
    }
}
