//! The profiling wrappers. `NSYS` and `NCU` name the profilers where the wrappers would not find them.

use std::{
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use include_dir::{Dir, include_dir};
use itertools::Itertools;
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

static KERNELS: Dir = include_dir!("$CARGO_MANIFEST_DIR/kernels");

/// The files that the wrappers need, since these tests also run away from the checkout.
pub struct Kit(TempDir);

impl Kit {
    pub fn new() -> Self {
        let kit = Self(TempDir::new().unwrap());
        ["scripts", "kernels"].iter().for_each(|name| fs::create_dir(kit.0.path().join(name)).unwrap());
        KERNELS.extract(kit.0.path().join("kernels")).unwrap();
        kit.add("lib.sh", include_str!("../../scripts/lib.sh"));
        kit.add("profile-lib.sh", include_str!("../../scripts/profile-lib.sh"));
        kit.add("profile-nsys", include_str!("../../scripts/profile-nsys"));
        kit.add("profile-ncu", include_str!("../../scripts/profile-ncu"));
        kit
    }

    fn add(&self, name: &str, script: &str) -> PathBuf {
        let path = self.0.path().join("scripts").join(name);
        fs::write(&path, script).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o755)).unwrap();
        path
    }

    /// The words that go before a program.
    fn wrapper(&self, tool: &str, options: &str) -> String {
        format!("bash {}/scripts/profile-{tool} {options} --", self.0.path().display())
    }

    fn which(&self, tool: &str) -> String {
        Launch::of(self.wrapper(tool, "--which").split(' ')).exits(0).stdout.trim().to_owned()
    }

    /// Runs a block under nsys, and asserts that `trace` gives its POP tree within 2 points.
    #[track_caller]
    pub fn assert_trace_agrees(&self, ranks: usize, launch: impl FnOnce(&str) -> Launch) {
        let block = "tp --layer block --device cuda --tokens 8192 --seq-len 4096 --hidden 2048 --ffn 8192 --heads 16 \
            --kv-heads 4 --overlap none --regime burst --iterations 9 --profile";
        let ran = launch(block).under(&self.wrapper("nsys", "--trace=cuda,nvtx")).on_ranks(ranks).exits(0);
        let report = ran.passed_report();
        let traced = tpbench("trace --format json").env("NSYS", self.which("nsys"));
        let traced = traced.args([ran.folder().join("profiles")]).exits(0).json();
        let own = &report["results"][0]["pop"]["device"];
        let seen = &traced["trace"]["pop"];
        println!("tp {own}\ntrace {seen}");
        assert_eq!(list(&traced["trace"]["steps"]).len(), 9);
        for factor in ["parallel", "load_balance", "communication", "orchestration"] {
            assert!((number(&own[factor]) - number(&seen[factor])).abs() <= 0.02, "{factor}");
        }
    }

    /// The traces that a run left, which must be `expected` in number, in the order of their names.
    #[track_caller]
    fn traces(&self, ran: &Ran, expected: usize) -> Vec<Trace> {
        let files = profiles(ran);
        assert!(
            files.len() == expected && files.iter().all(|name| name.ends_with(".nsys-rep")),
            "{files:?}; a .qdstrm means that nsys lacks libdw or libelf: {ran}"
        );
        let export = |name: &String| {
            let path = ran.folder().join("profiles").join(name);
            let database = path.with_extension("sqlite");
            let nsys = Launch::of([self.which("nsys")]).args(["export", "--type=sqlite", "--output"]);
            nsys.args([&database, &path]).exits(0);
            Trace(database)
        };
        files.iter().map(export).collect()
    }
}

fn profiles(ran: &Ran) -> Vec<String> {
    let entries = fs::read_dir(ran.folder().join("profiles")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).sorted().collect()
}

/// An NVTX range or a call, in nanoseconds.
#[derive(Debug)]
struct Event {
    name: String,
    start: f64,
    end: f64,
    payload: Option<u64>,
}

impl Event {
    fn holds(&self, inner: &Self) -> bool {
        self.start <= inner.start && inner.end <= self.end
    }
}

fn named<'a>(events: &'a [Event], name: &str) -> Vec<&'a Event> {
    events.iter().filter(|event| event.name == name).collect()
}

