//! Only evidence about the hardware drains a node, and all of `health`'s outputs give one answer.

use std::fs;

use super::{findings, line, saved};
use crate::{
    stand_ins::{GpuNode, Sysfs},
    support::*,
};

#[track_caller]
fn assert_unchecked(launch: Launch, words: &str) -> Ran {
    let ran = launch.exits(3);
    assert!(line(&ran).starts_with("tpbench: UNCHECKED: ") && line(&ran).contains(words), "{ran}");
    ran
}

#[test]
fn software_that_fails_leaves_the_node_unchecked_even_with_strict() {
    let node = GpuNode::new();
    let check = |state| node.with_state(state, tpbench("health --expect-gpus 4 --strict"));
    assert_unchecked(check("*.process=0").env("STAND_IN_NVRTC", "6"), "NVRTC 12.99 cannot compile");
    assert_unchecked(check("*.process=0").env("STAND_IN_FULL", "1"), "could not run gemm/cuda/");
    assert_unchecked(check("*.mig=1").env("STAND_IN_INIT", "100"), "MIG is on");
    // The driver's two halves are of different versions.
    assert_unchecked(check("").env("STAND_IN_INIT", "803"), "cuInit failed");
    // The hardware's own word still counts.
    check("1.recovery=0>1").env("STAND_IN_NVRTC", "6").exits(1);
}

#[test]
fn a_library_that_is_damaged_is_not_called_missing() {
    for library in ["libcuda.so.1", "libnvrtc.so.12"] {
        let node = GpuNode::new();
        fs::write(node.folder().join(library), "").unwrap();
        if library.contains("nvrtc") && tpbench("doctor").exits(0).stdout.contains("ok    NVRTC") {
            return say_skipped("this machine has another NVRTC, which stands in for a damaged one");
        }
        assert_unchecked(
            node.with_state("", tpbench("health --expect-gpus 4")),
            &format!("{library} does not load"),
        );
    }
}

#[test]
fn a_driver_that_waits_for_the_fabric_names_the_fabric_manager() {
    let node = GpuNode::new();
    for command in ["health", "health --passive"] {
        let ran = node.with_state("*.fabric=2", tpbench(command)).env("STAND_IN_INIT", "802").exits(1);
        assert!(line(&ran).contains("check that the fabric manager"), "{ran}");
    }
    node.with_state("", tpbench("health")).env("STAND_IN_INIT", "100").exits(1);
}

#[test]
fn a_gpu_that_nvml_cannot_open_is_lost_unless_a_control_group_hides_it() {
    let node = GpuNode::new();
    let check =
        |state| node.with_state(state, tpbench("health --passive").under("env CUDA_VISIBLE_DEVICES=0,1,2"));
    assert!(
        line(&check("3.handle=-999").exits(1)).starts_with("tpbench: gpu_lost: a GPU gives NVML an unknown")
    );
    assert!(
        line(&check("3.handle=-16").exits(1)).starts_with("tpbench: recovery_action: a GPU needs a reset")
    );
    check("3.handle=-4").exits(0);
}

/// The workers finish, since their GPUs have no room for any test.
#[test]
fn after_the_tests_only_a_process_shows_that_another_job_has_come() {
    let node = GpuNode::new();
    let last_reading = |state| {
        let launch =
            node.with_state(state, tpbench("health --output r.json").under("env CUDA_VISIBLE_DEVICES=0"));
        findings(&saved(&launch.env("STAND_IN_COHERENT", "1").env("STAND_IN_FULL", "1").exits(3)))
    };
    assert_eq!(last_reading("0.used=30000 0.load=0>90 0.process=0"), [""; 0]);
    assert_eq!(last_reading("0.used=30000 0.load=0>90 0.process=0>9000"), ["warning gpu_busy [0]"]);
}

#[test]
fn the_line_the_status_the_formats_and_the_saved_report_agree() {
    let node = GpuNode::new();
    let cases = [
        ("", "--passive", "", 0, "ok"),
        ("*.process=9000", "", "", 0, "suspect"),
        ("3.xid=94", "--passive", "", 0, "suspect"),
        ("1.remap_pending=1", "--passive", "", 1, "faulty"),
        ("", "--passive --expect-gpus 8", "", 1, "faulty"),
        ("3.handle=-15", "--passive", "", 1, "faulty"),
        ("", "", "1", 1, "faulty"),
        ("", "", "", 3, "unchecked"),
    ];
    for (state, flags, dead, status, host) in cases {
        let check = |more: &str| {
            let launch = tpbench("health")
                .args(flags.split_whitespace())
                .args(more.split(' '))
                .env("TPBENCH_HOST", "n1");
            node.with_state(state, launch)
                .env("STAND_IN_DEAD", if dead.is_empty() { "-1" } else { dead })
                .exits(status)
        };
        let ran = check("--output r.json");
        assert_eq!(line(&ran).starts_with("tpbench: ok: "), status == 0, "{ran}");
        let report = saved(&ran);
        let outcome = ["passed", "failed", "", "incomplete"][status as usize];
        assert!(report["run"]["outcome"] == outcome && report["hosts"][0]["status"] == host, "{report:#}");
        let again = with_files("report --format json", std::slice::from_ref(&report)).exits(status).json();
        assert!(again["hosts"] == report["hosts"] && again["findings"] == report["findings"], "{again:#}");

        let listed = check("--format hostlist --output node.prom");
        assert_eq!(listed.stdout.trim(), if status == 0 { "" } else { "n1" }, "{listed}");
        let gauges = fs::read_to_string(listed.folder().join("node.prom")).unwrap();
        let is_set = |gauge: &str| gauge.contains(&format!("status=\"{host}\"")) && gauge.ends_with(" 1");
        assert!(gauges.lines().any(is_set), "{gauges}");
    }
}

#[test]
fn missing_gpus_come_before_a_nic() {
    let node = GpuNode::new();
    let sys = Sysfs::infiniband();
    let ran =
        sys.under(node.with_state("", tpbench("health --passive --expect-gpus 8 --expect-nics 4"))).exits(1);
    assert!(
        line(&ran).contains("has 4 GPUs, where 8 are expected") && line(&ran).ends_with("(and 1 more)"),
        "{ran}"
    );
}

#[test]
fn an_expected_number_of_gpus_does_not_clear_a_host_with_fewer_than_the_others() {
    let node = GpuNode::new();
    let run = |(host, gpus): (&str, usize)| {
        let launch = tpbench("health --passive --output r.json")
            .under("env CUDA_VISIBLE_DEVICES=0,1")
            .env("TPBENCH_HOST", host);
        saved(&node.with_state(&format!("*.count={gpus}"), launch).exits(0))
    };
    let reports = [("a", 4), ("b", 3), ("c", 4)].map(run);
    assert_eq!(with_files("report --format hostlist --expect-gpus 3", &reports).exits(1).stdout, "b\n");
}

#[test]
fn a_sites_table_that_matches_nothing_is_no_plain_ok() {
    let table = "device,case,published,floor\n*H100*,gemm/*,600T,0.9\n";
    let launch = quick_cpu("health --expected site.csv").file("site.csv", table);
    let ran = Sysfs::empty().under(launch).exits(0);
    assert!(line(&ran).contains("1 warning(s): unused_expectation: "), "{ran}");
}
