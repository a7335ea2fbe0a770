//! What holds for every simulated cluster, on every path.
//!
//! `TPBENCH_TEST_SEEDS=100-119` tries other seeds than 1, and `--nocapture` shows the scores.

use std::fs;

use fastrand::Rng;
use itertools::iproduct;

use super::{scenario::*, *};

const REACHES: [Reach; 4] = [Reach::Part, Reach::MostOfNode, Reach::Node, Reach::Fleet];

/// Prints how many trials were right on each path, and what was wrong in the others.
#[derive(Default)]
struct Tally {
    trials: Vec<Path>,
    failures: Vec<Path>,
}

impl Tally {
    fn add(&mut self, scenario: &Scenario, is_right: bool, seen: impl std::fmt::Debug) {
        self.trials.push(scenario.path);
        if !is_right {
            println!("WRONG {scenario}\n    {seen:?}");
            self.failures.push(scenario.path);
        }
    }

    /// Returns the share of the trials that were wrong.
    fn print(&self, title: &str) -> f64 {
        for (path, trials) in self.trials.iter().counts().into_iter().sorted() {
            let failures = self.failures.iter().filter(|&failed| failed == path).count();
            println!("{title}, {path:?}: {} of {trials}", trials - failures);
        }
        self.failures.len() as f64 / self.trials.len() as f64
    }
}

fn mild_or_severe(random: &mut Rng) -> f64 {
    random.choice([MILD, MILD_IF_NOISY, SEVERE, SEVERE_IF_SHARED]).unwrap() * (1.0 + 0.2 * random.f64())
}

/// A cluster with any one fault.
fn faulty(path: Path, reaches: &[Reach], random: &mut Rng) -> Scenario {
    let mut scenario = Scenario::draw(path, random);
    let fault = random.choice(FAULTS).unwrap();
    let reach = *random.choice(reaches).unwrap();
    scenario.plant(fault, reach, mild_or_severe(random), random);
    scenario
}

#[test]
fn a_planted_fault_is_reported_and_only_its_hosts_are_listed() {
    let mut found = Tally::default();
    let mut alone = Tally::default();
    for mut random in generators() {
        for (path, fault, reach) in iproduct!(PATHS, FAULTS, REACHES) {
            let mut scenario = Scenario::draw(path, &mut random);
            scenario.plant(fault, reach, mild_or_severe(&mut random), &mut random);
            let verdict = scenario.save().judge("");
            let culprits = scenario.culprits();
            let names_a_culprit = |hosts: &BTreeSet<usize>| !hosts.is_disjoint(&culprits);
            let is_alone =
                verdict.listed().is_subset(&culprits) && verdict.slower.iter().all(names_a_culprit);
            // An alarm that the same noise raises without the fault counts among those of healthy fleets.
            let is_noise = || {
                let mut healthy = scenario.clone();
                healthy.cluster.faults.clear();
                let alarm = healthy.save().judge("");
                (&verdict.listed() - &culprits).is_subset(&alarm.listed())
                    && verdict
                        .slower
                        .iter()
                        .all(|hosts| names_a_culprit(hosts) || alarm.slower.contains(hosts))
            };
            alone.add(&scenario, is_alone || is_noise(), &verdict);
            let rings = scenario.nights == 1 || verdict.status == 1;
            match scenario.visibility(&scenario.cluster.faults[0]) {
                Visibility::Hidden => {}
                Visibility::OverTime => found.add(&scenario, rings, &verdict),
                Visibility::InTheRun => {
                    found.add(&scenario, rings && culprits.is_subset(&verdict.listed()), &verdict)
                }
            }
        }
    }
    assert_eq!([found.print("fault found"), alone.print("no other host listed")], [0.0, 0.0]);
}

#[test]
fn a_healthy_fleet_has_a_warning_at_most_once_in_100() {
    let mut quiet = Tally::default();
    for mut random in generators() {
        for (path, round) in iproduct!(PATHS, 0..50) {
            let mut scenario = Scenario::draw(path, &mut random);
            if round == 0 && path != Path::Health {
                scenario.cluster.hosts = 64;
            }
            let verdict = scenario.save().judge("");
            quiet.add(&scenario, verdict.status == 0 && verdict.warnings.is_empty(), &verdict);
        }
    }
    assert!(quiet.print("healthy and no warning") <= 0.01);
}

