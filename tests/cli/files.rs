//! What `--output` does to the files that are there, and flags that are checked as a whole.

use std::fs;

use serde_json::{Value, json};

use crate::{
    models::tiny_llama,
    roofline::PROFILE,
    stand_ins::{Socket, topology},
    support::*,
};

const GEMM: &str = "$0 gemm --size 32 --device cpu --quick --iterations 2";

/// A shell script, in which `$0` is tpbench and `r.json` is a saved report.
fn shell(script: &str) -> Launch {
    Launch::of(["bash", "-c", &format!("set -eo pipefail; {script}")]).args([binary()]).file("r.json", REAL)
}

fn contents(ran: &Ran, name: &str) -> String {
    fs::read_to_string(ran.folder().join(name)).unwrap()
}

#[test]
fn a_link_to_standard_output_keeps_the_link_and_the_log() {
    let ran = shell(&format!(
        "ln -s /proc/self/fd/1 my; {{ echo before; {GEMM} --output my; }} > job.log; test -L my"
    ))
    .exits(0);
    let log = contents(&ran, "job.log");
    assert!(log.starts_with("before\n{") && log.contains("}\nPASSED"), "{log}");
    assert_eq!(log.matches("\"schema\"").count(), 1, "{log}");
}

#[test]
fn a_fifo_gets_the_whole_report_once() {
    let ran =
        shell(&format!("mkfifo pipe; cat pipe > copy & {GEMM} --output pipe; wait; test -p pipe")).exits(0);
    assert_eq!(read_json(&ran.folder().join("copy"))["run"]["complete"], true);
}

#[test]
fn a_private_file_behind_a_link_stays_private() {
    let script =
        "touch own; chmod 600 own; ln -s own page.html; $0 report r.json --output page.html >/dev/null";
    let ran = shell(&format!("{script}; test -L page.html; stat -c %a own")).exits(0);
    assert!(ran.stdout == "600\n" && contents(&ran, "own").contains("<html"), "{ran}");
}

#[test]
fn an_earlier_report_outlives_a_run_without_a_result() {
    let ran = shell(&format!("{GEMM} --output r.json --inject error:0")).exits(3);
    assert_eq!(contents(&ran, "r.json"), REAL);
    let ran = shell(&format!("{GEMM} --output r.json --inject stall:0 --timeout 0.2")).exits(4);
    assert!(contents(&ran, "r.json") == REAL && ran.stderr.contains("in 200 ms"), "{ran}");
    assert_eq!(read_json(&ran.folder().join("r.unfinished.json"))["run"]["outcome"], "timed_out");
    let ran = shell(&format!("{GEMM} --output r.json")).exits(0);
    assert_eq!(read_json(&ran.folder().join("r.json"))["ranks"][0]["device"]["kind"], "cpu");
}

#[test]
fn a_suffix_chooses_the_format_in_any_letter_case() {
    for (file, format) in [
        ("a.HTM", "html"),
        ("a.Prom", "prometheus"),
        ("a.csv", "csv"),
        ("a.MD", "markdown"),
        ("a.txt", "json"),
    ] {
        let ran =
            shell(&format!("$0 report r.json --output {file}; $0 report r.json --format {format} > printed"))
                .exits(0);
        assert!(
            contents(&ran, file) == contents(&ran, "printed") && ran.stdout.starts_with("PASSED"),
            "{file}"
        );
    }
}

#[test]
fn closed_pipes_lose_no_file() {
    // Once descriptor 3 is closed, the FIFO has no reader.
    let closed = "mkfifo pipe; exec 3<>pipe 4>pipe 3<&-";
    let profile = "ID,Kernel Name,gpu__time_duration.sum,dram__bytes.sum,sm__ops_path_tensor_src_fp8.sum\n,,s,,\n0,k,1,1,1\n";
    let script = format!(
        "{closed}; {GEMM} --output run.json >&4 2>&4; $0 roofline --ncu p.csv --output p.json >&4 2>&4"
    );
    let ran = shell(&script).file("p.csv", profile).exits(0);
    assert_eq!(read_json(&ran.folder().join("run.json"))["run"]["complete"], true);
    assert!(ran.folder().join("p.plots/roofline.svg").is_file());
    shell(&format!("{closed}; $0 report missing.json 2>&4")).exits(2);
}

/// A limit on file size raises its signal in the middle of the write.
#[test]
fn a_signal_leaves_no_temporary_file_and_no_half_of_a_file() {
    let script = "mkdir out; echo old > out/r.json; (ulimit -c 0 -f 4; $0 report r.json --output out/r.json) || kill -l $?";
    let ran = shell(&format!("{script}; ls -A out; cat out/r.json")).exits(0);
    assert_eq!(ran.stdout, "XFSZ\nr.json\nold\n");
}

#[test]
fn a_run_that_is_given_twice_counts_once() {
    let merged = |reports: &[Value]| with_files("report --format json", reports).exits(0).json();
    let mut earlier = real_report();
    earlier["results"].as_array_mut().unwrap().truncate(2);
    earlier["run"]["complete"] = json!(false);
    assert_eq!(merged(&[earlier, real_report(), real_report()]), merged(&[real_report()]));
}

#[test]
fn a_sites_table_is_judged_and_its_unused_row_is_named() {
    let table = "Our figures;;;\nDevice;Case;Published;Floor\n*H200*;gemm/cuda/best/bf16/*;2000,5 TFLOPS;90%\nH200;*;1T;0,9\n";
    let ran = shell("$0 report r.json --expected site.csv").file("site.csv", table).exits(0);
    let words = ran.stdout.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(words.contains("floor of 1800 TFLOP/s") && words.contains("line 4 matches nothing"), "{ran}");
}

