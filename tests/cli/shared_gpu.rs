//! Several ranks on one GPU, as nearly as it comes to a real node: side by side under MPS, and over a CUDA-aware MPI.
//!
//! `scripts/test-gpu` runs these. `TPBENCH_TEST_CUDA_MPI` is a line of shell that puts a CUDA-aware MPI on the paths.

use std::env;

use serde_json::Value;
use tempfile::TempDir;

use crate::{
    block::{BOTH_WAYS, ON_GPU, check_blocks},
    gpu::{on_first_gpu, quick_gpu},
    profiling::Kit,
    replicas::check_replicas,
    suite::check_suite,
    support::*,
};

const MPS_CONTROL: &str = "nvidia-cuda-mps-control";

/// A private MPS daemon, which is stopped when this is dropped.
struct Mps(TempDir);

impl Mps {
    fn start() -> Option<Self> {
        let mps = Self(TempDir::new().unwrap());
        // The daemon would hold the test's pipes open.
        if mps.control("-d &>/dev/null").status != Some(0) {
            say_skipped(&format!("{MPS_CONTROL} is not on PATH, or cannot start"));
            return None;
        }
        Some(mps)
    }

    fn client(&self, launch: Launch) -> Launch {
        launch.env("CUDA_MPS_PIPE_DIRECTORY", self.0.path()).env("CUDA_MPS_LOG_DIRECTORY", self.0.path())
    }

    fn control(&self, rest: &str) -> Ran {
        self.client(Launch::of(["bash", "-c", &format!("{MPS_CONTROL} {rest}")])).run()
    }

    #[track_caller]
    fn assert_has_served(&self) {
        assert!(!self.control("<<<get_server_list").stdout.trim().is_empty(), "the ranks did not use MPS");
    }
}

impl Drop for Mps {
    fn drop(&mut self) {
        self.control("<<<quit");
    }
}

#[track_caller]
fn assert_all_passed(report: &Value, benchmark: &str) {
    results_of(report, benchmark)
        .iter()
        .for_each(|result| assert_eq!(result["status"], "passed", "{result:#}"));
}

#[test]
#[ignore = "needs a GPU"]
fn the_suite_passes_on_four_ranks_under_mps_and_copies_between_every_pair() {
    let Some(mps) = Mps::start() else { return };
    let report = check_suite(&mps.client(quick_gpu("--share-gpu")).on_ranks(4).exits(0), 4, "cuda");
    mps.assert_has_served();
    let pairs =
        results_of(&report, "copy").into_iter().filter_map(|result| result["pairs"].as_array()).flatten();
    let mut pairs: Vec<_> = pairs.map(|pair| counts(&pair["ranks"])).collect();
    pairs.sort();
    let every_pair =
        (0..4).flat_map(|from| (0..4).filter(move |&to| to != from).map(move |to| vec![from, to]));
    assert_eq!(pairs, every_pair.collect::<Vec<_>>());
}

const FUSED: &str =
    "tp --layer mlp --sequence-parallel --tokens 2056 --hidden 1024 --ffn 4104 --overlap fused --share-gpu";

#[test]
#[ignore = "needs a GPU"]
fn eight_ranks_run_under_mps() {
    let Some(mps) = Mps::start() else { return };
    assert_all_passed(&mps.client(quick_gpu(&format!("{FUSED} --comm mpi"))).on_ranks(8).passes(), "tp");
    mps.assert_has_served();
}