/// The fault grows from nothing, spreads over most of its node, and is joined by another one anywhere. It may fade only
/// where it has spread to all of its references.
#[test]
fn a_worse_time_or_state_never_makes_a_status_better() {
    let mut monotonic = Tally::default();
    for mut random in generators() {
        for (path, _) in iproduct!(PATHS, 0..8) {
            let mut scenario = faulty(path, &[Reach::Part], &mut random);
            let host = scenario.culprits().pop_first().unwrap();
            scenario.cluster.faults[0].factor = 1.0 + 0.2 * random.f64();
            let mut before = scenario.save().judge("");
            for step in ["slower", "wider", "another", "much slower"] {
                match step {
                    "slower" => scenario.cluster.faults[0].factor += MILD - 1.0,
                    "wider" => scenario.cluster.faults[0].reach = Reach::MostOfNode,
                    // A job that hangs measures less, and so is not only worse.
                    "another" => {
                        let faults = FAULTS.into_iter().filter(|&fault| fault != Fault::Hang).collect_vec();
                        let fault = random.choice(faults).unwrap();
                        scenario.plant(fault, Reach::Part, mild_or_severe(&mut random), &mut random);
                    }
                    _ => scenario.cluster.faults[0].factor *= SEVERE,
                }
                let after = scenario.save().judge("");
                let visibility = scenario.visibility(&scenario.cluster.faults[0]);
                let may_fade = |least| step != "slower" && visibility < least;
                let is_better = (after.grade(host) < before.grade(host) && !may_fade(Visibility::InTheRun))
                    || (after.status == 0 && before.status != 0 && !may_fade(Visibility::OverTime));
                monotonic.add(&scenario, !is_better, (step, &before, &after));
                before = after;
            }
        }
    }
    assert_eq!(monotonic.print("worse is no better"), 0.0);
}

/// Something that is no news about the hardware.
#[derive(Clone, Copy, Debug)]
enum Addition {
    Copy,
    MergedReport,
    Prediction,
    ProfiledRun,
    AnotherRun,
    StricterFlags,
}

/// Adds it to the latest night, and returns the flags to judge with.
fn add(addition: Addition, scenario: &Scenario, saved: &Saved) -> String {
    let write = |name: &str, json: &Value| fs::write(saved.latest().join(name), json.to_string()).unwrap();
    let mut again = scenario.clone();
    match addition {
        Addition::Copy => write("copy.json", &read_json(&saved.latest().join("0.json"))),
        Addition::MergedReport => {
            write("merged.json", &tpbench("report --format json").args([saved.latest()]).run().json());
        }
        Addition::Prediction => {
            write("other.json", &read_json("tests/fixtures/f77087b/prediction.json".as_ref()))
        }
        Addition::ProfiledRun | Addition::AnotherRun => {
            if matches!(addition, Addition::ProfiledRun) && again.cluster.machine.variation.is_none() {
                again.cluster.machine = again.cluster.machine.with(Variation::Profiled);
            }
            for (job, run) in again.runs(scenario.nights).iter().enumerate() {
                write(&format!("again-{job}.json"), &run.json);
            }
        }
        Addition::StricterFlags => {
            let Cluster { machine, hosts, .. } = &scenario.cluster;
            let roster = format!(
                "--expect-hosts n[0-{}] --expect-gpus {1} --expect-nics {1}",
                hosts - 1,
                machine.gpus
            );
            return format!("--strict --tolerance 9% {roster}");
        }
    }
    String::new()
}

#[test]
fn more_files_flags_or_nights_clear_no_faulty_host_and_accuse_no_healthy_one() {
    use Addition::*;
    let mut stable = Tally::default();
    for mut random in generators() {
        let additions = [Copy, MergedReport, Prediction, ProfiledRun, AnotherRun, StricterFlags];
        for (path, addition, _) in iproduct!(PATHS, additions, 0..3) {
            let mut scenario = faulty(path, &REACHES, &mut random);
            let before = scenario.save().judge("");
            if path == Path::History {
                scenario.nights += random.usize(..12);
            }
            let saved = scenario.save();
            let after = saved.judge(&add(addition, &scenario, &saved));
            let is_visible = scenario.visibility(&scenario.cluster.faults[0]) != Visibility::Hidden;
            let still_rings = before.status == 0 || after.status != 0;
            let clears_none = !is_visible || still_rings && before.listed().is_subset(&after.listed());
            let accuses_none = (&after.listed() - &before.listed()).is_subset(&scenario.culprits());
            stable.add(&scenario, clears_none && accuses_none, (addition, &before, &after));
        }
    }
    assert_eq!(stable.print("unchanged by additions"), 0.0);
}

