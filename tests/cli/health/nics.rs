//! Every finding about NICs, through the real reading code and a made-up sysfs.

use serde_json::{Value, json};

use super::{findings, line, saved};
use crate::{stand_ins::Sysfs, support::*};

const PASSIVE: &str = "health --passive --device cpu --output r.json";
const PORT: &str = "class/infiniband/mlx5_1/ports/1";

#[test]
fn ports_that_are_up_or_unused_are_no_finding() {
    let ran = Sysfs::infiniband().under(tpbench(PASSIVE)).args(["--strict", "--expect-nics=3"]).exits(0);
    assert_eq!(line(&ran), "tpbench: ok: only passive checks of the CPU and memory");
    let slingshot = saved(&Sysfs::slingshot().under(tpbench(PASSIVE)).args(["--strict"]).exits(0));
    let ports = list(&slingshot["ranks"][0]["health"]["ports"]);
    assert_eq!(
        json!([ports[0]["bits_per_second"], ports[1]["bits_per_second"]]),
        json!([200_000_000_000_u64, 400_000_000_000_u64])
    );
    assert!(ports.iter().all(|port| port["up"] == true && port["errors"]["hni_pcs_uncorrected_cw"] == 0));
}

#[test]
fn a_change_during_the_run_is_weighed() {
    let changes = [
        ("state", "1: DOWN", 1, "warning nic_down [0]", "port mlx5_1:1 went down"),
        ("counters/link_downed", "3", 1, "warning nic_errors [0]", "mlx5_1:1 counted 1 link_downed"),
        ("counters/symbol_error", "65535", 1, "warning nic_errors [0]", "counted 65533 symbol_error"),
        ("counters/port_rcv_errors", "202", 0, "warning nic_errors [0]", "counted 200 port_rcv_errors"),
        ("counters/link_error_recovery", "3", 0, "warning nic_errors [0]", "counted 1 link_error_recovery"),
        ("counters/symbol_error", "5", 0, "info nic_errors [0]", "ok"),
    ];
    for (file, later, status, finding, words) in changes {
        let sys = Sysfs::infiniband().change_after_first_reading(&format!("{PORT}/{file}"), later);
        let ran = sys.under(tpbench(PASSIVE)).exits(status);
        assert!(findings(&saved(&ran)) == [finding] && line(&ran).contains(words), "{ran}");
    }
    let codewords = "class/cxi/cxi1/device/telemetry/hni_pcs_uncorrected_cw";
    let sys = Sysfs::slingshot().change_after_first_reading(codewords, "90090@1674414355.1");
    assert!(
        line(&sys.under(tpbench(PASSIVE)).exits(1)).contains("cxi1 counted 90000 hni_pcs_uncorrected_cw")
    );
}

#[test]
fn a_counter_that_is_text_saturated_or_reset_is_unchecked() {
    let counter = format!("{PORT}/counters/link_downed");
    let holding = |text: &str| {
        let sys = Sysfs::infiniband();
        sys.write(&counter, text);
        sys
    };
    for sys in
        [holding("N/A (no PMA)"), holding("255"), holding("9").change_after_first_reading(&counter, "0")]
    {
        let ran = sys.under(tpbench(PASSIVE)).args(["--strict"]).exits(0);
        assert!(line(&ran).ends_with("unchecked (cannot be read): nic_errors"), "{ran}");
    }
}

#[test]
fn a_lone_host_is_held_to_expect_nics_and_to_its_own_ports() {
    let expecting = |sys: Sysfs| sys.under(tpbench(PASSIVE)).args(["--expect-nics=4"]).exits(1);
    assert!(
        line(&expecting(Sysfs::infiniband()))
            .contains("has 3 NIC ports up, where 4 are expected; down: mlx5_3:1")
    );
    assert!(line(&expecting(Sysfs::empty())).contains("a NIC is missing"));
    let sys = Sysfs::infiniband();
    sys.write(&format!("{PORT}/rate"), "100 Gb/sec (2X HDR)");
    assert!(
        line(&sys.under(tpbench(PASSIVE)).exits(0)).contains("nic_degraded: port mlx5_1:1 runs at 100 Gb/s")
    );
}

#[test]
fn a_fleet_shows_the_host_whose_port_is_down_or_slow() {
    let run = |host: &str, change: Option<[&str; 2]>| -> Value {
        let sys = Sysfs::infiniband();
        change.inspect(|[file, text]| sys.write(&format!("{PORT}/{file}"), text));
        sys.under(quick_cpu("stream --test triad --bytes 4K")).env("TPBENCH_HOST", host).passes()
    };
    let reports = [
        run("a", None),
        run("b", Some(["state", "2: INIT"])),
        run("c", None),
        run("d", Some(["rate", "2.5 Gb/sec (1X SDR)"])),
    ];
    let fleet = with_files("report --tolerance 100000% --format json", &reports).exits(0).json();
    let verdict = |host: &Value| json!([host["status"], host["codes"]]);
    assert_eq!(
        Value::from_iter(list(&fleet["hosts"]).iter().map(verdict)),
        json!([["ok", []], ["faulty", ["nic_down"]], ["ok", []], ["faulty", ["nic_degraded"]]])
    );
}

#[test]
fn the_counters_are_read_around_a_link_test() {
    let sys = Sysfs::infiniband().change_after_first_reading(&format!("{PORT}/counters/link_downed"), "4");
    let report = sys.under(quick_cpu("p2p --test bw --bytes 1K")).on_ranks(2).degraded().passes();
    assert_eq!(findings(&report), ["warning nic_errors [0]"]);
    assert!(report["hosts"][0]["ranks"][0]["nic"] == "faulty" && report["ranks"][1].get("health").is_none());
}