/// A trace as nsys exports it.
struct Trace(PathBuf);

impl Trace {
    fn rows(&self, query: &str) -> Value {
        let script = "import json, sqlite3, sys
print(json.dumps(sqlite3.connect(sys.argv[1]).execute(sys.argv[2]).fetchall()))";
        Launch::of(["python3", "-c", script]).args([self.0.as_path(), Path::new(query)]).exits(0).json()
    }

    /// From a query for a name, a start, an end and a payload.
    fn events(&self, query: &str) -> Vec<Event> {
        let event = |row: &Value| Event {
            name: text(&row[0]).to_owned(),
            start: number(&row[1]),
            end: number(&row[2]),
            payload: row[3].as_u64(),
        };
        list(&self.rows(query)).iter().map(event).collect()
    }

    /// The closed ranges that have registered names.
    fn ranges(&self) -> Vec<Event> {
        self.events(
            "SELECT value, start, end, uint64Value FROM NVTX_EVENTS JOIN StringIds ON id = textId WHERE end NOT NULL",
        )
    }

    #[track_caller]
    fn assert_only_timed_steps(&self) {
        let ranges = self.ranges();
        assert!(!named(&ranges, "step").is_empty(), "{ranges:#?}");
        let untimed =
            |range: &Event| ["set-up", "warm-up", "check"].iter().any(|name| range.name.starts_with(name));
        assert!(!ranges.iter().any(untimed), "{ranges:#?}");
    }
}

const LAYER: &str =
    "tp --layer column --tokens 128 --hidden 256 --ffn 512 --overlap none --comm mpi --profile";

/// Runs a wrapper around `echo` with a profiler that prints its command line.
fn with_stand_in(kit: &Kit, tool: &str, options: &str) -> Launch {
    let profiler = kit.add("profiler", "#!/bin/sh\necho \"[$CUDA_VISIBLE_DEVICES] $*\"\n");
    Launch::of(["echo", "bare"]).under(&kit.wrapper(tool, options)).env(&tool.to_uppercase(), profiler)
}

#[test]
fn the_wrappers_know_their_rank_under_every_launcher() {
    let kit = Kit::new();
    for variable in ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"] {
        for (tool, options) in [("nsys", "--ranks=0,4-7"), ("ncu", "--rank=5")] {
            let on = |rank| with_stand_in(&kit, tool, options).env(variable, rank).exits(0).stdout;
            assert!(on("5").contains("=profiles/rank5 "), "{tool} under {variable}");
            assert_eq!(on("3"), "bare\n");
        }
    }
}

#[test]
fn gpu_metrics_hold_nsys_to_one_gpu_and_the_program_keeps_all() {
    let kit = Kit::new();
    let ran = with_stand_in(&kit, "nsys", "--gpu-metrics --cpu-counters=2,3")
        .env("TPBENCH_BINARY", kit.add("tpbench", "#!/bin/sh\necho GPU-2\n"))
        .env("CUDA_VISIBLE_DEVICES", "0,1,2,3")
        .exits(0);
    for part in ["[GPU-2] profile", "-devices=cuda-visible", "-events=2,3", "DEVICES=0,1,2,3 echo bare"] {
        assert!(ran.stdout.contains(part), "no `{part}`: {ran}");
    }
}

#[test]
fn the_wrappers_refuse_what_would_waste_a_run() {
    let kit = Kit::new();
    for (tool, options, fix) in [
        ("nsys", "--ranks=first", "write one like 0,4-7"),
        ("nsys", "--ranks=4", "choose from 0 to 3"),
        ("nsys", "--capture=all", "--capture=nvtx or --capture=cuda"),
        ("nsys", "--capture=nvtx", "give tpbench --capture"),
        ("nsys", "./program", "put -- before the program"),
        ("ncu", "--rank=0,1", "write --rank=N"),
        ("ncu", "", "give tpbench --profile"),
    ] {
        let ran = Launch::of(["./tpbench"]).under(&kit.wrapper(tool, options)).env("PMI_SIZE", "4").exits(2);
        assert!(ran.stderr.contains(fix), "{ran}");
    }
    let ran = with_stand_in(&kit, "nsys", "").env("NSYS", "./absent").exits(3);
    assert!(ran.stderr.contains("set it to the path of nsys"), "{ran}");
}

