//! Who is listed, who is only suspected, and who is left alone.

use super::*;

#[test]
fn the_headline_the_outcome_and_the_status_agree() {
    let good = Run::on([0], 1).healthy();
    let slow = Run::on([1], 1).case(GEMM, |_| 1.4).case(TO_GPU, |_| 1.0);
    let unfinished = Run::on([1], 1).set("/run/complete", json!(false));
    for (other, flags, headline, status, listed) in [
        (Run::on([1], 1).healthy(), "--strict", "PASSED", 0, ""),
        (slow.clone(), "", "DEGRADED", 0, "n1\n"),
        (slow, "--strict", "FAILED", 1, "n1\n"),
        (unfinished.clone().set("/run/outcome", json!("incomplete")), "", "INCOMPLETE", 3, "n1\n"),
        (unfinished.set("/run/outcome", json!("timed_out")), "--strict", "TIMED OUT", 4, "n1\n"),
    ] {
        let print = |format| {
            command(&format!("report {flags} --format {format}"), &[good.clone(), other.clone()])
                .exits(status)
        };
        assert!(print("text").stdout.starts_with(headline), "{}", print("text"));
        assert_eq!(print("json").json()["run"]["outcome"], headline.to_lowercase().replace(' ', "_"));
        assert_eq!(print("hostlist").stdout, listed);
    }
}

#[test]
fn a_host_that_did_less_than_the_others_is_unchecked() {
    let skipped = |run: Run, reason: &str| {
        let mut result = Run::on([0], 1).case(TO_HOST, |_| 1.0).json["results"][0].take();
        ["seconds", "check", "telemetry"]
            .iter()
            .for_each(|&key| _ = result.as_object_mut().unwrap().remove(key));
        let fields =
            json!({"status": "skipped", "reason": reason, "members": "", "per_rank": {}, "metrics": {}});
        result.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let results = list(&run.json["results"]).iter().cloned().chain([result]).collect();
        run.set("/results", results)
    };
    let node = |host| Run::on([host], 1).healthy();
    let fleet = [node(0).case(TO_HOST, |_| 1.0), skipped(node(1), "no room"), skipped(node(2), "no room")];
    assert_eq!(verdicts(&judged(&fleet)), ["n1 unchecked not_measured", "n2 unchecked not_measured"]);
    assert_eq!(
        verdicts(&judged(&[node(0), node(1), Run::on([2], 1).case(GEMM, |_| 1.0)])),
        ["n2 unchecked not_measured"]
    );
    assert_eq!(verdicts(&judged(&[skipped(node(0), "not here"), skipped(node(1), "not here")])), NOBODY);

    let one_job = Run::on(0..2, 1).healthy();
    let culprit = ["n0 suspect not_measured", "n1 unchecked not_measured"];
    let refused = skipped(one_job.clone(), "cannot allocate").set("/results/2/refused_by", json!(["n1"]));
    assert_eq!(verdicts(&judged(&[refused])), culprit);
    // A report from before `kind` names the hosts only in the reason.
    let mut old_job = one_job.clone();
    old_job.json.as_object_mut().unwrap().remove("kind");
    assert_eq!(verdicts(&judged(&[skipped(old_job.clone(), "rank 1 on n1: cannot allocate")])), culprit);
    assert_eq!(
        verdicts(&judged(&[skipped(old_job, "rank 0 on n0: 1 is free\nrank 1 on n1: 2 is free")])),
        NOBODY
    );
    let hung = (one_job.set("/run/complete", json!(false)).set("/run/outcome", json!("timed_out")))
        .set("/run/lost", json!([{"host": "n1", "ranks": [1], "reason": "it stalled"}]));
    assert_eq!(verdicts(&judged(&[hung, node(2)])), culprit);
}

#[test]
fn a_folder_is_held_to_its_roster_and_an_unreadable_file_in_it_is_named() {
    let folder = |arguments: &str| {
        let reports =
            (0..2).map(|host| (format!("n{host}.json"), Run::on([host], 1).healthy().json.to_string()));
        reports
            .fold(tpbench(arguments), |launch, (name, report)| launch.file(&name, &report))
            .file("roster", "n0\nn1\nn2\nn3\n")
    };
    let ran = folder("report . --strict --format hostlist").file("n2.json", "{\"schema\": 1, ").exits(1);
    assert!(ran.stdout == "n[2-3]\n" && ran.stderr.contains("n2.json"), "{ran}");
    assert_eq!(folder("report n0.json n1.json --format hostlist").exits(0).stdout, "n[2-3]\n");
    assert_eq!(folder("report n0.json --strict --format hostlist").exits(0).stdout, "");
    assert_eq!(
        folder("report n0.json --expect-hosts n[0,7-8] --strict --format hostlist").exits(1).stdout,
        "n[7-8]\n"
    );
    assert_eq!(folder("report n0.json --expect-gpus 4 --strict --format hostlist").exits(1).stdout, "n0\n");
    let gauges = folder("report . --format prometheus").exits(0).stdout;
    assert!(gauges.contains("tpbench_host_status{host=\"n3\",status=\"unchecked\"} 1"), "{gauges}");
    tpbench("report .").exits(2).says_once(&["no readable report"]);
}

