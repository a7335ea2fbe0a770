//! Saved reports on which a release gave the wrong verdict. They are under `TPBENCH_TEST_DATA`.

use std::fs;

use tempfile::TempDir;

use super::*;

/// Runs tpbench in the folder of the inputs.
fn inside(folder: &std::path::Path, arguments: &str) -> Launch {
    Launch::of(["env".into(), "--chdir".into(), folder.to_owned(), binary()])
        .args(arguments.split_whitespace())
}

#[test]
fn saved_faults_list_the_right_hosts() {
    let Some(folder) = test_data("faults/fleet") else { return };
    for (input, listed, status) in [
        ("acceptance-hung-node", "n2", 4),
        ("acceptance-skipped-node", "n2", 1),
        ("timed-out-h1.json", "h[0-2]", 4),
        ("one-host-short-of-memory.json", "n2", 1),
        ("drop-blames-all.json", "h2", 1),
        ("slow-link-3-hosts.json", "h1", 1),
        ("one-job-per-gpu", "node1", 1),
        ("majority-slow", "node[1-3]", 1),
        ("one-direction-slow", "node2", 1),
        ("healthy-both-ranks-accused.json", "", 0),
        ("healthy-cpu-triad-8pct.json", "", 0),
        ("healthy-h20", "", 0),
    ] {
        let ran = inside(&folder, &format!("report --strict --format hostlist {input}")).exits(status);
        assert_eq!(ran.stdout.trim(), listed, "{input}");
    }
}

#[test]
fn each_saved_fleet_has_its_verdict() {
    let Some(folder) = test_data("faults/verdict") else { return };
    let judge = |input: &str| inside(&folder, &format!("report --format json {input}")).exits(0).json();
    for (input, faulty) in [
        ("burn-at-200-watts.json", "n000"),
        ("all-gemms-half-speed.json", "n000"),
        ("all-copies-slow.json", "n0"),
        ("nvlink-all-pcie.json", "n000"),
        ("nvlink-one-pair.json", "n000"),
        ("nvlink-two-gpus-of-4.json", "n000"),
        ("collective-one-node-10x.json", "n003"),
        ("per-node-collective", "n003"),
        ("unpinned-one-slow.json", "n000"),
        ("fabric-port-down.json", "n1"),
        ("fabric-port-down.json --expect-nics 2", "n1"),
        ("one-gpu-half-speed.json", "n000"),
        ("nccl-half-rate.json", ""),
        ("spare-port-down.json", ""),
        ("x8-by-design.json", ""),
        ("healthy-mig-slice.json", ""),
        ("healthy-two-sockets.json", ""),
        ("healthy-hidden-peers.json", ""),
        ("repaired-swapped", ""),
        ("healthy-node.json", ""),
        ("repaired-slow", ""),
        ("mixed-a100-h200.json", ""),
    ] {
        let listed =
            verdicts(&judge(input)).into_iter().filter(|host| !host.contains(" suspect ")).collect_vec();
        let names = listed.iter().map(|host| host.split(" faulty ").next().unwrap()).join(",");
        assert_eq!(names, faulty, "{input}");
    }
    assert!(matches!(warnings(&judge("nccl-half-rate.json"))[..], [only] if only.contains("NCCL")));
    assert!(
        warnings(&judge("unpinned-one-slow.json")).iter().any(|line| line.starts_with("rank 2 (n000): GPU"))
    );
    for input in ["healthy-mig-slice.json", "healthy-two-sockets.json"] {
        assert_eq!(warnings(&judge(input)), NOBODY, "{input}");
    }
    let hidden = judge("healthy-hidden-peers.json");
    assert!(
        verdicts(&hidden).is_empty() && hidden["findings"].to_string().contains("hidden_peers"),
        "{hidden:#}"
    );
}

#[test]
fn other_files_in_a_saved_fleets_folder_change_nothing() {
    let Some(data) = test_data("faults/verdict") else { return };
    for (input, listed) in
        [("healthy-node.json", ""), ("repaired-slow/*", ""), ("one-gpu-half-speed.json", "n000\n")]
    {
        let folder = TempDir::new().unwrap();
        let others =
            ["prediction", "plan", "drill"].map(|kind| format!("tests/fixtures/f77087b/{kind}.json").into());
        for file in glob::glob(data.join(input).to_str().unwrap()).unwrap().flatten().chain(others) {
            fs::copy(&file, folder.path().join(file.file_name().unwrap())).unwrap();
        }
        let merged = inside(folder.path(), "report . --format json").exits(0).stdout;
        fs::write(folder.path().join("merged.json"), merged).unwrap();
        assert_eq!(inside(folder.path(), "report . --format hostlist").exits(0).stdout, listed, "{input}");
    }
}

#[test]
fn each_saved_comparison_has_its_verdict() {
    let Some(folder) = test_data("faults/verdict") else { return };
    let compare = |inputs: &str, status| {
        inside(&folder, &format!("compare --format json {inputs}")).exits(status).json()
    };
    let newly_faulty = |after: &str| {
        let comparison = compare(&format!("before.json {after}"), 1);
        let hosts = list(&comparison["hosts"])
            .iter()
            .filter(|host| host["new"] == "faulty" && host["old"] != "faulty");
        hosts.map(|host| text(&host["host"])).join(",")
    };
    assert_eq!(newly_faulty("after-faulty.json"), "n001,n002");
    assert_eq!(newly_faulty("after-swapped-slow.json"), "n001");
    let history = compare("history/step-at-4-of-30", 1);
    let [change] = list(&history["fleet_changes"]) else { panic!("{:#}", history["fleet_changes"]) };
    assert!(
        change["since"] == history["runs"][4] && text(&change["hardware"]).starts_with("all "),
        "{change}"
    );
    let history = compare("history/collective-5x", 1);
    let track = &history["hardware"][0];
    assert!(
        track["slow_runs"][0] == history["runs"][4] && text(&track["case"]).starts_with("collective"),
        "{track}"
    );
    let printed = inside(&folder, "compare history/step-at-4-of-30").exits(1).stdout;
    assert_eq!(printed.lines().filter(|line| line.contains("since")).count(), 1, "{printed}");
    assert_eq!(compare("history/host-gone", 1)["absent_hosts"], json!(["n003"]));
    assert!(compare("history/latest-cut", 1)["unreadable"].to_string().contains("004.json"));
    compare("history/repaired", 0);
    assert_eq!(list(&compare("history/one-bad-night-twice", 0)["runs"]).len(), 8);
}
