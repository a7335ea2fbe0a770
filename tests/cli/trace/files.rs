//! Traces as tools write them and people copy them, and files that are no traces.

use std::{fs, io::Write, path::Path};

use flate2::{Compression, write::GzEncoder};
use rusqlite::{Connection, params};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{assert_within, causes, finding, model::Job};
use crate::support::*;

const SECRET: &str = "hf_not_for_the_report";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// `tpbench trace` on one file.
fn read(name: &str, bytes: &[u8]) -> Ran {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    tpbench("trace --format json").args([folder.path().join(name)]).run()
}

/// The same traces as one export of Nsight Systems, with only the tables that it needs.
fn export(path: &Path, traces: &[Value], rank: usize) {
    let database = Connection::open(path).unwrap();
    let on_gpu = "start, end, deviceId, globalPid, correlationId, streamId";
    let tables = format!(
        "BEGIN; CREATE TABLE StringIds (id INTEGER PRIMARY KEY, value UNIQUE);
         CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL ({on_gpu}, demangledName, gridX, gridY DEFAULT 1, gridZ DEFAULT 1);
         CREATE TABLE CUPTI_ACTIVITY_KIND_GRAPH_TRACE ({on_gpu});
         CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, globalTid, correlationId);
         CREATE TABLE NVTX_EVENTS (start, end, globalTid, text, textId);
         CREATE TABLE META_DATA_CAPTURE (name, value);
         INSERT INTO META_DATA_CAPTURE VALUES ('PROCESS_0:ENVIRONMENT_VARIABLE', 'HF_TOKEN=\"{SECRET}\"'),
             ('PROCESS_0:ENVIRONMENT_VARIABLE', 'LOCAL_RANK=\"9\"'), ('PROCESS_0:ENVIRONMENT_VARIABLE', 'RANK=\"{rank}\"');"
    );
    database.execute_batch(&tables).unwrap();
    for (device, trace) in (0_i64..).zip(traces) {
        let process = (100 - device) << 24;
        for event in list(&trace["traceEvents"]) {
            let start = (1e3 * number(&event["ts"])) as i64;
            let end = start + (1e3 * number(&event["dur"])) as i64;
            let name = text(&event["name"]);
            let id = event["args"]["correlation"].as_i64();
            database.execute("INSERT OR IGNORE INTO StringIds (value) VALUES (?)", [name]).unwrap();
            match text(&event["cat"]) {
                "kernel" => database.execute(
                    "INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL SELECT ?, ?, ?, ?, ?, 7, id, ?, 1, 1 FROM StringIds WHERE value = ?",
                    params![start, end, device, process, id, number(&event["args"]["grid"][0]), name],
                ),
                "cuda_runtime" => database.execute("INSERT INTO CUPTI_ACTIVITY_KIND_RUNTIME VALUES (?, ?, ?)", params![start, process + 5, id]),
                "user_annotation" => database.execute("INSERT INTO NVTX_EVENTS VALUES (?, ?, ?, ?, NULL)", params![start, end, process + 5, name]),
                _ => Ok(0),
            }
            .unwrap();
        }
    }
    database.execute_batch("COMMIT").unwrap();
}

#[test]
fn nsight_systems_gives_the_same_answer_from_one_file_or_many_and_keeps_its_environment() {
    let job = Job { late: vec![(3, 2, 9000.0)], range: "iteration ", ..Job::default() };
    let folder = TempDir::new().unwrap();
    let at = |name: &str| folder.path().join(name);
    fs::create_dir(at("many")).unwrap();
    export(&at("one.sqlite"), &job.traces(), 0);
    for (rank, trace) in job.traces().chunks(1).enumerate() {
        export(&at(&format!("many/report{}.sqlite", 9 - rank)), trace, rank);
    }
    fs::write(at("many/report9.nsys-rep"), "its export is read in its place").unwrap();
    let kineto = job.report();
    for path in ["one.sqlite", "many"] {
        let ran = tpbench("trace --format json").args([at(path)]).exits(0);
        let report = ran.json();
        assert_eq!(causes(&report), [("late_rank", vec![3])]);
        for figure in ["/seconds", "/pop/parallel", "/ranks/3/idle_seconds", "/collectives/0/waiting_seconds"]
        {
            assert_within(
                report["trace"].pointer(figure).unwrap(),
                number(kineto["trace"].pointer(figure).unwrap()),
                1e-4,
            );
        }
        assert!(!ran.stdout.contains(SECRET) && ran.stderr.is_empty(), "{ran}");
    }

    let whole = fs::read(at("one.sqlite")).unwrap();
    read("cut.sqlite", &whole[..whole.len() / 2]).says_once(&["cut short", "nsys profile"]);
    let graphs = "INSERT INTO CUPTI_ACTIVITY_KIND_GRAPH_TRACE SELECT start, end, deviceId, globalPid, correlationId, streamId \
        FROM CUPTI_ACTIVITY_KIND_KERNEL; DROP TABLE CUPTI_ACTIVITY_KIND_KERNEL";
    Connection::open(at("one.sqlite")).unwrap().execute_batch(graphs).unwrap();
    let opaque = tpbench("trace --format json").args([at("one.sqlite")]).exits(0).json();
    assert_eq!(causes(&opaque), []);
    assert!(text(&opaque["findings"][0]["action"]).contains("--cuda-graph-trace=node"));
}

