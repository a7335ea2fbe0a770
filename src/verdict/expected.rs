//! Rates that are below a published figure, or far below the device's derived peak.

use std::collections::BTreeSet;

use itertools::Itertools;

use super::speed::{
    Ailment, Confidence, Observation, Subject, observations, recheck::Repeat, repeats_to_confirm, sentence,
};
use crate::{
    import::expected::Expected,
    report::{
        BenchmarkName, Case, DeviceInfo, Finding, FindingCode, Grade, Label, Part, Rank, Record, Report,
        Speed, Spread, Status,
        case::{GemmCase, Judged},
    },
    types::{DeviceKind, Kernel, Memory, units::percent},
};

/// A card on its power cap still reaches over this share of its peak in a large GEMM.
const GEMM_FLOOR: f64 = 0.4;
const STREAM_FLOOR: f64 = 0.7;
/// The models whose arithmetic peak follows from their SMs and clock. An H20 has the same SMs and a quarter of the rate.
const FULL_RATE_MODELS: [&str; 5] = ["A100", "A800", "H100", "H200", "GH200"];

impl Default for Expected {
    fn default() -> Self {
        Self::parse(include_bytes!("expected.csv").as_slice()).expect("the built-in table is tested")
    }
}

/// The share of its peak that a healthy device reaches in this case, if the case is large and regular enough to say.
fn floor_of_peak(record: &Record, device: &DeviceInfo) -> Option<f64> {
    let words = || device.name.split([' ', '-']);
    match &record.case {
        // A slice of a GPU reports the memory bus of the whole.
        _ if words().any(|word| word == "MIG") => None,
        Case::Gemm(GemmCase { kernel: Kernel::Best | Kernel::Cublas, shape, .. }) => {
            let is_large = [shape.m, shape.n, shape.k].iter().all(|side| *side >= 4096 && side % 64 == 0);
            (is_large && words().any(|word| FULL_RATE_MODELS.contains(&word))).then_some(GEMM_FLOOR)
        }
        Case::Stream(stream) => {
            (stream.memory == Memory::Device && stream.bytes >= 1 << 30).then_some(STREAM_FLOOR)
        }
        _ => None,
    }
}

/// Whether a result's rate can be held to an expected one. Only messages may fit the cache, as in OSU's method.
pub fn is_comparable(record: &Record) -> bool {
    let harmless = |label: &Label| {
        matches!(label, Label::Injected | Label::ScriptedClock)
            || (*label == Label::CacheResident && !record.pairs.is_empty())
    };
    record.status == Status::Passed && record.labels.iter().all(harmless)
}

/// A rate that is too low.
struct Shortfall<'a> {
    /// The result's place in the report.
    index: usize,
    record: &'a Record,
    /// The rank or link at fault. A rate that depends on several hosts is no one host's.
    subject: Option<Subject>,
    rate: f64,
    reference: f64,
    source: &'a str,
    /// How often the rank or link was measured again in this case.
    repeats: usize,
    confidence: Confidence,
}

impl Shortfall<'_> {
    fn ranks(&self) -> &[usize] {
        self.subject.as_ref().map_or(&[], Subject::ranks)
    }

    fn share(&self) -> f64 {
        self.rate / self.reference
    }
}

fn shortfalls_in<'a>(report: &'a Report, index: usize, table: &'a Expected) -> Vec<Shortfall<'a>> {
    let ranks = &report.ranks;
    let record = &report.results[index];
    let rows = table.rows.iter().filter(|row| row.case.matches(&record.name)).collect_vec();
    let rechecks = record.rechecks.iter().into_group_map_by(|recheck| &recheck.ranks[..]);
    // Other programs disturb a CPU for whole cases, and noise only adds time.
    let rate_of = |times: Spread| {
        record.rate_at(if record.device == DeviceKind::Cpu { times.min } else { times.median })
    };
    let shortfall = |seen: Observation| {
        let own = seen.subject.ranks();
        let Rank { device, threads, .. } = &ranks[own[0]];
        let threads = record.resolved.threads.unwrap_or(*threads);
        let published = rows
            .iter()
            .filter(|row| row.device.matches(&device.name) && row.threads <= Some(threads))
            .map(|row| (row.published, row.floor, row.source.as_str()));
        let peak = record.case.definition().peak(device);
        let derived =
            peak.and_then(|peak| Some((peak, floor_of_peak(record, device)?, "the device's derived peak")));
        let is_own = match record.judged() {
            Judged::Ranks | Judged::PeerCopies { .. } => true,
            Judged::Links => own.iter().map(|&rank| ranks[rank].node()).all_equal(),
            Judged::FarMemory | Judged::Group => false,
        };
        let first = if is_own { rate_of(seen.times)? } else { record.rate()? };
        let again = rechecks.get(own).filter(|_| is_own).map_or(&[][..], Vec::as_slice);
        let best = again.iter().filter_map(|recheck| rate_of(recheck.seconds)).fold(first, f64::max);
        let floors = published.chain(derived);
        let missed_by = |rate: f64| floors.clone().find(|(reference, floor, _)| rate < floor * reference);
        let (rate, confidence) = match missed_by(best) {
            None => (first, Confidence::Cleared),
            Some(_) if again.len() < repeats_to_confirm(record.device) => (best, Confidence::Strong),
            Some(_) => (best, Confidence::Confirmed),
        };
        let (reference, _, source) = missed_by(rate)?;
        Some(Shortfall {
            index,
            record,
            subject: is_own.then_some(seen.subject),
            rate,
            reference,
            source,
            repeats: again.len(),
            confidence,
        })
    };
    observations(ranks, record).into_iter().filter_map(shortfall).collect()
}

