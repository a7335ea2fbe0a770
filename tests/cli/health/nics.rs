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
            .ends_with("has 3 NIC ports up, where 4 are expected; down: mlx5_3:1")
    );
    assert!(line(&expecting(Sysfs::empty())).ends_with("a NIC is missing"));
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