#[test]
fn a_host_that_differs_from_the_majority_is_named() {
    let with_odd =
        |odd: Run| verdicts(&judged(&[Run::on([0], 2).healthy(), Run::on([1], 2).healthy(), odd.healthy()]));
    let odd = || Run::on([2], 2);
    assert_eq!(with_odd(odd()), NOBODY);
    assert_eq!(with_odd(Run::on([2], 1)), ["n2 unchecked unlike_hardware"]);
    assert_eq!(
        with_odd(odd().set("/ranks/1/device/multiprocessors", json!(114))),
        ["n2 faulty unlike_hardware"]
    );
    assert_eq!(
        with_odd(odd().set("/ranks/0/device/memory_bytes", json!(75_u64 << 30))),
        ["n2 faulty unlike_hardware"]
    );
    assert_eq!(with_odd(odd().set("/run/libraries/driver", json!("535.1"))), ["n2 suspect unlike_hardware"]);
}

#[test]
fn four_jobs_on_one_host_are_four_gpus_and_the_finding_is_a_diagnosis() {
    let job = |gpu: usize| {
        let run = Run::on([0], 1).set("/ranks/0/device/uuid", json!(format!("GPU-{gpu}"))).on_night(gpu);
        let run = run.set("/ranks/0/device/pci", json!(format!("000{gpu}:01:00.0")));
        run.healthy().case(TO_HOST, |_| slower_if(gpu == 2, 4.0))
    };
    let report = judged(&(0..4).map(job).collect_vec());
    let [message] = warnings(&report)[..] else { panic!("{report:#}") };
    let (slow, normal) = message.split_once("normal in").unwrap();
    assert!(
        slow.starts_with("rank 2 (n0): GPU 0002:01:00.0 (serial 1654900000000) takes 4.00x")
            && slow.contains("d2h")
            && normal.contains("h2d"),
        "{message}"
    );
}

#[test]
fn a_repeat_confirms_or_clears_a_suspect() {
    let with_repeats = |repeats: [[f64; 2]; 3]| {
        let reference = json!({"min": 1.0, "median": 1.0, "p95": 1.0});
        let repeat = |[min, p95]: [f64; 2]| json!({"ranks": [2], "seconds": {"min": min, "median": min, "p95": p95}, "reference": reference});
        let run = Run::on(0..4, 1).case(GEMM, |rank| slower_if(rank == 2, 1.3));
        judged(&[run.set("/results/0/rechecks", json!(repeats.map(repeat)))])
    };
    assert_eq!(verdicts(&with_repeats([[1.3, 1.3]; 3])), ["n2 faulty slow_rank"]);
    assert_eq!(verdicts(&with_repeats([[1.0, 1.5], [1.0, 1.0], [1.3, 1.4]])), ["n2 faulty unsteady"]);
    let cleared = with_repeats([[1.0, 1.0]; 3]);
    assert!(verdicts(&cleared).is_empty() && warnings(&cleared).is_empty(), "{cleared:#}");
    assert!(cleared["findings"].to_string().contains("did not repeat"), "{cleared:#}");
}