fn shortfalls<'a>(report: &'a Report, table: &'a Expected) -> Vec<Shortfall<'a>> {
    let comparable = report.results.iter().positions(is_comparable);
    comparable.flat_map(|index| shortfalls_in(report, index, table)).collect()
}

/// The result with the worst shortfall that repeats could still clear, among those that `can_repeat`. One confirmed
/// shortfall settles a rank or link.
pub fn next_repeat(report: &Report, table: &Expected, can_repeat: impl Fn(usize) -> bool) -> Option<Repeat> {
    let all = shortfalls(report, table);
    let confirmed: BTreeSet<Subject> = all
        .iter()
        .filter(|short| short.confidence == Confidence::Confirmed)
        .filter_map(|short| short.subject)
        .collect();
    let open = all.iter().filter(|short| {
        short.confidence == Confidence::Strong
            && can_repeat(short.index)
            && short.subject.is_some_and(|subject| !confirmed.contains(&subject))
    });
    // A repeat can only raise a case's rate. To turn to the next worst each time would spend the time and settle none.
    let begun_then_worst =
        |a: &&Shortfall, b: &&Shortfall| b.repeats.cmp(&a.repeats).then(a.share().total_cmp(&b.share()));
    let index = open.clone().min_by(begun_then_worst)?.index;
    let suspects = open.filter(|short| short.index == index).filter_map(|short| short.subject);
    Some(Repeat::for_expected_rate(index, suspects.collect()))
}

/// One charge for each benchmark and device that falls short, about its worst case. `blamed` ranks are left out.
pub(super) fn find(report: &Report, table: &Expected, blamed: &BTreeSet<usize>) -> Vec<Finding> {
    let alike = shortfalls(report, table)
        .into_iter()
        .filter(|short| !short.ranks().iter().any(|rank| blamed.contains(rank)))
        .into_group_map_by(|short| {
            (
                short.record.benchmark(),
                short.record.device,
                short.ranks().len(),
                short.confidence == Confidence::Cleared,
            )
        });
    alike
        .into_iter()
        .sorted_by_key(|(key, _)| *key)
        .filter_map(|(_, all)| charge(&report.ranks, &all))
        .collect()
}

