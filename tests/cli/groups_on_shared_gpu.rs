//! Collectives in strided groups over NCCL and staged MPI, with all ranks on one GPU.

use itertools::Itertools;

use crate::{p2p::gpu::shared_gpu, support::*};

const COLLECTIVE: &str = "collective --op all-reduce,reduce,send-recv --comm mpi,nccl --cuda-aware no";

/// The format of nccl-tests also runs each call in place.
#[test]
#[ignore = "needs a GPU"]
fn reduce_and_send_recv_are_right_in_a_ring_of_three() {
    let flags = "--bytes 8,100001 --dtype fp32,bf16 --format nccl-tests";
    let report = shared_gpu(&format!("{COLLECTIVE} {flags}"), 3).passes();
    assert_eq!(results_of(&report, "collective").len(), 24);
}

#[test]
#[ignore = "needs a GPU"]
fn a_dropped_rank_spoils_only_its_receivers_in_strided_groups() {
    let launch = shared_gpu(&format!("{COLLECTIVE} --bytes 4K --stride 2 --inject drop:3"), 4);
    let report = launch.exits(1).report();
    let wrong = list(&report["results"]).iter().map(|result| counts(&result["check"]["failed_ranks"]));
    assert_eq!(wrong.collect_vec(), [vec![1, 3], vec![1, 3], vec![1], vec![1], vec![1], vec![1]]);
}