#[test]
fn a_report_of_nsight_systems_is_exported_by_nsys() {
    let folder = TempDir::new().unwrap();
    export(&folder.path().join("export"), &Job::default().traces(), 0);
    let stand_in = format!(
        "#!/bin/sh\n[ \"$1 $2 $3\" = 'export --type=sqlite --output' ] && cp {}/export \"$4\"",
        folder.path().display()
    );
    let launch = |nsys: &str| {
        let launch = Launch::of(["sh", "-c", "chmod +x nsys && exec $0 trace job.nsys-rep"]).args([binary()]);
        launch.file("nsys", &stand_in).file("job.nsys-rep", "opaque").env("NSYS", nsys)
    };
    assert!(launch("./nsys").exits(0).stdout.contains("on 4 ranks"));
    launch("./absent").exits(2).says_once(&["needs nsys", "nsys export --type=sqlite"]);
    launch("false").exits(2).says_once(&["nsys cannot export it"]);
}

/// The trace is several times the reader's window.
#[test]
fn every_spelling_of_a_trace_gives_the_same_figures() {
    let mut trace = Job { replicas: 1, steps: 80, ..Job::default() }.traces().remove(0);
    let plain = trace.to_string();
    let pretty = format!("\u{feff}{trace:#}\n").replace('\n', "\r\n");
    let old = plain
        .replace("\"kernel\"", "\"Kernel\"")
        .replace("cuda_runtime", "Runtime")
        .replace("user_annotation", "Operator");
    let unescaped = plain.replace(r#""name":"silu","#, "\"name\": \"silu<\"\\q\t\">\", \"pid\": 0,");
    let events = trace["traceEvents"].as_array_mut().unwrap();
    events.reverse();
    events.push(
        json!({"ph": "X", "cat": "gpu_user_annotation", "name": "ProfilerStep#3", "ts": 1e9, "dur": 1e5}),
    );
    events.push(json!({"ph": "X", "cat": "cuda_sync", "name": 7, "ts": "soon", "args": {"stream": "0x0"}}));
    events.push(
        json!({"ph": "X", "cat": "gpu_memset", "name": "stray", "ts": 1e9, "dur": 1, "args": {"device": 3}}),
    );
    let halves = plain.as_bytes().split_at(plain.len() / 2);
    let clean = read("0.json", plain.as_bytes()).json();
    for (spelling, bytes) in [
        ("gzip in two parts", [gzip(halves.0), gzip(halves.1)].concat()),
        ("UTF-16", pretty.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("an editor's", pretty.into_bytes()),
        ("old", old.into_bytes()),
        ("unescaped", unescaped.into_bytes()),
        ("reversed, with other events", trace.to_string().into_bytes()),
    ] {
        let report = read("0.json", &bytes).json();
        assert_eq!(list(&report["trace"]["ranks"]).len(), 1, "{spelling}");
        for figure in ["/seconds", "/ranks/0/compute_seconds", "/steps/79/seconds", "/kernels/2/seconds"] {
            assert_within(
                report["trace"].pointer(figure).unwrap(),
                number(clean["trace"].pointer(figure).unwrap()),
                1e-6,
            );
        }
    }
}

#[test]
fn a_file_that_is_no_usable_trace_is_refused_with_its_cause() {
    let trace = Job::default().traces()[0].to_string();
    let packed = gzip(trace.as_bytes());
    let spaces = gzip(&vec![b' '; 16 << 20]);
    let long_name = format!("{{\"traceEvents\": [{{\"name\": \"{}\"}}]}}", "n".repeat(40 << 20));
    for (bytes, cause) in [
        (&b""[..], "it is empty"),
        (&trace.as_bytes()[..trace.len() / 2], "cut short"),
        (&trace.as_bytes()[..trace.len() - 1], "cut short"),
        (&packed[..packed.len() - 4], "cut short"),
        (b"rank,seconds\n0,1\n", "neither PyTorch's JSON nor"),
        (REAL.as_bytes(), "no traceEvents"),
        (trace.replace("\"kernel\"", "\"cpu_op\"").as_bytes(), "no GPU events"),
        (trace.repeat(2).as_bytes(), "goes on after"),
        (trace.replace("\"dur\":5.0", "\"dur\":1e300").as_bytes(), "impossible time"),
        (trace.replace("\"dur\":5.0", "\"dur\":\"long\"").as_bytes(), "at byte"),
        (trace.replace("\"world_size\":4", "\"world_size\":4000000000").as_bytes(), "limit of 1048576 ranks"),
        (&gzip(long_name.as_bytes()), "limit of 16 MiB"),
        (&spaces.repeat(64), "limit of 256 MiB"),
    ] {
        let ran = read("bad.json", bytes);
        assert_eq!(ran.status, Some(2), "{cause}: {ran}");
        ran.says_once(&["bad.json", cause, "torch.profiler.profile"]);
    }
    tpbench("trace .").exits(2).says_once(&["holds no .json"]);
    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len(65 << 30).unwrap();
    tpbench("trace").args([sparse.path()]).exits(2).says_once(&["the limit is 64 GiB"]);
}

#[test]
fn in_a_folder_a_bad_file_is_named_and_the_rest_are_read() {
    let job = Job { slow: vec![(3, 1.5)], ..Job::default() };
    let ran = job
        .launch("trace . 0.json --format json")
        .file("1.json", "{\"traceEvents\": [")
        .file("notes.txt", "")
        .exits(0);
    ran.says_once(&["1.json", "cut short"]);
    let report = ran.json();
    assert_eq!(causes(&report), [("slow_rank", vec![3])]);
    assert!(text(&finding(&report, "not_measured")["message"]).contains("1.json"));
    assert!(text(&finding(&report, "missing_ranks")["message"]).contains("rank 1"));

    job.launch("trace .")
        .file("again.json", &job.traces()[2].to_string())
        .exits(2)
        .says_once(&["again.json", "both of rank 2"]);
    job.launch("trace . --output 2.json").exits(2).says_once(&["overwrite the input"]);
}
