//! The targets for misses and false alarms among peers alone, on seeded fleets and on other people's measurements.
//! `--nocapture` shows the scores.

use fastrand::Rng;

use super::*;

type Row = HashMap<String, String>;

/// The ranks that a warning names.
fn accused(report: &Value) -> BTreeSet<usize> {
    let warnings = list(&report["findings"]).iter().filter(|finding| finding["severity"] != "info");
    warnings.flat_map(|finding| counts(&finding["ranks"])).collect()
}

fn judge(run: Run) -> Value {
    command("report --format json", &[run]).exits(0).json()
}

/// The noise differs from case to case. The slow rank takes 15% longer in one case, which has 1% of noise.
fn seeded_fleet(ranks: usize, slow_rank: Option<usize>, random: &mut Rng) -> Value {
    let cases = solitary_cases();
    let on_gpu = cases.iter().filter(|case| !case.is_on_cpu()).collect_vec();
    let slow_case = *random.choice(on_gpu).unwrap();
    let mut run = Run::new(UNKNOWN, 0..ranks / UNKNOWN.gpus);
    for case in cases {
        let slow_rank = slow_rank.filter(|_| case == slow_case);
        let noise = match slow_rank {
            Some(_) => 0.01,
            None if case.is_on_cpu() => 0.08,
            None => random.choice([0.003, 0.005, 0.01, 0.02, 0.03]).unwrap(),
        };
        let factors = (0..ranks).map(|_| log_normal(random, noise)).collect_vec();
        run = run.case(case, |rank| factors[rank] * slower_if(Some(rank) == slow_rank, 1.15));
    }
    judge(run)
}

#[test]
fn seeded_fleets_meet_the_targets_for_misses_and_false_alarms() {
    let [mut all_missed, mut all_warned, mut total] = [0; 3];
    for (ranks, fleets) in [(4, 400), (8, 400), (64, 100), (2048, 1)] {
        let [mut missed, mut warned, mut trials] = [0; 3];
        for mut random in generators() {
            for _ in 0..fleets {
                let slow = random.usize(..ranks);
                missed +=
                    usize::from(!accused(&seeded_fleet(ranks, Some(slow), &mut random)).contains(&slow));
                warned += usize::from(!warnings(&seeded_fleet(ranks, None, &mut random)).is_empty());
                trials += 1;
            }
        }
        println!(
            "{ranks} ranks: found in {} of {trials}; {warned} healthy fleets have a warning",
            trials - missed
        );
        all_missed += missed;
        all_warned += warned;
        total += trials;
    }
    assert!(100 * all_missed.max(all_warned) <= total);
}

pub fn rows_of(name: &str) -> Option<Vec<Row>> {
    let path = test_data("machines")?.join(name);
    Some(csv::Reader::from_path(path).unwrap().deserialize().try_collect().unwrap())
}

/// Each row's figure in a column, over the median of all.
fn relative(rows: &[Row], column: &str) -> Vec<f64> {
    let figures = rows.iter().map(|row| row[column].parse::<f64>().unwrap()).collect_vec();
    let sorted = figures.iter().sorted_by(|a, b| a.total_cmp(b)).collect_vec();
    let median = (sorted[(rows.len() - 1) / 2] + sorted[rows.len() / 2]) / 2.0;
    figures.iter().map(|figure| figure / median).collect()
}

/// A run with one rank on each of these hosts. A name may repeat.
fn on_hosts(hosts: &[&String]) -> Run {
    let mut run = Run::new(Machine { gpus: 1, ..UNKNOWN }, 0..hosts.len()).named(|rank| hosts[rank].clone());
    for (rank, host) in hosts.iter().enumerate() {
        let own = &mut run.json["ranks"][rank];
        own["local_rank"] = json!(hosts[..rank].iter().filter(|&other| other == host).count());
        own["visible_gpus"] = json!(8);
    }
    run
}

