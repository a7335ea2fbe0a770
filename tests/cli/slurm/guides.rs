//! Every command of `docs/guides/`, as it is written there, in a job of two CPU ranks.
//!
//! `./tpbench` is a wrapper that makes each measurement a short one on the CPU, and the model is tiny. Nothing here
//! may depend on how steady the machine is, so the wrapper tolerates slow ranks.

use std::fs;

use super::{cluster::Cluster, templates::ROOT};
use crate::support::*;

const WRAPPER: &str = r#"#!/bin/bash
case $1 in
plan | predict | doctor | topo) short=() ;;
report | compare) short=(--tolerance 900%) ;;
*) [[ $* == *--ncu* ]] || short=(--device cpu --quick --tolerance 900%) ;;
esac
exec "$TPBENCH_BINARY" "$@" "${short[@]}"
"#;

const MODEL: &str = r#"{"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512,
    "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1000, "max_position_embeddings": 128}"#;

/// What a CPU cannot do in a test's time, with what stands in for it.
const SHORTER: [(&str, &str); 7] = [
    ("--duration 30m", "--duration 0.2"),
    ("--size 512:8192", "--size 32:128"),
    ("--tokens 1024", "--tokens 32"),
    // One node of CPUs gives no GPU's memory, and no link to another node.
    (" --inter-node-bandwidth 25GB/s", ""),
    ("--gpus 256", "--gpus 8 --gpu-memory 1G --inter-node-bandwidth 10GB/s"),
    // A shared machine's rate can halve from one run to the next.
    ("--format expected >", r"--format expected | sed -E 's/,0\.[0-9]+,/,0.01,/' >"),
    // Nsight Compute needs a GPU, so a saved profile stands in for it.
    ("scripts/ncu-roofline --profile-from-start off --", "cp saved.csv roofline.csv &&"),
];

/// Runs a guide's shell blocks in order, and requires the files that it promises.
fn follow(guide: &str, files: &[&str]) -> Ran {
    let page = fs::read_to_string(format!("{ROOT}/docs/guides/{guide}.md")).unwrap();
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let commands =
        SHORTER.iter().fold(blocks.collect::<String>(), |all, (long, short)| all.replace(long, short));
    let script = format!("set -exo pipefail\nchmod +x tpbench\nln -s {ROOT}/scripts .\n{commands}");
    let cluster = Cluster::start(1);
    let job = Launch::of("salloc --ntasks=2 bash guide.sh".split(' '))
        .file("guide.sh", &script)
        .file("tpbench", WRAPPER)
        .file("config.json", MODEL)
        .file("saved.csv", crate::roofline::PROFILE)
        .env("TPBENCH_BINARY", binary());
    let ran = cluster.client(job).run();
    let last_command = ran.stderr.rsplit("\n+ ").next().unwrap();
    assert_eq!(ran.status, Some(0), "it ended at: {last_command}\n{ran}");
    assert!(!ran.stderr.contains("tpbench: warning"), "{ran}");
    for file in files {
        assert!(fs::metadata(ran.folder().join(file)).is_ok_and(|file| file.len() > 0), "no {file}: {ran}");
    }
    ran
}

#[test]
#[ignore = "needs Slurm"]
fn a_cluster_can_be_accepted() {
    let ran = follow("accept", &["fleet.html", "links.json", "site.csv"]);
    assert!(ran.stdout.contains("caught, with status 1"), "{ran}");
}

#[test]
#[ignore = "needs Slurm"]
fn a_layout_can_be_chosen() {
    let ran = follow("layout", &["plan.html"]);
    assert!(ran.stdout.contains("--tensor-model-parallel-size"), "{ran}");
}

#[test]
#[ignore = "needs Slurm"]
fn gemm_can_be_studied() {
    follow("gemm", &["study.html"]);
}

mod nsight {
    #[test]
    #[ignore = "needs Slurm and Nsight"]
    fn a_slow_step_can_be_explained() {
        let ran = super::follow("slow-step", &["step.trace.json", "kernels.html"]);
        let traces = glob::glob(&format!("{}/profiles/*/rank0.nsys-rep", ran.folder().display())).unwrap();
        assert_eq!(traces.count(), 1, "{ran}");
    }
}