#[test]
fn slow_links_get_their_smallest_explanation() {
    let explain = |run: Run, is_slow: &dyn Fn([usize; 2]) -> bool, verdict: &[&str], words: &str| {
        for test in ["bw", "latency"] {
            let report = judged(&[run.clone().links(test, |ends| slower_if(is_slow(ends), 3.0))]);
            assert_eq!(verdicts(&report), verdict, "{test}: {:#}", report["findings"]);
            assert!(
                matches!(warnings(&report)[..], [only] if only.contains(words)),
                "{:#}",
                report["findings"]
            );
        }
    };
    let leaves =
        |group: std::ops::Range<usize>| move |[a, b]: [usize; 2]| group.contains(&a) != group.contains(&b);
    explain(Run::on(0..4, 2), &leaves(3..4), &["n1 faulty slow_link"], "check hsn1");
    explain(Run::on(0..4, 2), &leaves(2..4), &["n1 faulty slow_link"], "ranks 2-3 (n1)");
    explain(Run::on(0..3, 1), &leaves(1..2), &["n1 faulty slow_link"], "2 of its 2");
    explain(
        Run::on(0..6, 1),
        &|ends| ends == [1, 4],
        &["n1 suspect slow_link", "n4 suspect slow_link"],
        "route",
    );
    let group = ["n2 suspect slow_group", "n3 suspect slow_group"];
    explain(Run::on(0..8, 1), &leaves(2..4), &group, "fast with each other");
    explain(Run::on(0..8, 1).under_switches(2), &leaves(2..4), &group, "leaf1");

    // Slow on every link, also to each other: a whole switch's hosts are suspects, and only some of them are faulty.
    let touches =
        |group: std::ops::Range<usize>| move |ends: [usize; 2]| ends.iter().any(|end| group.contains(end));
    let under_leaf = ["n3 suspect slow_group", "n4 suspect slow_group", "n5 suspect slow_group"];
    explain(Run::on(0..12, 1).under_switches(3), &touches(3..6), &under_leaf, "through switch leaf1");
    let two_of_three =
        Run::on(0..12, 1).under_switches(3).links("bw", |ends| slower_if(touches(3..5)(ends), 2.0));
    assert_eq!(verdicts(&judged(&[two_of_three])), ["n3 faulty slow_link", "n4 faulty slow_link"]);

    let two_tiers = |[a, b]: [usize; 2]| slower_if(a / 2 != b / 2, 1.8);
    for run in [Run::on(0..8, 1).under_switches(2), Run::on(0..8, 1)] {
        assert_eq!(verdicts(&judged(&[run.links("bw", two_tiers)])), NOBODY);
    }
    let staged = Run::on(0..4, 1)
        .links("bw", |ends| slower_if(ends.contains(&1), 3.0))
        .set("/results/0/labels", json!(["staged"]));
    assert_eq!(verdicts(&judged(&[staged])), NOBODY);
}

#[test]
fn direct_copies_between_gpus_are_links() {
    let with_slow = |is_slow: fn([usize; 2]) -> bool| {
        judged(&[Run::on(0..2, 4).peer_copies(|ends| 130e9 / slower_if(is_slow(ends), 2.0))])
    };
    assert_eq!(verdicts(&with_slow(|_| false)), NOBODY);
    let one_gpu = with_slow(|ends| ends.contains(&6));
    assert!(
        matches!(warnings(&one_gpu)[..], [only] if only.starts_with("rank 6 (n1): GPU 0002:01:00.0 (serial 1654900000012): 3 of its 3")),
        "{:#}",
        one_gpu["findings"]
    );
    assert_eq!(verdicts(&with_slow(|ends| ends == [0, 1] || ends == [1, 0])), ["n0 faulty slow_link"]);
}

#[test]
fn a_link_that_is_slow_in_three_sweeps_of_ten_is_unsteady() {
    let sweeps = |rates: [f64; 10]| {
        let sweep = |night: usize| {
            Run::on([0], 4)
                .on_night(night)
                .peer_copies(|ends| if ends == [0, 1] { 1e9 * rates[night] } else { 114e9 })
        };
        verdicts(&judged(&(0..10).map(sweep).collect_vec()))
    };
    assert_eq!(
        sweeps([114.0, 66.0, 113.0, 114.0, 102.0, 115.0, 85.0, 114.0, 113.0, 114.0]),
        ["n0 faulty unsteady"]
    );
    assert_eq!(sweeps([114.0, 110.0, 113.0, 114.0, 108.0, 115.0, 112.0, 114.0, 113.0, 114.0]), NOBODY);
}

#[test]
fn a_lone_gh200_node_is_held_to_the_published_rates_of_its_links() {
    let node = |host_rate: f64, nvlink_rate: f64| {
        let run = Run::new(GH200, [0]).case(TO_GPU, |_| GH200.to_gpu / host_rate);
        verdicts(&judged(&[run.peer_copies(|_| nvlink_rate)]))
    };
    assert_eq!(node(360e9, 125e9), NOBODY);
    assert_eq!(node(90e9, 125e9), ["n0 faulty below_expectation"]);
    assert_eq!(node(360e9, 44e9), ["n0 faulty below_expectation"]);
}

#[test]
fn a_wrong_group_blames_the_rank_that_is_also_wrong_alone() {
    let on_hosts = |arguments: &str| {
        let command = format!(
            "TPBENCH_HOST=n${{OMPI_COMM_WORLD_RANK:-$PMI_RANK}} exec $0 {arguments} --device cpu --quick --iterations 1 --inject drop:1"
        );
        verdicts(&Launch::of(["bash", "-c", &command]).args([binary()]).on_ranks(3).exits(1).report())
    };
    assert_eq!(on_hosts("--only copy,p2p,collective"), ["n1 faulty wrong_result"]);
    assert_eq!(on_hosts("--only p2p"), ["n1 faulty wrong_result"]);
    assert_eq!(
        on_hosts("collective --op all-reduce --bytes 1K"),
        ["n0", "n1", "n2"].map(|host| format!("{host} suspect wrong_result"))
    );
}
