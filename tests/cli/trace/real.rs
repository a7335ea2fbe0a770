//! Real jobs' traces in `$TPBENCH_TEST_DATA/traces`, whose times were worked out apart from tpbench.

use std::{env, path::Path};

use serde_json::Value;

use super::{assert_within, causes, finding};
use crate::support::*;

const TOLERANCE: f64 = 0.005;

/// A folder's report, which must have these compute times in ms.
fn report(folder: &str, compute: &[f64]) -> Option<Value> {
    let Some(data) = env::var_os("TPBENCH_TEST_DATA") else {
        say_skipped("TPBENCH_TEST_DATA is not set");
        return None;
    };
    let path = Path::new(&data).join("traces").join(folder).canonicalize().unwrap();
    let report = tpbench("trace --format json").args([path]).exits(0).json();
    assert_eq!(list(&report["trace"]["ranks"]).len(), compute.len());
    for (rank, milliseconds) in list(&report["trace"]["ranks"]).iter().zip(compute) {
        assert_within(&rank["compute_seconds"], milliseconds / 1e3, TOLERANCE);
    }
    Some(report)
}

#[test]
fn each_planted_cause_is_found() {
    for (folder, compute, elapsed, code, ranks) in [
        ("ddp-healthy", [182.616, 182.444, 184.311, 185.160], 208.8, "compute_bound", &[][..]),
        ("ddp-slow-gpu", [179.787, 182.138, 267.632, 179.833], 288.6, "slow_rank", &[2]),
        ("ddp-uneven-lengths", [162.143, 230.602, 163.298, 226.401], 308.4, "uneven_work", &[]),
        ("tp2-dp2-healthy", [27.604, 27.581, 27.177, 27.072], 273.8, "exposed_communication", &[]),
        ("nsys-ddp-late-data", [173.608, 157.600, 172.540, 174.169], 496.9, "late_rank", &[1]),
        ("nsys-tp2-dp2-slow-gpu", [42.065, 25.594, 26.127, 25.805], 441.1, "slow_rank", &[0]),
    ] {
        let Some(report) = report(folder, &compute) else { return };
        let first = &report["findings"][0];
        assert_eq!((text(&first["code"]), &counts(&first["ranks"])[..]), (code, ranks), "{folder}");
        assert_eq!(causes(&report).len(), usize::from(first["severity"] == "warning"), "{folder}");
        assert_eq!(list(&report["trace"]["steps"]).len(), 6, "{folder}");
        assert_within(&report["trace"]["seconds"], elapsed / 1e3, TOLERANCE);
    }
}

#[test]
fn other_peoples_traces_give_their_figures() {
    let Some(dlrm) = report("dlrm-8-ranks", &[1.034, 1.246, 1.068, 1.240, 1.126, 1.041, 1.051, 1.059]) else {
        return;
    };
    assert_eq!(causes(&dlrm), []);
    for (factor, value) in [("load_balance", 0.889), ("communication", 0.101), ("orchestration", 0.626)] {
        assert_within(&dlrm["trace"]["pop"][factor], value, TOLERANCE);
    }

    let two = report("two-of-128-ranks", &[210.320, 271.973]).unwrap();
    assert_eq!(finding(&two, "missing_ranks")["figures"]["world_size"], 128);
    for (rank, overlapped) in list(&two["trace"]["ranks"]).iter().zip([0.1495, 0.1993]) {
        assert_within(
            &rank["exposed_communication_seconds"],
            (1.0 - overlapped) * number(&rank["communication_seconds"]),
            TOLERANCE,
        );
    }

    let one_file = report("nsys-2-gpus-one-file", &[253.691, 256.096]).unwrap();
    finding(&one_file, "no_steps");
    for (rank, seconds) in list(&one_file["trace"]["ranks"]).iter().zip([0.017_173, 0.008_229]) {
        assert_within(&rank["exposed_communication_seconds"], seconds, TOLERANCE);
    }
}
