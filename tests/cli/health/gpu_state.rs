//! Every finding about a GPU's state, through the real reading code and a stand-in for NVML.

use serde_json::json;

use super::{findings, line, saved};
use crate::{stand_ins::GpuNode, support::*};

const PASSIVE: &str = "health --passive --output r.json";

/// Asserts the status, the findings and a part of the line that a state gives.
#[track_caller]
fn assert_gives(launch: Launch, status: i32, wanted: &[&str], words: &str) {
    let ran = launch.exits(status);
    assert_eq!(findings(&saved(&ran)), wanted, "{ran}");
    assert!(line(&ran).contains(words), "{ran}");
}

#[test]
fn each_fault_fails_the_node_and_names_its_gpu() {
    let node = GpuNode::new();
    let faults = [
        ("1.remap_failed=1", "error row_remap [1]", "has a failed row remap"),
        ("1.remap_pending=1", "warning row_remap [1]", "has a pending row remap"),
        ("1.recovery=1", "error recovery_action [1]", "needs a reset"),
        ("1.recovery=0>2", "error recovery_action [1]", "needs a reboot"),
        ("1.recovery=7", "error recovery_action [1]", "needs a recovery action"),
        ("1.sram_exceeded=1", "error sram_errors [1]", "has passed NVIDIAs threshold"),
        ("1.sram=4>6", "error sram_errors [1]", "had 2 uncorrected SRAM errors"),
        ("1.uncorrected=7>8", "error ecc_errors [1]", "had 0 corrected and 1 uncorrected"),
        ("1.corrected=7>1007", "warning ecc_errors [1]", "had 1000 corrected and 0 uncorrected"),
        ("1.uncorrected=-16 1.recovery=-16", "error recovery_action [1]", "needs a reset, says NVML"),
        ("1.nvlinks=-16", "error recovery_action [1]", "needs a reset, says NVML"),
        ("1.celsius=-16", "error recovery_action [1]", "needs a reset, says NVML"),
        ("1.reasons=128 1.clock=86", "warning throttled [1]", "was slowed by the power brake"),
        ("1.reasons=64 1.clock=345", "warning throttled [1]", "was slowed by heat"),
        (
            "1.fabric_status=23",
            "warning fabric_unregistered [1]",
            "has failed to register with the NVSwitch fabric",
        ),
        ("1.xid=109", "error xid [1]", "raised Xid 109"),
        ("1.serial=1654922 1.xid=62", "error xid [1]", "(serial 1654922) raised Xid 62"),
        ("1.uncorrected=7>-15", "error gpu_lost [1]", "has fallen off the bus"),
        ("1.xid=79", "error xid [1]", "raised Xid 79"),
        ("1.xid=119", "error xid [1]", "raised Xid 119"),
        ("1.nvlinks=17", "warning link_down [1]", "has 17 NVLink links up, where other GPUs have 18"),
        ("1.nvlinks=0", "warning link_down [1]", "has 0 NVLink links up"),
        ("1.nvlink_up=1>0", "error link_down [1]", "lost 1 NVLink link"),
        ("1.nvlink_recoveries=1>2", "warning link_errors [1]", "counted 1 nvlink_recoveries"),
        ("1.nvlink_crc=9>5000000009", "warning link_errors [1]", "counted 5000000000 nvlink_crc"),
        ("1.nvlink_replays=3>90003", "warning link_errors [1]", "counted 90000 nvlink_replays"),
        ("1.pcie_replays=12>90012", "warning link_errors [1]", "counted 90000 pcie_replays"),
        ("*.celsius=80 1.celsius=95", "warning hot_memory [1]", "has memory at 95 C"),
    ];
    for (state, finding, words) in faults {
        assert_gives(
            node.with_state(state, tpbench(PASSIVE)),
            1,
            &[finding],
            &format!("GPU 0000:20:00.0 {words}"),
        );
    }
}

#[test]
fn a_link_that_fails_between_two_of_four_gpus_is_seen_at_both_ends() {
    let launch = GpuNode::new();
    let both = ["warning link_down [0]", "warning link_down [2]"];
    assert_gives(launch.with_state("0.nvlinks=17 2.nvlinks=17", tpbench(PASSIVE)), 1, &both, "(and 1 more)");
}