#[test]
fn superbenchs_slow_gpus_are_found_and_none_that_it_accepted() {
    let Some(mut rows) = rows_of("fleet_superbench_a100.csv") else { return };
    // Each column gets a case of the same benchmark.
    let gemms = ["fp64", "fp32", "fp16", "fp64_tc", "tf32_tc", "bf16_tc", "fp16_tc"];
    let mut columns =
        gemms.map(|kind| format!("{kind}_gflops")).into_iter().zip(solitary_cases()).collect_vec();
    let copies = [("h2d_gbs", TO_GPU), ("d2h_gbs", TO_HOST), ("d2d_gbs", Case::Stream { test: "copy" })];
    columns.extend(copies.map(|(column, case)| (column.to_owned(), case)));
    rows.retain(|row| columns.iter().all(|(column, _)| !row[column].is_empty()));
    let mut run = on_hosts(&rows.iter().map(|row| &row["node"]).collect_vec());
    for (column, case) in &columns {
        let rates = relative(&rows, column);
        run = run.case(*case, |rank| 1.0 / rates[rank]);
    }
    let found = accused(&judge(run));
    let slower_than = |column: &str, factor: f64| -> BTreeSet<usize> {
        relative(&rows, column).into_iter().positions(|rate| 1.0 / rate > factor).collect()
    };
    let slow = &slower_than("fp32_gflops", 2.0) | &slower_than("h2d_gbs", 1.5);
    let accepted: BTreeSet<usize> = rows.iter().positions(|row| row["verdict"] == "accepted").collect();
    let [of_slow, of_accepted] = [&slow, &accepted].map(|gpus| [(gpus & &found).len(), gpus.len()]);
    println!(
        "SuperBench: accused {of_slow:?} slow GPUs, {of_accepted:?} accepted ones, {} in all",
        found.len()
    );
    assert_eq!([of_slow, of_accepted], [[138, 138], [0, 472]]);
}

#[test]
fn of_longhorns_gpus_only_the_one_that_is_20_percent_slow_is_accused() {
    let Some(rows) = rows_of("fleet_longhorn_v100.csv") else { return };
    let days = rows.into_iter().into_group_map_by(|row| row["day"].clone());
    let mut found = Vec::new();
    for (day, rows) in &days {
        let factors = relative(rows, "ms");
        let run = on_hosts(&rows.iter().map(|row| &row["gpu"]).collect_vec());
        let report = judge(run.case(solitary_cases()[0], |rank| factors[rank]));
        found.extend(accused(&report).into_iter().map(|rank| format!("{:.2}x on {day}", factors[rank])));
    }
    println!("Longhorn: accused {found:?} in {} days", days.len());
    assert_eq!(found, ["1.20x on 06-02"]);
}

/// The judged matrix of one message size, unless the test left that size out.
fn link_matrix(rows: &[&Row], column: &str) -> Option<Value> {
    let hosts = rows.iter().flat_map(|row| [&row["a"], &row["b"]]).sorted().dedup().collect_vec();
    let time = |row: &&Row| {
        let ranks = ["a", "b"].map(|end| hosts.binary_search(&&row[end]).unwrap()).to_vec();
        Some(Timed { ranks, seconds: row[column].parse::<f64>().ok()? / 1e6 })
    };
    let times = rows.iter().filter_map(time).collect_vec();
    let case = Case::P2p { test: "bw", buffers: "dd", link: "inter-node", pairs: "all" };
    (!times.is_empty()).then(|| judge(on_hosts(&hosts).with_times(case, &times)))
}

#[test]
fn h100_links_have_warnings_only_in_the_uneven_cluster_and_list_no_host() {
    let Some(rows) = rows_of("links_h100_pairwise.csv") else { return };
    for (cluster, is_even) in [("cluster00", false), ("cluster01", true)] {
        let own = rows.iter().filter(|row| row["cluster"] == cluster);
        let tests = own.into_group_map_by(|row| (&row["op"], &row["gpus_per_node"]));
        let matrices = tests.values().cartesian_product(["us_32MiB", "us_1GiB", "us_4GiB"]);
        let reports = matrices.filter_map(|(rows, column)| link_matrix(rows, column)).collect_vec();
        let warned = reports.iter().filter(|report| !warnings(report).is_empty()).count();
        println!("{cluster}: {warned} of {} link matrices have a warning", reports.len());
        assert!(!reports.is_empty() && (warned == 0) == is_even);
        for report in &reports {
            assert!(verdicts(report).iter().all(|host| host.contains(" suspect ")), "{:?}", verdicts(report));
        }
    }
}
