//! Jobs that cannot go on: each ends on all ranks, with its status and one message.

use crate::support::*;

#[test]
fn a_panic_on_one_rank_ends_the_job() {
    for rank in [0, 2] {
        let ran = quick_cpu(&format!("--inject panic:{rank}")).on_ranks(3).exits(3);
        ran.says_once(&[&format!("rank {rank} "), "panic"]);
        assert!(!ran.stdout.contains("PASSED"), "{ran}");
        assert_eq!(ran.report()["run"]["complete"], false);
    }
}

#[test]
fn a_panic_without_a_launcher_is_one_message() {
    quick_cpu("--inject panic:0").exits(3).says_once(&["panic"]);
}

#[test]
fn bad_usage_is_one_message_under_mpirun() {
    let cases = [
        ("--no-such-flag", "--no-such-flag"),
        ("gemm --size 0", "--size"),
        ("gemm --shape 4x4", "--shape"),
        ("--tag bare", "KEY=VALUE"),
        ("--inject corrupt", "FAULT:RANK"),
        ("--inject corrupt:3", "0 to 2"),
        ("tp --ranks 4", "--ranks 4"),
        ("--only gemm --skip gemm", "--skip"),
    ];
    for (arguments, named) in cases {
        let ran = quick_cpu(arguments).on_ranks(3).exits(2);
        ran.says_once(&[named]);
        assert!(ran.stdout.is_empty() && ran.saved().is_empty(), "{ran}");
    }
}

#[test]
fn bad_usage_without_a_launcher_names_the_flag() {
    let ran = tpbench("--no-such-flag").exits(2);
    assert!(ran.stderr.contains("--no-such-flag") && ran.stdout.is_empty(), "{ran}");
}

/// The empty list hides the GPUs of a host that has some.
#[test]
fn cuda_without_a_gpu_is_one_line() {
    let launch = || tpbench("--device cuda").env("CUDA_VISIBLE_DEVICES", "");
    let alone = launch().exits(3);
    alone.says_once(&["--device cpu"]);
    assert!(alone.stderr.lines().count() == 1 && alone.stdout.is_empty(), "{alone}");
    launch().on_ranks(2).exits(3).says_once(&["--device cpu"]);
}

/// Not even root can write below a file, or over a folder. The drill would panic in the first case.
#[test]
fn an_unwritable_output_fails_before_measuring() {
    for output in ["file/report.json", "."] {
        let launch = quick_cpu(&format!("--output {output} --inject panic:0")).file("file", "");
        let ran = launch.on_ranks(2).exits(3);
        ran.says_once(&[output, "--output"]);
        assert!(!ran.stderr.contains("panic") && ran.stdout.is_empty(), "{ran}");
    }
}

#[test]
fn a_run_in_which_nothing_can_run_says_why() {
    let cases = [("p2p --test bw --bytes 8", "two ranks"), ("stream --test copy --bytes 65536G", "memory")];
    for (arguments, why) in cases {
        let ran = quick_cpu(arguments).exits(3);
        let report = ran.report();
        assert_eq!(report["run"]["outcome"], "nothing_ran");
        assert_eq!(report["results"][0]["status"], "skipped");
        assert!(text(&report["results"][0]["reason"]).contains(why) && ran.stdout.contains(why), "{ran}");
    }
}