#[test]
fn the_nvlinks_of_a_board_must_be_up_whatever_the_other_gpus_show() {
    let node = GpuNode::new();
    let all =
        ["warning link_down [0]", "warning link_down [1]", "warning link_down [2]", "warning link_down [3]"];
    let check = |state| node.with_state(state, tpbench(PASSIVE));
    assert_gives(check("1.nvlinks=0 2.nvlinks=0 3.nvlinks=0"), 1, &all[1..], "has 0 NVLink links up");
    assert_gives(check("1.nvlinks=12 2.nvlinks=12 3.nvlinks=12"), 1, &all[1..], "where other GPUs have 18");
    assert_gives(check("*.nvlinks=0"), 1, &all, "has none of its 18 NVLink links up");
    let one_gpu = |state| node.with_state(state, tpbench(PASSIVE).under("env CUDA_VISIBLE_DEVICES=0"));
    assert_gives(one_gpu("0.nvlinks=0"), 1, &all[..1], "has none of its 18");
    // A lone GPU, as in a virtual machine or a container, has nothing to link to or to register with.
    for state in
        ["*.count=1 0.nvlinks=0 0.fabric=2", "*.count=1 0.nvlinks=-3", "*.handle=-4 0.handle=1 0.nvlinks=0"]
    {
        assert_gives(one_gpu(state).args(["--strict"]), 0, &[], "ok");
    }
}

#[test]
fn the_power_brake_is_seen_on_a_busy_node() {
    let node = GpuNode::new();
    let ran = node.with_state("*.process=9000 2.reasons=136 2.clock=86", tpbench("health")).exits(1);
    assert!(line(&ran).starts_with("tpbench: throttled: GPU 0000:30:00.0"), "{ran}");
}

#[test]
fn the_links_to_a_grace_cpu_are_judged_and_its_cached_files_are_no_job() {
    let node = GpuNode::new();
    let on_grace = |state| node.with_state(state, tpbench(PASSIVE)).env("STAND_IN_COHERENT", "1");
    assert_gives(on_grace("*.used=30000 1.watts=500"), 0, &[], "ok");
    assert_gives(on_grace("2.used=30000 2.load=90"), 0, &["warning gpu_busy [2]"], "1 GPU(s) in use");
    assert_gives(on_grace("2.c2c_up=0"), 1, &["warning link_down [2]"], "has 9 C2C links up");
    assert_gives(on_grace("2.c2c_up=1>0"), 1, &["error link_down [2]"], "lost 1 C2C link");
    assert_gives(on_grace("2.c2c_crc=0>90000"), 1, &["warning link_errors [2]"], "90000 c2c_crc");
}

#[test]
fn doubts_are_said_and_fail_the_node_only_with_strict() {
    let node = GpuNode::new();
    let doubts = [
        ("3.watts=500", "warning unlike_hardware [3]", "power limit is 500 W, where most have 700 W"),
        ("3.vbios=2", "warning unlike_hardware [3]", "VBIOS is 96.2"),
        ("3.firmware=2", "warning unlike_hardware [3]", "firmware is 570.2"),
        ("3.ecc=0", "warning unlike_hardware [3]", "ECC mode is off"),
        ("3.celsius=75", "warning hot_memory [3]", "at 75 C, where other GPUs have 45 C"),
        ("3.corrected=7>8", "warning ecc_errors [3]", "had 1 corrected and 0 uncorrected"),
        ("3.corrected=9600000000", "warning ecc_errors [3]", "9600000000 ECC errors since its last reset"),
        (
            "3.sram=2 *.recovery=-3",
            "warning sram_errors [3]",
            "2 uncorrected SRAM errors since its last reset",
        ),
        ("3.xid=94", "warning xid [3]", "raised Xid 94"),
        ("3.fabric=2", "warning fabric_unregistered [3]", "has not yet registered"),
        ("3.remapped=-14", "warning recovery_action [3]", "corrupt InfoROM"),
        ("3.xid=61", "warning xid [3]", "raised Xid 61"),
        ("3.pcie_replays=12>212", "warning link_errors [3]", "counted 200 pcie_replays"),
    ];
    for (state, finding, words) in doubts {
        assert_gives(node.with_state(state, tpbench(PASSIVE)), 0, &[finding], words);
        assert_gives(node.with_state(state, tpbench(PASSIVE)).args(["--strict"]), 1, &[finding], words);
    }
}