/// Eight ports of the fabric, of which the first `down` are down, and what else a real node has.
fn crowded_node(down: usize, storage_rate: usize) -> Sysfs {
    let sys = Sysfs::empty();
    for nic in 0..8 {
        sys.add_nic(&format!("mlx5_{nic}"), "fabric", "InfiniBand", (nic >= down).then_some(400));
    }
    sys.add_nic("mlx5_8", "storage", "InfiniBand", Some(storage_rate));
    sys.add_nic("mlx5_9", "storage", "InfiniBand", None);
    sys.add_nic("mlx5_bond_0", "fabric", "Ethernet", Some(100));
    for name in ["mlx5_10", "mlx5_11"] {
        sys.add_nic(name, "fabric", "InfiniBand", Some(400));
        sys.write(&format!("class/infiniband/{name}/device/physfn/vendor"), "0x15b3");
    }
    sys
}

#[test]
fn storage_ports_bonds_and_virtual_functions_do_not_make_up_the_fabric() {
    for storage_rate in [200, 400] {
        let check = |down| crowded_node(down, storage_rate);
        check(0)
            .under(tpbench(PASSIVE))
            .args(["--expect-nics=8", "--expect-nic-rate=400", "--strict"])
            .exits(0);
        let ran = check(2).under(tpbench(PASSIVE)).args(["--expect-nics=8"]).exits(1);
        assert!(
            line(&ran)
                .contains("nic_down: has 6 NIC ports up, where 8 are expected; down: mlx5_0:1, mlx5_1:1"),
            "{ran}"
        );
    }
}

#[test]
fn a_fabric_may_be_ethernet_or_virtual_or_have_a_card_of_another_model() {
    let nodes: [&[(&str, &str, Option<usize>)]; 3] = [
        &[("a", "Ethernet", Some(200)), ("a", "Ethernet", Some(200)), ("b", "InfiniBand", None)],
        &[("a", "InfiniBand", Some(200)), ("replaced", "InfiniBand", Some(200))],
        &[("a", "InfiniBand", Some(100)), ("a", "InfiniBand", Some(100)), ("b", "Ethernet", Some(200))],
    ];
    for (nics, are_virtual) in itertools::iproduct!(nodes, [false, true]) {
        let sys = Sysfs::empty();
        for (index, &(model, layer, rate)) in nics.iter().enumerate() {
            sys.add_nic(&format!("mlx5_{index}"), model, layer, rate);
            if are_virtual {
                sys.write(&format!("class/infiniband/mlx5_{index}/device/physfn/vendor"), "0x15b3");
            }
        }
        sys.under(tpbench(PASSIVE)).args(["--expect-nics=2", "--strict"]).exits(0);
        sys.under(tpbench(PASSIVE)).args(["--expect-nics=3"]).exits(1);
    }
}

#[test]
fn a_site_can_state_the_rate_of_its_fabric() {
    let sys = Sysfs::empty();
    for nic in 0..4 {
        sys.add_nic(&format!("mlx5_{nic}"), "HDR", "InfiniBand", Some(100));
    }
    let expecting = |rate: &str| sys.under(tpbench(PASSIVE)).args(["--expect-nic-rate", rate]);
    expecting("100").exits(0);
    for rate in ["200", "200G", "200Gb/s", "200 Gbps"] {
        let ran = expecting(rate).exits(1);
        assert!(
            line(&ran).contains("nic_degraded: port mlx5_0:1 runs at 100 Gb/s, where it is expected at 200"),
            "{ran}"
        );
    }
    for rate in ["25GB/s", "200000000000", "0"] {
        expecting(rate).exits(2).says_once(&["200Gb/s"]);
    }
}

#[test]
fn a_slingshot_link_that_keeps_restarting_is_a_fault() {
    let now = jiff::Timestamp::now().as_second();
    let with_restarts = |count: i64, seconds_apart: i64| {
        let sys = Sysfs::slingshot();
        for index in 0..10 {
            let time = if index < count { now - seconds_apart * (index + 1) } else { 0 };
            sys.write(&format!("class/cxi/cxi0/device/link_restarts/time_{index}"), &time.to_string());
        }
        sys
    };
    let ran = with_restarts(10, 30).under(tpbench(PASSIVE)).exits(1);
    assert!(line(&ran).contains("port cxi0 is flapping, with 10 link restarts in the last hour"), "{ran}");
    with_restarts(4, 30).under(tpbench(PASSIVE)).args(["--strict"]).exits(0);
    with_restarts(10, 4000).under(tpbench(PASSIVE)).args(["--strict"]).exits(0);
}

#[test]
fn only_the_fabric_lists_a_host_and_an_expected_number_never_clears_one() {
    let run = |(host, down): (&str, &str)| {
        let sys = Sysfs::empty();
        for (name, model, rate) in
            [("mlx5_0", "fabric", 400), ("mlx5_1", "fabric", 400), ("mlx5_2", "storage", 100)]
        {
            sys.add_nic(name, model, "InfiniBand", (name != down).then_some(rate));
        }
        saved(&sys.under(tpbench(PASSIVE)).env("TPBENCH_HOST", host).exits(0))
    };
    let reports = [("a", ""), ("b", "mlx5_1"), ("c", ""), ("d", "mlx5_2"), ("e", "")].map(run);
    for flag in ["", " --expect-nics 1", " --expect-nics 2"] {
        let fleet = with_files(&format!("report --format json{flag}"), &reports).exits(1).json();
        let statuses: Vec<&str> = list(&fleet["hosts"]).iter().map(|host| text(&host["status"])).collect();
        assert_eq!(statuses, ["ok", "faulty", "ok", "suspect", "ok"], "{flag}");
    }
}
