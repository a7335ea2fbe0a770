//! `--kernel blas`, with Debian's OpenBLAS and with stand-ins.

use serde_json::Value;
use tempfile::TempDir;

use crate::{
    stand_ins,
    support::{Launch, assert_scripted, count, list, number, quick_cpu, text, tpbench},
};

const VARIABLE: &str = "TPBENCH_BLAS";
const OPENBLAS: &str = "libopenblas.so.0";
const STAND_IN: &str = include_str!("stand_ins/blas.c");

fn with_openblas(arguments: &str) -> Launch {
    quick_cpu(arguments).env(VARIABLE, OPENBLAS)
}

fn doctors_item(library: &str) -> Value {
    let items = tpbench("doctor --format json").env(VARIABLE, library).exits(0).json();
    list(&items).iter().find(|item| item["name"] == "BLAS").unwrap().clone()
}

#[test]
fn openblas_is_right_in_every_type_and_layout_and_is_the_baseline() {
    let ran = with_openblas("gemm --kernel best,blas --layout nt,nn,tn --shape 37x53x29,1x3x5").exits(0);
    let report = ran.passed_report();
    assert_eq!(list(&report["results"]).len(), 24);
    for [best, blas] in list(&report["results"]).as_chunks().0 {
        assert!(text(&blas["resolved"]["library"]).starts_with("OpenBLAS 0."), "{blas:#}");
        assert!(
            best["resolved"].get("library").is_none() && best["metrics"].get("ratio_to_cublas").is_none()
        );
        let ratio = number(&blas["seconds"]["median"]) / number(&best["seconds"]["median"]);
        assert_scripted(&best["metrics"]["ratio_to_blas"], ratio);
        assert_scripted(&best["metrics"]["ratio_to_blas_interval"]["low"], ratio);
    }
    assert!(ran.stdout.contains("/BLAS") && !ran.stdout.contains("cuBLAS"), "{ran}");
}

#[test]
fn it_takes_the_ranks_cores_whatever_its_variables_say() {
    for (ranks, asked) in [(1, "1"), (2, "64")] {
        let launch = with_openblas("gemm --kernel blas --size 128 --dtype fp32").on_ranks(ranks);
        let report = launch.env("OPENBLAS_NUM_THREADS", asked).env("OMP_NUM_THREADS", asked).passes();
        let threads = count(&report["results"][0]["resolved"]["threads"]);
        assert!(list(&report["ranks"]).iter().any(|rank| rank["threads"] == threads), "{report:#}");
    }
}

#[test]
fn a_burn_in_repeats_its_results_and_catches_a_flipped_bit() {
    let burn = "burn --kernel blas --size 128";
    let report = with_openblas(burn).passes();
    assert!(text(&report["results"][0]["resolved"]["library"]).contains(OPENBLAS));
    with_openblas(&format!("{burn} --inject bitflip:0")).exits(1);
}

#[test]
fn any_cblas_runs_with_either_width_of_integer_and_a_wrong_one_fails() {
    let folder = TempDir::new().unwrap();
    for (flags, status) in
        [("-DINT=int -DERROR=0", 0), ("-DINT=long -DERROR=0", 0), ("-DINT=int -DERROR=1", 1)]
    {
        let library = stand_ins::build(STAND_IN, flags, folder.path(), "libsite.so");
        let ran = quick_cpu("gemm --kernel best,blas --shape 37x53x29").env(VARIABLE, &library).exits(status);
        for [best, blas] in list(&ran.report()["results"]).as_chunks().0 {
            assert_eq!(best["status"], "passed");
            assert_eq!(blas["status"] == "passed", status == 0, "{blas:#}");
            assert_eq!(best["metrics"].get("ratio_to_blas").is_some(), status == 0, "{best:#}");
            assert_eq!(blas["resolved"]["library"], format!("CBLAS ({})", library.display()));
        }
    }
}

#[test]
fn a_library_that_is_missing_or_no_cblas_is_skipped_with_the_fix() {
    for (library, cause) in [("/nowhere/libblas.so", "No such file"), ("libm.so.6", "has no cblas_sgemm")] {
        let launch = quick_cpu("gemm --kernel best,blas --size 32 --dtype fp32").env(VARIABLE, library);
        let report = launch.may_skip("path in TPBENCH_BLAS").passes();
        let reason = text(&report["results"][1]["reason"]);
        assert!(reason.contains(library) && reason.contains(cause), "{reason}");
        let item = doctors_item(library);
        assert!(text(&item["found"]).contains(cause) && text(&item["fix"]).contains(VARIABLE), "{item}");
    }
}

#[test]
fn doctor_finds_an_installed_library_by_itself() {
    let item = doctors_item("");
    assert!(text(&item["found"]).contains(".so.") && item.get("fix").is_none(), "{item}");
}
