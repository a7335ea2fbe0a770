//! Launching tpbench in a folder of its own and under a time limit, and reading what it leaves.

use std::{
    collections::BTreeSet,
    env,
    ffi::{OsStr, OsString},
    fmt, fs,
    io::{self, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::{PoisonError, RwLock},
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::TempDir;

/// Only a hang takes this long.
const LIMIT_SECONDS: &str = "120";
/// What `timeout` exits with when it ends the command.
const TIMED_OUT: i32 = 124;

/// Open MPI 4 and 5 otherwise refuse root and more ranks than cores, linger after a failure, and spend 0.2 s of
/// each start looking for fabrics. Its waiting ranks would spin on cores that other tests' jobs need. UCX would warn of
/// made-up NICs on standard output.
const MPI_SETTINGS: [(&str, &str); 8] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("OMPI_MCA_odls_base_sigkill_timeout", "0"),
    ("OMPI_MCA_mtl", "^psm,psm2,ofi"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ("UCX_LOG_FILE", "stderr"),
];

/// Commands run on a scripted clock at `RATE`, unless a test gives this variable another value.
pub const CLOCK: &str = "TPBENCH_SCRIPTED_CLOCK";
/// FLOP or bytes per second.
pub const RATE: f64 = 1e10;

/// Commands share it for reading. One whose test depends on real time takes it for writing.
static MACHINE: RwLock<()> = RwLock::new(());

/// What a kernel or a transfer of so many FLOP or bytes takes on the scripted clock.
pub fn scripted_seconds(size: usize) -> f64 {
    (1e6 + size as f64) / RATE
}

/// What `--inject slow-link` adds to a transfer.
pub fn link_delay(bytes: usize) -> f64 {
    1e-3 + 1e-9 * bytes as f64
}

/// The binary under test.
pub fn binary() -> PathBuf {
    let path = env::var_os("TPBENCH_BINARY").unwrap_or_else(|| env!("CARGO_BIN_EXE_tpbench").into());
    fs::canonicalize(&path).unwrap_or_else(|error| panic!("{path:?}: {error}: set TPBENCH_BINARY to tpbench"))
}

/// Says that the running test leaves something out. It is shown even though the test passes.
#[expect(clippy::explicit_write, reason = "the test runner would capture eprintln")]
pub fn say_skipped(why: &str) {
    let thread = std::thread::current();
    writeln!(io::stderr(), "SKIPPED {}: {why}", thread.name().unwrap_or("a test")).unwrap();
}

/// A command that has not run yet.
pub struct Launch {
    words: Vec<OsString>,
    environment: Vec<(String, OsString)>,
    folder: TempDir,
    expected: Expected,
    is_alone: bool,
}

/// What a report that passes may hold.
struct Expected {
    outcome: &'static str,
    /// Part of each reason for which a case may be skipped.
    skips: Vec<&'static str>,
}

/// tpbench with these arguments, which are split at spaces.
pub fn tpbench(arguments: &str) -> Launch {
    Launch::of([binary()]).args(arguments.split_whitespace())
}

/// A short run on the CPU.
pub fn quick_cpu(arguments: &str) -> Launch {
    tpbench(&format!("{arguments} --device cpu --quick --iterations 2"))
}

impl Launch {
    /// Any program, with its arguments.
    pub fn of(words: impl IntoIterator<Item: Into<OsString>>) -> Self {
        Self {
            words: Vec::new(),
            environment: vec![(CLOCK.to_owned(), RATE.to_string().into())],
            folder: TempDir::new().unwrap(),
            expected: Expected { outcome: "passed", skips: Vec::new() },
            is_alone: false,
        }
        .args(words)
    }

    pub fn args(mut self, words: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.words.extend(words.into_iter().map(Into::into));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Puts a file in the folder that the command runs in.
    pub fn file(self, name: &str, contents: &str) -> Self {
        fs::write(self.folder.path().join(name), contents).unwrap();
        self
    }

    /// Lets a report that passes hold cases that were skipped with this in their reason.
    pub fn may_skip(mut self, reason: &'static str) -> Self {
        self.expected.skips.push(reason);
        self
    }

    /// Requires the outcome `degraded` in place of `passed`: every result is right, but some hardware is accused.
    pub fn degraded(mut self) -> Self {
        self.expected.outcome = "degraded";
        self
    }

    /// Keeps other tests' commands from running meanwhile, for a test of a short timeout or of how long this one takes.
    pub fn alone(mut self) -> Self {
        self.is_alone = true;
        self
    }

    /// Really measures, and so runs alone.
    pub fn on_the_real_clock(self) -> Self {
        self.env(CLOCK, "").alone()
    }

    /// Runs the command through another, such as a launcher.
    pub fn under(mut self, wrapper: &str) -> Self {
        self.words.splice(0..0, wrapper.split_whitespace().map(Into::into));
        self
    }

    pub fn on_ranks(self, ranks: usize) -> Self {
        self.under(&format!("mpirun -n {ranks} --bind-to none"))
    }

    /// Runs the command, which must end by itself.
    #[track_caller]
    pub fn run(self) -> Ran {
        let mut command = Command::new("timeout");
        command.args(["--kill-after=10", LIMIT_SECONDS]).args(&self.words).current_dir(self.folder.path());
        leave_any_allocation(&mut command);
        command.envs(MPI_SETTINGS).envs(self.environment).stdin(Stdio::null());
        let (output, took) = {
            let _whole = self.is_alone.then(|| MACHINE.write().unwrap_or_else(PoisonError::into_inner));
            let _shared = (!self.is_alone).then(|| MACHINE.read().unwrap_or_else(PoisonError::into_inner));
            let started = Instant::now();
            (command.output().expect("coreutils' timeout is on PATH"), started.elapsed())
        };
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let ran = Ran {
            status: output.status.code(),
            stdout,
            stderr,
            took,
            words: self.words,
            folder: self.folder,
            expected: self.expected,
        };
        assert!(ran.status.is_some_and(|status| status != TIMED_OUT), "it hung or was killed: {ran}");
        ran
    }

    /// Runs the command, which must end with `status`.
    #[track_caller]
    pub fn exits(self, status: i32) -> Ran {
        let ran = self.run();
        assert_eq!(ran.status, Some(status), "{ran}");
        ran
    }

    /// Runs a job that times out before MPI has started. MPICH's launcher then reports the signal that it ended the
    /// other ranks with, and Open MPI's the rank's own status.
    #[track_caller]
    pub fn times_out_starting(self) -> Ran {
        if is_open_mpi() {
            return self.exits(4);
        }
        let ran = self.run();
        assert_ne!(ran.status, Some(0), "{ran}");
        ran
    }

    /// Runs the command, in which every case must pass, and gives its report.
    #[track_caller]
    pub fn passes(self) -> Value {
        self.exits(0).passed_report()
    }
}

pub fn is_open_mpi() -> bool {
    Launch::of(["mpirun", "--version"]).run().stdout.contains("Open MPI")
}

/// Hides the user's Slurm job and defaults, so that a test never reaches a real cluster.
pub fn leave_any_allocation(command: &mut Command) {
    let is_slurms = |name: &str| ["SLURM_", "SBATCH_", "SRUN_"].iter().any(|prefix| name.starts_with(prefix));
    for (name, _) in env::vars_os().filter(|(name, _)| is_slurms(&name.to_string_lossy())) {
        command.env_remove(name);
    }
}

/// A command that has ended.
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub took: Duration,
    words: Vec<OsString>,
    folder: TempDir,
    expected: Expected,
}

impl fmt::Display for Ran {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { status, stdout, stderr, words, .. } = self;
        write!(out, "{words:?} gave {status:?}\n-- stdout\n{stdout}-- stderr\n{stderr}")
    }
}

impl Ran {
    /// The folder that it ran in.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// The files in the default place of reports.
    pub fn saved(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.folder().join("results")).into_iter().flatten();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    /// The one report that it saved in the default place.
    #[track_caller]
    pub fn report(&self) -> Value {
        let saved = self.saved();
        assert_eq!(saved.len(), 1, "{saved:?} after {self}");
        read_json(&saved[0])
    }

    /// Its report, in which every case must have passed, but for allowed skips and the links of a lone rank.
    #[track_caller]
    pub fn passed_report(&self) -> Value {
        let report = self.report();
        assert!(
            report["run"]["outcome"] == self.expected.outcome && report["run"]["complete"] == true,
            "{self}"
        );
        let alone = (list(&report["ranks"]).len() == 1).then_some(&"needs two ranks");
        for result in list(&report["results"]).iter().filter(|result| result["status"] != "passed") {
            let allowed = self
                .expected
                .skips
                .iter()
                .chain(alone)
                .any(|reason| text(&result["reason"]).contains(reason));
            assert!(result["status"] == "skipped" && allowed, "{result:#}\n{self}");
        }
        report
    }

    /// All of its standard output, as one JSON document.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self}"))
    }

    /// Asserts that tpbench gave exactly one error message, with all these parts.
    #[track_caller]
    pub fn says_once(&self, parts: &[&str]) {
        let messages: Vec<&str> = self.stderr.lines().filter(|line| line.starts_with("tpbench: ")).collect();
        assert_eq!(messages.len(), 1, "{self}");
        for part in parts {
            assert!(messages[0].contains(part), "the message lacks `{part}`: {self}");
        }
    }
}

