//! Every command of `docs/guides/`, as it is written there, in a job of two CPU ranks.
//!
//! `./tpbench` is a wrapper that makes each measurement a small one on the CPU, and the model is tiny. The scripted
//! clock is so slow that half an hour is some hundred GEMMs.

use std::fs;

use super::{cluster::Cluster, templates::ROOT};
use crate::{support::*, trace::model::Job};

/// One node of CPUs gives `plan` no GPU's memory, and no link to another node.
const WRAPPER: &str = r#"#!/bin/bash
case $* in
plan*--inter-node-bandwidth*) more=(--gpu-memory 80G) ;;
plan*) more=(--gpu-memory 80G --inter-node-bandwidth 25GB/s) ;;
predict* | doctor* | topo* | report* | compare* | trace* | *--ncu*) more=() ;;
*) more=(--device cpu --quick) ;;
esac
exec "$TPBENCH_BINARY" "$@" "${more[@]}"
"#;

const MODEL: &str = r#"{"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512,
    "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1000, "max_position_embeddings": 128}"#;

/// Runs a guide's shell blocks in order, and requires the files that it promises. `for_cpu` replaces the parts of
/// commands that need a GPU.
fn follow(guide: &str, for_cpu: &[(&str, &str)], files: &[&str]) -> Ran {
    let page = fs::read_to_string(format!("{ROOT}/docs/guides/{guide}.md")).unwrap();
    let mut commands: String =
        page.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0).collect();
    for (written, instead) in for_cpu {
        assert_eq!(commands.matches(written).count(), 1, "{written}");
        commands = commands.replace(written, instead);
    }
    // The shell is on the job's node, as in a batch job.
    let script = format!(
        "set -exo pipefail
         export SLURMD_NODENAME=$SLURM_JOB_NODELIST
         chmod +x tpbench
         ln -s {ROOT}/scripts .
         {commands}"
    );
    let cluster = Cluster::shared();
    let job = Launch::of("salloc --ntasks=2 bash guide.sh".split(' '))
        .file("guide.sh", &script)
        .file("tpbench", WRAPPER)
        .file("config.json", MODEL)
        .file("saved.csv", crate::roofline::PROFILE)
        .env(CLOCK, "1e7")
        .env("TPBENCH_BINARY", binary());
    let traced = Job { slow: vec![(2, 1.5)], ..Job::default() }.traces().into_iter().enumerate();
    let job =
        traced.fold(job, |job, (rank, trace)| job.file(&format!("traced{rank}.json"), &trace.to_string()));
    let ran = cluster.client(job).run();
    let last_command = ran.stderr.rsplit("\n+ ").next().unwrap();
    assert_eq!(ran.status, Some(0), "it ended at: {last_command}\n{ran}");
    assert!(!ran.stderr.contains("tpbench: warning") && !ran.stdout.contains("DEGRADED"), "{ran}");
    for file in files {
        assert!(fs::metadata(ran.folder().join(file)).is_ok_and(|file| file.len() > 0), "no {file}: {ran}");
    }
    ran
}

#[test]
#[ignore = "needs Slurm"]
fn a_cluster_can_be_accepted() {
    let ran = follow("accept", &[("--size 4096", "--size 64")], &["fleet.html", "links.json", "site.csv"]);
    assert!(
        ran.stdout.contains("caught, with status 1") && !ran.stdout.contains("has become slower"),
        "{ran}"
    );
    assert_eq!(fs::read_to_string(ran.folder().join("bad-hosts")).unwrap().trim(), "");
}

#[test]
#[ignore = "needs Slurm"]
fn a_layout_can_be_chosen() {
    let ran = follow("layout", &[], &["plan.html"]);
    assert!(ran.stdout.contains("--tensor-model-parallel-size"), "{ran}");
}

#[test]
#[ignore = "needs Slurm"]
fn gemm_can_be_studied() {
    let for_cpu = [
        ("--size 512:8192", "--size 32:128"),
        ("naive tiled register wmma mma wgmma", "naive tiled"),
        ("scripts/profile-ncu --folder=profiles/$rung --launch-count=1 --", "env"),
        ("--size 2048 --quick", "--size 32"),
        ("ncu --import profiles/$rung/rank0.ncu-rep | grep", "true"),
        ("profiles/*/rank0.ncu-rep", "saved.csv"),
    ];
    follow("gemm", &for_cpu, &["study.html", "rungs.html", "study/chunks.json"]);
}

#[test]
#[ignore = "needs Slurm"]
fn a_slow_step_can_be_explained() {
    let suite = format!("cp {ROOT}/results/h200-suite.json suite.json");
    let for_cpu = [
        (
            "srun scripts/profile-nsys --folder=traces -- python train.py",
            "mkdir traces && cp traced*.json traces",
        ),
        ("srun ./tpbench --output suite.json", &suite),
        (
            "srun --nodes=1 --ntasks=1 scripts/ncu-roofline --profile-from-start off -- python train.py",
            "cp saved.csv roofline.csv",
        ),
    ];
    let ran = follow("slow-step", &for_cpu, &["job.html", "step.json", "kernels.html"]);
    assert!(ran.stdout.contains("warning: rank 2: takes") && ran.stdout.contains("NO REGRESSION"), "{ran}");
}