fn charge(ranks: &[Rank], all: &[Shortfall]) -> Option<Finding> {
    let these = all.iter().flat_map(Shortfall::ranks).copied().sorted().dedup().collect_vec();
    let worst =
        all.iter().min_by(|a, b| b.confidence.cmp(&a.confidence).then(a.share().total_cmp(&b.share())))?;
    let Shortfall { record, rate, reference, source, .. } = worst;
    let fix = match worst.subject {
        None => "check the library's transport and each rank's NIC",
        Some(Subject::Rank(_)) if record.benchmark() == BenchmarkName::Copy => {
            "check the link to the host and each rank's NUMA node"
        }
        Some(Subject::Rank(_)) => "check the power limit, the clocks and other load",
        Some(Subject::Pair(_)) => "check `nvidia-smi nvlink --status` and the library's transport",
    };
    let fix = format!("{fix}, or give this site's figures with --expected");
    let cause = format!(
        "has {} in {}, which is {} of {}, {source}",
        record.format_rate(*rate),
        record.name,
        percent(worst.share()),
        record.format_rate(*reference)
    );
    let part = if matches!(worst.subject, Some(Subject::Rank(_))) {
        Part::of_device(record.device)
    } else {
        Part::PeerLink
    };
    let speed = Speed { code: FindingCode::BelowExpectation, grade: Grade::FAULT, part, cause, action: fix };
    let speed = sentence(speed, Ailment::Slow, worst.confidence);
    Some(if these.is_empty() {
        Finding::new(Speed { cause: format!("the median link {}", speed.cause), ..speed })
    } else {
        Finding::on_ranks(ranks, these, speed)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::{HostStatus, PerRank, Recheck, Severity};

    /// A real H200 under another name, with every time multiplied.
    fn slowed(name: &str, slower: f64) -> Report {
        let mut report = Report::fixture();
        report.ranks[0].device.name = name.to_owned();
        report
            .results
            .iter_mut()
            .flat_map(|record| &mut record.per_rank.seconds)
            .for_each(|time| *time *= slower);
        report
    }

    fn messages(name: &str, slower: f64) -> Vec<String> {
        let found = find(&slowed(name, slower), &Expected::default(), &BTreeSet::new());
        found.into_iter().map(|charge| charge.message).collect()
    }

    /// Repeats what a live run would of an H200 that was 1.4 times too slow, and is `slower` in each repeat of a case.
    fn repeated(slower: [f64; 3]) -> (usize, Vec<Finding>) {
        let table = Expected::default();
        let healthy = Report::fixture();
        let mut report = slowed("NVIDIA H200", 1.4);
        let mut repeats = 0;
        while let Some(repeat) = next_repeat(&report, &table, |_| true) {
            let record = &mut report.results[repeat.index];
            let mut again = healthy.results[repeat.index].clone();
            again.per_rank.seconds[0] *= slower[record.rechecks.len()];
            let rechecks = repeat.rechecks(&report.ranks, record, &again);
            assert!(matches!(rechecks[..], [Recheck { reference: None, .. }]), "{rechecks:?}");
            record.rechecks.extend(rechecks);
            repeats += 1;
        }
        (repeats, find(&report, &table, &BTreeSet::new()))
    }

    #[test]
    fn one_case_that_stays_too_slow_confirms_the_fault() {
        let (repeats, charges) = repeated([1.4; 3]);
        assert_eq!(repeats, 3);
        assert!(charges.iter().all(|charge| charge.status == HostStatus::Faulty));
        assert_eq!(charges.iter().filter(|charge| charge.message.contains("it repeated")).count(), 1);
    }

    #[test]
    fn a_case_is_repeated_until_it_is_settled_even_if_another_becomes_the_worst() {
        assert_eq!(repeated([1.33, 1.32, 1.31]).0, 3);
    }

    #[test]
    fn one_good_repeat_of_each_case_clears_the_host() {
        let (_, charges) = repeated([1.4, 1.4, 1.0]);
        assert_eq!(charges.len(), 2);
        for finding in charges {
            assert!(finding.status == HostStatus::Ok && finding.severity == Severity::Info, "{finding:?}");
            assert!(finding.message.ends_with("it did not repeat"), "{finding:?}");
        }
    }

    #[test]
    fn a_cpu_is_judged_by_its_best_sample_and_a_gpu_by_its_median() {
        let table = Expected::parse("device,case,published,floor\n*,stream/*/triad/*,100GB/s,0.9".as_bytes())
            .unwrap();
        let is_accused = |device: DeviceKind, best_rate: f64| {
            let mut report = Report::fixture();
            report.results.retain(|record| record.name.starts_with(&format!("stream/{device}/triad/")));
            let record = &mut report.results[0];
            let seconds_at = |rate: f64| record.rate_at(1.0).unwrap() / rate;
            let [median, best] = [50e9, best_rate].map(seconds_at);
            record.per_rank =
                PerRank { seconds: vec![median], min: vec![best], p95: vec![median], ..PerRank::default() };
            !find(&report, &table, &BTreeSet::new()).is_empty()
        };
        assert!(!is_accused(DeviceKind::Cpu, 95e9));
        assert!(is_accused(DeviceKind::Cpu, 85e9));
        assert!(is_accused(DeviceKind::Cuda, 95e9));
    }

    #[test]
    fn a_known_device_is_held_to_its_published_figure_and_to_its_peak_if_that_is_known() {
        assert_eq!(messages("NVIDIA H200", 1.0), [""; 0]);
        assert_eq!(messages("NVIDIA H200 NVL", 1.25), [""; 0]);
        let [gemm, stream] = &messages("NVIDIA H200", 1.4)[..] else { panic!() };
        assert!(gemm.contains("588 TFLOP/s") && gemm.contains("74% of 794 TFLOP/s"), "{gemm}");
        assert!(stream.contains("63% of 4814 GB/s, the device's derived peak"), "{stream}");
        assert!(messages("NVIDIA H100 NVL", 2.0)[0].contains("TFLOP/s, the device's derived peak"));
        assert!(messages("NVIDIA H20", 4.0).iter().all(|message| !message.contains("TFLOP/s")));
    }
}