mod nsight {
    use super::*;

    #[test]
    #[ignore = "needs Nsight"]
    fn each_rank_has_nested_ranges_with_payloads_around_its_mpi_calls() {
        let kit = Kit::new();
        let ran = quick_cpu(LAYER).under(&kit.wrapper("nsys", "--page-faults")).on_ranks(2).exits(0);
        let report = ran.passed_report();
        assert!(has_label(&report["results"][0], "profiled"));
        assert_eq!(profiles(&ran), ["rank0.nsys-rep", "rank1.nsys-rep"]);
        for trace in kit.traces(&ran, 2) {
            let ranges = trace.ranges();
            let nest = [
                "tpbench",
                text(&report["results"][0]["case"]),
                "timed",
                "measured",
                "step",
                "all-reduce dX",
            ]
            .map(|name| *named(&ranges, name).last().unwrap_or_else(|| panic!("no {name}: {ranges:#?}")));
            assert!(nest.is_sorted_by(|outer, inner| outer.holds(inner)), "{nest:#?}");
            assert_eq!(nest[5].payload, Some(128 * 256 * 4));
            // The warm-up and the baseline have steps too.
            let samples = count(&report["results"][0]["seconds"]["samples"]);
            assert_eq!(named(&ranges, "measured").len(), samples);
            assert!(named(&ranges, "step").len() > samples);
            assert_eq!(named(&ranges, "Y")[0].payload, Some(2 * 128 * 256 * 512 / 2));

            let calls = trace.events(
                "SELECT value, start, end, size FROM MPI_COLLECTIVES_EVENTS JOIN StringIds ON id = textId",
            );
            let call = calls.iter().find(|call| nest[5].holds(call)).unwrap_or_else(|| panic!("{calls:#?}"));
            assert!(call.name.to_lowercase().ends_with("allreduce"), "{call:?}");
        }
    }

    #[test]
    #[ignore = "needs Nsight"]
    fn a_chosen_rank_captures_only_the_timed_steps() {
        let kit = Kit::new();
        let wrapper = kit.wrapper("nsys", "--ranks=1 --capture=nvtx");
        let ran = quick_cpu(&format!("{LAYER} --capture")).under(&wrapper).on_ranks(2).exits(0);
        ran.passed_report();
        assert!(profiles(&ran).iter().all(|name| name.starts_with("rank1.")), "{ran}");
        kit.traces(&ran, 1)[0].assert_only_timed_steps();
    }

    /// Without a driver ncu starts no program, but it reads its options first.
    #[test]
    #[ignore = "needs Nsight"]
    fn ncu_takes_the_wrappers_options() {
        let kit = Kit::new();
        let said = |options| {
            let ran = Launch::of(["echo", "--capture"]).under(&kit.wrapper("ncu", options)).run();
            ran.stdout + &ran.stderr
        };
        assert!(said("--no-such=1").contains("unrecognised option"));
        let output = said("");
        assert!(output.contains("CUDA driver") || output.contains("No kernels were profiled"), "{output}");
    }
}

mod gpu {
    use super::*;
    use crate::gpu::{on_first_gpu, quick_gpu};

    fn traced_layer(kit: &Kit, options: &str, flags: &str) -> Ran {
        quick_gpu(&format!("{LAYER} --kernel mma {flags}"))
            .under(&kit.wrapper("nsys", options))
            .on_ranks(1)
            .run()
    }

    /// Whether the driver keeps its counters from this user.
    fn lacks_counters(ran: &Ran) -> bool {
        let lacks = format!("{ran}").contains("ERR_NVGPUCTRPERM");
        if lacks {
            say_skipped("the driver keeps the GPU's counters for administrators");
        }
        lacks
    }