/// Each rank has a quarter of the SMs, so all four GEMMs run at once and the flags really race.
#[test]
#[ignore = "needs a GPU"]
fn fused_overlap_is_right_again_and_again_under_mps() {
    let Some(mps) = Mps::start() else { return };
    let flags = FUSED.replace("2056", "1024:2048:+128");
    let launch =
        mps.client(quick_gpu(&format!("{flags} --comm mpi"))).env("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "24");
    let report = launch.on_ranks(4).passes();
    assert_eq!(results_of(&report, "tp").len(), 9);
    assert_all_passed(&report, "tp");
}

/// On four ranks, each pair shares a KV head.
fn check_block_on_two_and_four_ranks(command: &str) {
    let Some(mps) = Mps::start() else { return };
    let block = format!("{command} {ON_GPU} --heads 4 --kv-heads 2 {BOTH_WAYS} --comm mpi --share-gpu");
    for ranks in [2, 4] {
        let launch = quick_gpu(&format!("{block} --overlap none,backward,chunked,fused --chunks 3"));
        check_blocks(&mps.client(launch).on_ranks(ranks).passes(), ranks, 8);
    }
    mps.assert_has_served();
}

#[test]
#[ignore = "needs a GPU"]
fn the_block_is_right_on_two_and_four_ranks_under_mps() {
    check_block_on_two_and_four_ranks("tp");
}

#[test]
#[ignore = "needs a GPU"]
fn the_fp8_block_is_right_on_two_and_four_ranks_under_mps() {
    check_block_on_two_and_four_ranks("tp --dtype fp8");
}

#[test]
#[ignore = "needs a GPU"]
fn trace_agrees_with_tp_on_two_ranks_under_mps() {
    let Some(mps) = Mps::start() else { return };
    let launch = |block: &str| mps.client(on_first_gpu(&format!("{block} --share-gpu --comm nccl")));
    Kit::new().assert_trace_agrees(2, launch);
    mps.assert_has_served();
}

/// With sequence parallelism, the layer's collectives and the replicas' all-reduces are in flight at once. On eight
/// ranks, each pair of a replica shares a KV head.
#[test]
#[ignore = "needs a GPU"]
fn replicas_are_right_on_four_and_eight_ranks_under_mps_with_nccl() {
    let Some(mps) = Mps::start() else { return };
    let block = "--tokens 192 --seq-len 64 --hidden 136 --ffn 200 --heads 4 --kv-heads 2 --head-dim 64";
    let scale = format!("scale {block} --sequence-parallel --mode strong --comm nccl --share-gpu");
    for (ranks, tp, overlaps) in [(4, 2, "backward,fused"), (8, 4, "backward")] {
        let launch = quick_gpu(&format!("{scale} --tp {tp} --ranks {ranks} --overlap {overlaps}"));
        let report = mps.client(launch).on_ranks(ranks).passes();
        check_replicas(&report, tp, &vec![ranks; overlaps.split(',').count()]);
    }
    mps.assert_has_served();
}

/// The A100's kernel then runs in waves.
#[test]
#[ignore = "needs a GPU"]
fn a_tiled_gemm_is_right_when_it_leaves_sms_to_nccl() {
    let layer = "tp --layer column --tokens 2050 --hidden 520 --ffn 8200 --kernel mma --overlap backward";
    let report = quick_gpu(&format!("{layer} --comm-sms 16,60 --share-gpu")).on_ranks(2).passes();
    assert_all_passed(&report, "tp");
}

fn over_cuda_aware_mpi(launch: Launch) -> Option<Launch> {
    let Ok(setup) = env::var("TPBENCH_TEST_CUDA_MPI") else {
        say_skipped("TPBENCH_TEST_CUDA_MPI names no CUDA-aware MPI");
        return None;
    };
    Some(
        launch
            .on_ranks(2)
            .file("with-mpi", &format!("set -e\n{setup}\nexec \"$@\"\n"))
            .under("bash with-mpi"),
    )
}

/// MPI maps its peer's buffers in `p2p` and `collective`, and `fused` then has to map new ones.
#[test]
#[ignore = "needs a GPU"]
fn the_suite_passes_over_a_cuda_aware_mpi_with_nothing_staged() {
    let Some(launch) = over_cuda_aware_mpi(quick_gpu("--share-gpu")) else { return };
    let report = check_suite(&launch.exits(0), 2, "cuda");
    assert_all_passed(&report, "p2p");
    assert!(!results_of(&report, "p2p").iter().any(|result| has_label(result, "staged")), "{report:#}");
    let tried =
        results_of(&report, "tp").into_iter().filter_map(|result| result["resolved"]["trials"].as_array());
    let tried: Vec<_> = tried.collect();
    let has_fused = |trials: &&Vec<Value>| trials.iter().any(|trial| trial["overlap"] == "fused");
    assert!(!tried.is_empty() && tried.iter().all(has_fused), "{tried:#?}");
}