#[test]
fn lists_that_multiply_past_the_limit_are_refused_once() {
    let launch = quick_cpu("tp --tokens 1:9000:+1 --hidden 1:9000:+1 --ffn 1:9000:+1 --dry-run");
    launch.on_ranks(2).exits(2).says_once(&["9000 of --tokens", "the limit is 100000"]);
}

#[test]
fn a_bare_number_in_an_unlikely_unit_is_refused_with_two_ways_to_write_it() {
    for (arguments, ways) in [
        ("report r.json --tolerance 0.1", ["10%", "0.1%"]),
        ("predict r.json --launch-overhead 10", ["10us", "10s"]),
        ("predict r.json --inter-node-latency 2", ["2us", "2s"]),
        ("predict r.json --intra-node-bandwidth 25", ["25GB/s", "25B/s"]),
        ("plan r.json --gpu-memory 80", ["80G", "80M"]),
        ("memtest --bytes 80", ["80G", "80M"]),
        ("burn --bytes 512", ["512G", "512M"]),
        ("roofline --ncu p.csv --peak fp32=67", ["67TFLOP/s", "67GFLOP/s"]),
        ("roofline --ncu p.csv --peak dram=4800", ["4800GB/s", "4800B/s"]),
    ] {
        tpbench(arguments).exits(2).says_once(&ways);
    }
    shell("$0 predict r.json --ranks 2 --intra-node-bandwidth 25e9 --intra-node-latency 0").exits(0);
}

#[test]
fn no_output_replaces_an_input() {
    let table = "device,case,published,floor\n*,gemm/*,1M,0.5\n";
    let xml = topology(&[Socket { gibibytes: 64, devices: String::new() }]);
    let quick = "--device cpu --quick --iterations 1";
    for (input, command) in [
        ("r.json", "$0 report . --output r.json".to_owned()),
        ("r.json", "ln r.json hard; ln -s hard soft; $0 predict r.json --ranks 1 --output soft".to_owned()),
        ("r.json", "$0 roofline --from r.json --output r.json".to_owned()),
        ("r.json", "mkdir p; ln -s ../r.json p/roofline.svg; $0 roofline --from r.json --plots p".to_owned()),
        ("roster", "$0 report . --output roster".to_owned()),
        ("site.csv", "$0 report r.json --expected site.csv --output ./site.csv".to_owned()),
        ("site.csv", "TPBENCH_EXPECTED=site.csv $0 report r.json --output site.csv".to_owned()),
        ("site.csv", format!("TPBENCH_EXPECTED=site.csv {GEMM} --output site.csv")),
        ("site.csv", format!("mpirun -n 2 {GEMM} --expected site.csv --output site.csv")),
        ("site.csv", "$0 health --device cpu --passive --expected site.csv --output site.csv".to_owned()),
        ("m/config.json", format!("$0 tp {quick} --model m --output m/config.json")),
        (
            "m/config.json",
            "$0 plan r.json --model m --gpus 1 --global-batch 1 --gpu-memory 1G --output m/config.json"
                .to_owned(),
        ),
        ("node.xml", "$0 topo --topology node.xml --output node.xml".to_owned()),
        ("p.csv", "$0 roofline --ncu p.csv --output p.csv".to_owned()),
    ] {
        let ran =
            shell(&format!("mkdir m; mv config.json m; echo vm > roster; cp {input} before; {command}"))
                .file("site.csv", table)
                .file("config.json", &tiny_llama().to_string())
                .file("node.xml", &xml)
                .file("p.csv", PROFILE)
                .env("TPBENCH_SYSFS", "nowhere")
                .exits(2);
        ran.says_once(&["would overwrite", input]);
        assert!(contents(&ran, input) == contents(&ran, "before"), "{ran}");
    }
}

#[test]
fn the_table_in_the_environment_is_read_only_by_commands_that_judge() {
    let with_table =
        |command: &str| shell(command).file("p.csv", PROFILE).env("TPBENCH_EXPECTED", "gone.csv");
    with_table("$0 report r.json").exits(2).says_once(&["TPBENCH_EXPECTED=gone.csv"]);
    with_table("$0 roofline --ncu p.csv; $0 schema; TPBENCH_EXPECTED= $0 report r.json").exits(0);
}

#[test]
fn a_suffix_chooses_the_format_of_a_health_check_too() {
    let ran =
        shell("$0 health --device cpu --passive --output node.prom").env("TPBENCH_SYSFS", "nowhere").exits(0);
    assert!(contents(&ran, "node.prom").starts_with("# HELP tpbench_"), "{ran}");
    assert!(ran.stdout.starts_with("tpbench: ok"), "{ran}");
}

#[test]
fn babelstream_prints_the_slowest_sample() {
    let arguments =
        "stream --test triad --bytes 4M --device cpu --quick --iterations 40 --format babelstream";
    let ran = tpbench(arguments).on_the_real_clock().exits(0);
    let seconds = &ran.passed_report()["results"][0]["seconds"];
    let row: Vec<&str> = ran.stdout.lines().last().unwrap().split_whitespace().collect();
    assert!(number(&seconds["max"]) > number(&seconds["p95"]), "{seconds}");
    assert_eq!(row[3], format!("{:.5}", number(&seconds["max"])));
}
