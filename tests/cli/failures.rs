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
        ("collective --dtype fp8", "--dtype"),
        ("gemm --format osu", "`tpbench p2p` or `tpbench collective`"),
    ];
    for (arguments, named) in cases {
        let ran = quick_cpu(arguments).on_ranks(3).exits(2);
        ran.says_once(&[named]);
        assert!(ran.stdout.is_empty() && ran.saved().is_empty(), "{ran}");
    }
}

/// The drill would panic in the first case.
#[test]
fn a_format_that_does_not_fit_the_command_is_refused_before_measuring() {
    let cases = [
        ("--format osu", "p2p"),
        ("topo --format osu", "p2p"),
        ("topo --topology node.xml --format osu", "p2p"),
        ("p2p --format nccl-tests", "collective"),
        ("collective --format babelstream", "stream"),
        ("stream --format node-burn", "burn"),
    ];
    for (arguments, fitting) in cases {
        let ran = tpbench(&format!("{arguments} --device cpu --inject panic:0")).exits(2);
        ran.says_once(&["--format", &format!("`tpbench {fitting}`")]);
        assert!(ran.stdout.is_empty() && ran.saved().is_empty(), "{ran}");
    }
}

#[test]
fn bad_sizes_are_refused_with_their_cause() {
    let cases = [
        ("2X", "not a size"),
        ("-1", "not a size"),
        ("", "not a size"),
        ("99999999999G", "too large"),
        ("1:8:x1", "never advances"),
        ("1:8:+0", "never advances"),
        ("8:1", "above its end"),
    ];
    for (size, cause) in cases {
        for command in ["p2p", "collective", "stream"] {
            let ran = quick_cpu(&format!("{command} --bytes={size}")).exits(2);
            assert!(ran.stderr.contains("--bytes") && ran.stderr.contains(cause), "{ran}");
            assert!(ran.stdout.is_empty() && ran.saved().is_empty(), "{ran}");
        }
    }
}

#[test]
fn a_transfer_that_memory_cannot_hold_is_refused_with_the_bytes_needed_and_free() {
    for command in ["p2p --test bibw", "collective --op all-reduce"] {
        let ran = quick_cpu(&format!("{command} --bytes 16T")).on_ranks(2).exits(3);
        assert!(ran.stdout.contains("needs 64.0 TiB of host memory for 2 rank(s)"), "{ran}");
        assert!(ran.stdout.contains("is free"), "{ran}");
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