#[track_caller]
pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[track_caller]
pub fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is not a list"))
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

#[track_caller]
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

#[track_caller]
pub fn count(value: &Value) -> usize {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count")) as usize
}

#[track_caller]
pub fn counts(value: &Value) -> Vec<usize> {
    list(value).iter().map(count).collect()
}

/// The numbers of a list such as `0-3,8`.
pub fn ids(ranges: &str) -> BTreeSet<usize> {
    let expand = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().unwrap()..=last.parse().unwrap()
    };
    ranges.split(',').flat_map(expand).collect()
}

/// A benchmark's results, of which there must be some.
#[track_caller]
pub fn results_of<'a>(report: &'a Value, benchmark: &str) -> Vec<&'a Value> {
    let results: Vec<&Value> =
        list(&report["results"]).iter().filter(|result| result["benchmark"] == benchmark).collect();
    assert!(!results.is_empty(), "no {benchmark} in {report:#}");
    results
}

pub fn has_label(result: &Value, label: &str) -> bool {
    list(&result["labels"]).iter().any(|given| given == label)
}

#[track_caller]
pub fn assert_close(got: &Value, want: f64) {
    assert!((number(got) - want).abs() <= 1e-9 * want.abs(), "{got} is not {want}");
}

/// Asserts a figure that follows from scripted times, which are rounded to nanoseconds.
#[track_caller]
pub fn assert_scripted(got: &Value, want: f64) {
    assert!((number(got) - want).abs() <= 1e-5 * want, "{got} is not {want}");
}

/// The suite on one H200, as the first release saved it.
pub const REAL: &str = include_str!("../fixtures/report-v1.json");

pub fn real_report() -> Value {
    serde_json::from_str(REAL).unwrap()
}

/// A command on saved reports, which follow its other arguments.
pub fn with_files(command: &str, reports: &[Value]) -> Launch {
    let add = |launch: Launch, (index, report): (usize, &Value)| {
        launch.file(&format!("{index}.json"), &report.to_string()).args([format!("{index}.json")])
    };
    reports.iter().enumerate().fold(tpbench(command), add)
}