/// The hosts of the lines that hold `marker`, by what follows `before`.
fn hosts_marked<'a>(lines: impl Iterator<Item = &'a str>, before: &str, markers: &[&str]) -> BTreeSet<usize> {
    let marked = lines.filter(|line| markers.iter().any(|marker| line.contains(marker)));
    let host = |line: &str| line.split_once(before)?.1.split(['"', ':']).next()?.parse().ok();
    marked.filter_map(host).collect()
}

#[test]
fn the_headline_the_status_the_host_list_the_gauges_and_the_colours_agree() {
    for mut random in generators() {
        for (path, round) in iproduct!(PATHS, 0..8) {
            let scenario = if round == 0 {
                Scenario::draw(path, &mut random)
            } else {
                faulty(path, &REACHES, &mut random)
            };
            let flags = if random.bool() { "--strict" } else { "" };
            let saved = scenario.save();
            let verdict = saved.judge(flags);
            let listed = verdict.listed();
            let context = format!("{scenario} {flags}: {verdict:?}");
            let print = |format: &str| {
                let ran = saved.print(&format!("{flags} --format {format}"));
                assert_eq!(ran.status, Some(verdict.status), "{format} of {context}");
                ran.stdout
            };
            let (headline, colours): (&str, &[&str]) = match (scenario.nights > 1, verdict.status) {
                (true, 0) => ("NO REGRESSION", &["ok"]),
                (true, _) => ("REGRESSED", &["faulty"]),
                (false, 0) if !listed.is_empty() => ("DEGRADED", &["faulty", "unchecked"]),
                (false, 0) if !verdict.warnings.is_empty() => ("PASSED", &["suspect"]),
                (false, 0) => ("PASSED", &["ok", "suspect"]),
                (false, 1) => ("FAILED", &["faulty"]),
                (false, 3) => ("INCOMPLETE", &["unchecked"]),
                (false, _) => ("TIMED OUT", &["faulty", "unchecked"]),
            };
            assert!(print("text").starts_with(headline), "{context}");
            let page = print("html");
            assert!(page.contains(&format!("<b>{headline}</b>")), "{context}");
            assert!(
                colours.iter().any(|colour| page.contains(&format!("<header class=\"{colour}\""))),
                "{context}"
            );
            if scenario.nights > 1 || flags == "--strict" {
                assert!(listed.is_empty() || verdict.status != 0, "{context}");
            }
            if scenario.nights > 1 {
                continue;
            }
            assert_eq!(hosts_in(&print("hostlist")), listed, "{context}");
            if scenario.cluster.hosts > 1 {
                let tiles = ["class=\"host faulty\"", "class=\"host unchecked\""];
                assert_eq!(hosts_marked(page.split('<'), "title=\"n", &tiles), listed, "{context}");
            }
            let gauges = print("prometheus");
            let series = |name: &'static str| gauges.lines().filter(move |line| line.starts_with(name));
            let statuses = ["\"faulty\"", "\"unchecked\""];
            assert_eq!(
                hosts_marked(series("tpbench_host_listed"), "host=\"n", &["} 1"]),
                listed,
                "{context}"
            );
            assert_eq!(
                hosts_marked(series("tpbench_host_status"), "host=\"n", &statuses),
                listed,
                "{context}"
            );
            assert!(
                hosts_marked(series("tpbench_gpu_status"), "host=\"n", &statuses).is_subset(&listed),
                "{context}"
            );
            let is_green = page.contains("<header class=\"ok\"");
            let is_healthy = gauges.contains("\ntpbench_run_healthy 1\n");
            assert!(
                if is_healthy { headline == "PASSED" && verdict.warnings.is_empty() } else { !is_green },
                "{context}"
            );
        }
    }
}