#[test]
fn what_healthy_gpus_show_is_no_finding() {
    let node = GpuNode::new();
    let healthy = [
        "",
        // Old errors, and rows that have been repaired.
        "1.corrected=9000 1.uncorrected=3 1.remapped=5 1.nvlink_crc=70000",
        // Links that the board leaves unused, and one that sleeps.
        "*.nvlinks=12",
        "1.nvlink_up=0 1.asleep=1",
        // Cards that have no bridge, MIG, which turns NVLink off, and GPUs without an NVSwitch.
        "*.nvlink_count=4 *.nvlinks=0",
        "*.mig=1 *.nvlinks=0",
        "*.fabric=0",
        "*.fabric=-3",
        // A slowdown that lasts one reading, and a warm GPU that has kept its clock.
        "1.reasons=8>1",
        "1.reasons=32 1.clock=1900",
        // An idle MPS server.
        "*.process=30 *.used=40",
    ];
    for state in healthy {
        let ran = node.with_state(state, tpbench(PASSIVE)).exits(0);
        assert_eq!(findings(&saved(&ran)), [""; 0], "{state}");
        assert_eq!(line(&ran), "tpbench: ok: only passive checks of 4 GPU(s)", "{state}");
    }
    let harmless = [("1.xid=31", "info xid [1]"), ("1.nvlink_replays=3>8", "info link_errors [1]")];
    for (state, finding) in harmless {
        assert_gives(node.with_state(state, tpbench(PASSIVE)), 0, &[finding], "ok");
    }
}

#[test]
fn what_cannot_be_read_is_unchecked_once_and_no_finding() {
    let node = GpuNode::new();
    let states = [
        // A user who is not root.
        ("*.sram_exceeded=-4 *.events=-4", "sram, xid"),
        ("*.nvlinks=-3 *.recovery=-3", "recovery_action, nvlink"),
        ("*.mig=1 *.remapped=-3", "row_remaps"),
        // Counters that are reset during the run.
        ("2.uncorrected=7>0 2.pcie_replays=12>0", "ecc, pcie_replays"),
    ];
    for (state, unchecked) in states {
        let ran = node.with_state(state, tpbench(PASSIVE)).args(["--strict"]).exits(0);
        assert!(line(&ran).ends_with(&format!("; unchecked (cannot be read): {unchecked}")), "{ran}");
        assert_eq!(findings(&saved(&ran)), [""; 0]);
        let summary = with_files("report", &[saved(&ran)]).run().stdout;
        assert_eq!(summary.matches(&format!("(cannot be read): {unchecked}")).count(), 1, "{summary}");
    }
    std::fs::remove_file(node.folder().join("libnvidia-ml.so.1")).unwrap();
    if tpbench("doctor").exits(0).stdout.contains("ok    NVML") {
        return say_skipped("this machine has a real NVML, so its absence is not tried");
    }
    assert!(line(&node.with_state("", tpbench(PASSIVE)).exits(0)).ends_with("(cannot be read): nvml"));
}

#[test]
fn a_job_under_a_launcher_reads_the_same_state() {
    let node = GpuNode::new();
    let job = tpbench("gemm --size 64 --output r.json").env("STAND_IN_FULL", "1").on_ranks(4);
    let judged = saved(&node.with_state("2.remap_failed=1 3.used=9000 3.process=-4", job).exits(3));
    assert_eq!(findings(&judged), ["error row_remap [2]", "warning gpu_busy [3]"]);
    assert_eq!(judged["hosts"][0]["status"], "faulty");
    assert_eq!(judged["ranks"][0]["health"]["nvlink"], json!({"present": 18, "up": 18, "went_down": 0}));
}

/// The stand-in shows each context as a process, whichever rank has made it.
#[test]
fn ranks_that_share_a_gpu_do_not_take_each_other_for_another_job() {
    let node = GpuNode::new();
    let topo = tpbench("topo --share-gpu --output r.json").under("env CUDA_VISIBLE_DEVICES=1").on_ranks(3);
    let report = saved(&node.with_state("", topo).exits(0));
    assert!(
        list(&report["ranks"]).iter().all(|rank| rank["health"]["occupancy"]["busy"] == false),
        "{report:#}"
    );
}

#[test]
fn a_run_that_a_fault_ends_names_the_xid() {
    let node = GpuNode::new();
    let ran = node.with_state("0.xid=48", tpbench("gemm --size 64")).exits(3);
    ran.says_once(&["reported Xid 48"]);
    assert_eq!(findings(&ran.report()), ["error xid [0]"]);
}