    /// Each GEMM's range holds a launch, and the last step's kernels run before the timed range ends.
    #[track_caller]
    fn assert_kernels_in_their_ranges(trace: &Trace) {
        let gemms = |times: &str| {
            trace.events(&format!(
                "SELECT s.value, {times}.start, {times}.end, k.correlationId FROM CUPTI_ACTIVITY_KIND_KERNEL k
                 JOIN CUPTI_ACTIVITY_KIND_RUNTIME r ON r.correlationId = k.correlationId
                 JOIN StringIds s ON s.id = k.shortName WHERE s.value LIKE 'gemm%' ORDER BY k.start"
            ))
        };
        let (ranges, launches, kernels) = (trace.ranges(), gemms("r"), gemms("k"));
        let all = format!("{ranges:?}\nlaunches {launches:?}\nkernels {kernels:?}");
        let products = ["Y", "dX", "dW"].map(|name| named(&ranges, name));
        assert!(products.iter().all(|ranges| !ranges.is_empty()), "{all}");
        let products = products.concat();
        for product in &products {
            assert!(launches.iter().any(|launch| product.holds(launch)), "{product:?} is empty: {all}");
        }
        let timed = *named(&ranges, "timed").last().unwrap_or_else(|| panic!("{all}"));
        let in_timed = launches.iter().zip(&kernels).filter(|(launch, _)| timed.holds(launch)).collect_vec();
        assert!(in_timed.len() >= 3, "{all}");
        for (launch, kernel) in in_timed {
            assert!(products.iter().any(|product| product.holds(launch)), "{launch:?} has no range: {all}");
            // The GPU's clock is matched to the host's only so well.
            assert!(timed.start - 1e5 <= kernel.start && kernel.end <= timed.end + 1e5, "{kernel:?}: {all}");
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn nsys_finds_the_kernels_inside_their_ranges() {
        let kit = Kit::new();
        let ran = traced_layer(&kit, "", "");
        ran.passed_report();
        assert_kernels_in_their_ranges(&kit.traces(&ran, 1)[0]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn trace_agrees_with_tp_on_one_rank() {
        Kit::new().assert_trace_agrees(1, on_first_gpu);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn nsys_captures_the_timed_steps_through_the_profiler_api() {
        let kit = Kit::new();
        let ran = traced_layer(&kit, "--capture=cuda", "--capture");
        ran.passed_report();
        let trace = &kit.traces(&ran, 1)[0];
        trace.assert_only_timed_steps();
        assert_kernels_in_their_ranges(trace);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn nsys_samples_the_ranks_gpu() {
        let kit = Kit::new();
        let ran = traced_layer(&kit, "--gpu-metrics --gpu-metrics-frequency=100", "");
        if lacks_counters(&ran) {
            return;
        }
        ran.passed_report();
        assert!(count(&kit.traces(&ran, 1)[0].rows("SELECT count(*) FROM GPU_METRICS")[0][0]) > 0, "{ran}");
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn ncu_saves_a_timed_kernel_with_its_source() {
        let kit = Kit::new();
        let gemm = quick_gpu("gemm --kernel tiled --dtype fp32 --size 256 --profile --capture");
        let ran =
            gemm.under(&kit.wrapper("ncu", "--section=SourceCounters --launch-count=1")).on_ranks(1).run();
        if lacks_counters(&ran) {
            return;
        }
        ran.passed_report();
        assert_eq!(profiles(&ran), ["rank0.ncu-rep"], "{ran}");
        let ncu = kit.which("ncu");
        // The report must hold the source itself.
        drop(kit);
        let import = Launch::of([&ncu, "--page=source", "--print-source=cuda,sass", "--import"]);
        let shown = import.args([ran.folder().join("profiles/rank0.ncu-rep")]).exits(0);
        for part in ["gemm_tiled", "tiled.cu", "__syncthreads"] {
            assert!(shown.stdout.contains(part), "no `{part}`: {ran}\n{shown}");
        }
    }

    /// `--profile` knows Nsight Compute by this variable.
    #[test]
    #[ignore = "needs a GPU"]
    fn ncu_marks_the_environment_of_its_program() {
        let ran = Launch::of(["/usr/bin/env"]).under(&Kit::new().wrapper("ncu", "")).run();
        let names = ran.stdout.lines().filter_map(|line| Some(line.split_once('=')?.0)).collect_vec();
        assert!(names.contains(&"NV_COMPUTE_PROFILER_PERFWORKS_DIR"), "{names:?}\n{}", ran.stderr);
    }
}
