//! Following a fleet's GPUs and links: comparisons, histories, a site's table and the exports.

use super::*;

#[test]
fn compare_finds_one_gpu_or_link_that_the_median_hides() {
    let run = |gpu: f64, link: f64| {
        Run::on(0..4, 1)
            .case(GEMM, |rank| slower_if(rank == 2, gpu))
            .links("bw", |ends| slower_if(ends == [0, 3], link))
    };
    command("compare", &[run(1.0, 1.0), run(1.04, 1.04)]).exits(0);
    let found = command("compare --format json", &[run(1.0, 1.0), run(1.3, 2.0)]).exits(1).json();
    assert!(list(&found["cases"]).iter().all(|case| case["change"] == "same"), "{found:#}");
    let hardware = list(&found["hardware"])
        .iter()
        .map(|case| text(&case["hardware"]).replace(" GPU 0000:01:00.0", ""))
        .collect_vec();
    assert_eq!(hardware, ["n0 to n3", "n2"]);
    assert_eq!(
        list(&found["new_findings"]).iter().map(|finding| text(&finding["code"])).collect_vec(),
        ["slow_rank", "slow_link"]
    );
    assert_eq!(
        command("compare --format json", &[run(1.3, 1.0), run(1.3, 1.0)]).exits(0).json()["new_findings"],
        json!([])
    );
}

#[test]
fn a_history_tells_a_drift_a_step_a_bad_night_and_a_repeat_offender_apart() {
    let night = |night: usize| {
        let noise = |rank: usize| 1.0 + 0.01 * ((7 * night + 3 * rank) as f64).sin();
        let factor = |rank: usize| match rank {
            0 => 1.0 + 0.08 * night as f64 / 27.0,
            1 => slower_if(night == 11, 1.3),
            2 => slower_if(night % 7 == 3, 1.3),
            3 => slower_if(night >= 20, 1.2),
            _ => 1.0,
        };
        Run::on(0..8, 1).on_night(night).case(GEMM, |rank| factor(rank) * noise(rank))
    };
    let nights = (0..28).rev().map(night).collect_vec();
    let history = command("compare --format json", &nights).exits(1).json();
    let patterns = list(&history["hardware"])
        .iter()
        .map(|track| (&text(&track["hardware"])[..2], text(&track["pattern"])));
    assert_eq!(
        patterns.sorted().map(|(_, pattern)| pattern).join(" "),
        "drift once repeated step steady steady steady steady"
    );
    let in_folder = (nights.iter().enumerate()).fold(tpbench("compare ."), |launch, (index, run)| {
        launch.file(&format!("{index}.json"), &run.json.to_string())
    });
    let printed = in_folder.exits(1).stdout;
    for words in ["drift over 28 runs", "slow once, on 2026-02-12", "4 of 28 runs", "slower since 2026-02-21"]
    {
        assert!(printed.contains(words), "{printed}");
    }
}

#[test]
fn a_good_fleet_gives_a_table_that_catches_a_lone_slow_node() {
    let fleet = [Run::on(0..4, 1).case(GEMM, |rank| [1.0, 1.02, 0.99, 1.6][rank])];
    let table = command("report --format expected", &fleet).exits(0).stdout;
    let judge = |factor: f64| {
        command(
            "report --strict --expected site.csv --format hostlist",
            &[Run::on([9], 1).case(GEMM, |_| factor)],
        )
        .file("site.csv", &table)
    };
    assert_eq!(judge(1.05).exits(0).stdout, "");
    assert_eq!(judge(1.2).exits(1).stdout, "n9\n");
}

#[test]
fn a_report_without_a_healthy_host_gives_no_table_and_says_so() {
    let node = [Run::on([0], 4).case(GEMM, |rank| slower_if(rank == 3, 1.6))];
    command("report --format expected", &node).exits(2).says_once(&["no host of this report is ok"]);
}

#[test]
fn the_exports_have_each_gpu_and_nic_with_its_own_rate_and_status() {
    let fleet = [Run::on(0..4, 2)
        .case(GEMM, |rank| slower_if(rank == 0, 2.0))
        .links("bw", |ends| slower_if(ends.contains(&5), 3.0))];
    let printed = command("report --format devices --expect-hosts n9", &fleet).exits(0).stdout;
    let rows: Vec<HashMap<String, String>> =
        csv::Reader::from_reader(printed.as_bytes()).deserialize().try_collect().unwrap();
    assert_eq!(
        rows.iter().map(|row| row["kind"].as_str()).dedup_with_count().collect_vec(),
        [(8, "gpu"), (8, "nic"), (1, "host")]
    );
    let bad = rows
        .iter()
        .filter(|row| row["status"] != "ok")
        .map(|row| format!("{} {} {}", row["host"], row["id"], row["status"]));
    assert_eq!(bad.collect_vec(), ["n0 GPU-0-0 faulty", "n2 hsn1 faulty", "n9  unchecked"]);
    let figure = |row: usize, column: &str| rows[row][column].parse::<f64>().unwrap();
    assert_close(&json!(2.0 * figure(0, &GEMM.name())), H200.sustained * H200.peak("bf16"));
    assert_close(&json!(figure(0, "watts")), H200.watts);
    let gauges = command("report --format prometheus", &fleet).exits(0).stdout;
    let series = |name: &str| {
        gauges.lines().filter(|line| line.starts_with(&format!("tpbench_{name}{{"))).collect_vec()
    };
    for name in [
        "gpu_flops_per_second",
        "gpu_temperature_celsius",
        "gpu_power_watts",
        "gpu_status",
        "nic_bytes_per_second",
    ] {
        assert_eq!(series(name).len(), 8, "{name}");
    }
    assert!(
        series("nic_status").contains(&"tpbench_nic_status{host=\"n2\",nic=\"hsn1\",status=\"faulty\"} 1"),
        "{gauges}"
    );
}

#[test]
fn a_history_rings_only_for_what_is_wrong_in_its_latest_run() {
    let healthy = Cluster::new(GH200, 4, 1);
    let slow = healthy.clone().with(Planted::new(Fault::Slow(Resource::Compute), Reach::Part, 5, 1.4));
    let night = |cluster: &Cluster, hosts, night| cluster.run(0..hosts, &[GEMM, TO_GPU], night);
    let history = |last: &[Run]| {
        let first = [night(&healthy, 4, 0), night(&healthy, 4, 1), night(&slow, 4, 2), night(&slow, 4, 3)];
        command("compare", &[&first, last].concat())
    };
    history(&[]).exits(1);
    assert!(history(&[night(&healthy, 4, 4)]).exits(0).stdout.contains("(past)"));
    history(&[night(&healthy, 4, 4), night(&slow, 4, 3)]).exits(0);
    history(&[night(&healthy, 4, 4), night(&slow, 4, 5)]).exits(1);
    history(&[night(&healthy, 4, 4).set("/ranks/5/device/uuid", json!("GPU-new"))]).exits(0);
    assert!(history(&[night(&healthy, 3, 4)]).exits(1).stdout.contains("n3"));
}
