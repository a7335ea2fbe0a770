//! The HTML report, in a real browser.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use itertools::Itertools;
use serde_json::{Value, json};

use crate::{simulator::*, suite::check_summary, support::*, trace::model::Job};

const PLANTED: &str = "</script><a id=planted href=\"#planted\">$x$</a>";
const WIDE: usize = 1240;
/// Chromium makes no window narrower than this.
const NARROW: usize = 500;
const ROOFLINE: &str = include_str!("../../results/h200-roofline.json");

/// What `inspect.js` finds in a page, which must have no script error, colliding labels or clutter.
#[track_caller]
fn browse(page: &str, width: usize) -> Value {
    let seen = inspect(page, width);
    assert_eq!(seen["faults"], json!([]));
    assert_eq!(seen["planted"], 0);
    seen
}

/// `CHROMIUM` names the browser.
fn inspect(page: &str, width: usize) -> Value {
    // The block keeps its names apart from those of the page's script.
    let page = page.replacen(
        "<body>",
        &format!("<body><script>'use strict'; {{ {} }}</script>", include_str!("inspect.js")),
        1,
    );
    let quiet = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update \
                 --disable-sync --disable-quic --user-data-dir=profile --virtual-time-budget=60000";
    // SAFETY: geteuid has no preconditions.
    let as_root = unsafe { libc::geteuid() } == 0;
    let browser =
        Launch::of([env::var("CHROMIUM").unwrap_or("chromium".into())]).args(quiet.split_whitespace());
    let ran = browser
        .args(as_root.then_some("--no-sandbox"))
        .args([&format!("--window-size={width},1000"), "--dump-dom", "page.html"])
        .file("page.html", &page)
        .exits(0);
    let body = ran.stdout.split_once("<body>").and_then(|(_, rest)| rest.split_once("</body>"));
    serde_json::from_str(body.unwrap_or_default().0.trim()).expect("the page was inspected")
}

fn page_of(reports: &[Value]) -> String {
    with_files("report --format html", reports).run().stdout
}

fn strings(value: &Value) -> Vec<&str> {
    list(value).iter().map(text).collect()
}

/// The first figure of a section.
#[track_caller]
fn figure_in<'a>(seen: &'a Value, section: &str) -> &'a Value {
    let found = list(&seen["figures"]).iter().find(|figure| figure["section"] == section);
    found.unwrap_or_else(|| panic!("no figure in {section}: {}", seen["sections"]))
}

/// GH200 nodes, named as on Alps. Up to 64 of them have all their links measured.
fn fleet(hosts: usize, faults: &[Planted]) -> Value {
    let mut cases = suite(&GH200, hosts);
    for case in &mut cases {
        if let (Case::P2p { link: "inter-node", pairs, .. }, ..=64) = (case, hosts) {
            *pairs = "all";
        }
    }
    let cluster = Cluster { faults: faults.to_vec(), ..Cluster::new(GH200, hosts, 1) };
    cluster
        .run(0..hosts, &cases, 0)
        .named(|host| format!("nid{host:06}"))
        .under_switches(HOSTS_PER_SWITCH)
        .json
}

/// Rank 42's GPU and the switch `leaf5` are slow. The report stays in `target/tmp/`, for the figures of docs/figures.md.
fn faulty_fleet(hosts: usize) -> PathBuf {
    let gpu = Planted::new(Fault::Slow(Resource::Compute), Reach::Part, 42, 1.3);
    let switch =
        Planted::new(Fault::Slow(Resource::Nic), Reach::Switch, 5 * HOSTS_PER_SWITCH * GH200.gpus, 1.8);
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("fleet-{hosts}.json"));
    fs::write(&path, format!("{:#}", fleet(hosts, &[gpu, switch]))).unwrap();
    path
}

#[test]
#[ignore = "needs Chromium"]
fn the_inspection_finds_a_script_error_and_labels_that_collide() {
    let labels = "<text x=40 y=40>one</text><text transform='translate(45 50) rotate(-45)'>two</text>\
                  <text y=90 x=290>three</text>";
    let seen = inspect(&format!("<body><svg width=300>{labels}</svg><script>missing()</script>"), WIDE);
    let faults = strings(&seen["faults"]);
    assert!(
        matches!(faults[..], [error, "'two' covers 'one'", "'three' is cut off"] if error.contains("missing")),
        "{faults:?}"
    );
}

#[test]
#[ignore = "needs Chromium"]
fn the_inspection_finds_a_table_that_is_cut_off() {
    let table = "<div style='overflow-x:auto'><table width=1300><tr><th>wide<tr><td>1</table></div>";
    assert_eq!(inspect(&format!("<body>{table}"), WIDE)["faults"], json!(["the table of 'wide' is cut off"]));
}

/// Its tables are the widest, with a column for each sensor.
#[test]
#[ignore = "needs Chromium"]
fn the_suite_on_several_gpus_has_no_table_that_is_cut_off() {
    let on_gpu = |gpu: usize| {
        let mut report: Value = serde_json::from_str(include_str!("../../results/h200-suite.json")).unwrap();
        report["run"]["id"] = json!(gpu.to_string());
        report["ranks"][0]["host"] = json!(format!("nid{gpu:06}"));
        report
    };
    let reports = [0, 1].map(on_gpu);
    assert_eq!(browse(&page_of(&reports), WIDE)["verdict"], "No fault found on 2 hosts");
    check_summary(&with_files("report", &reports).exits(0));
}

#[test]
#[ignore = "needs Chromium"]
fn a_study_of_gemm_opens_with_its_rate_and_its_charts_have_one_kind_of_axis() {
    let ladder = include_str!("../../results/h200-ladder.json");
    let seen = browse(&page_of(&[ROOFLINE, ladder].map(|text| serde_json::from_str(text).unwrap())), WIDE);
    assert!(
        text(&seen["verdict"]).starts_with("GEMM: ") && text(&seen["verdict"]).ends_with("× cuBLAS"),
        "{seen}"
    );
    // Only a logarithmic axis has a unit at each tick. By itself, the chart of fp32 would be linear.
    let charts = list(&seen["figures"]).iter().filter(|figure| figure["section"] == "GEMM");
    let are_logarithmic = charts.map(|chart| strings(&chart["words"]).contains(&"20 TFLOP/s"));
    assert_eq!(are_logarithmic.collect_vec(), [true, true]);
}

#[test]
#[ignore = "needs Chromium"]
fn a_trace_opens_with_its_cause_and_shows_kernels_names_as_text() {
    let job = Job { slow: vec![(2, 1.5)], gemm_name: PLANTED, ..Job::default() };
    let seen = browse(&job.launch("trace . --format html").exits(0).stdout, WIDE);
    assert_eq!(seen["verdict"], "A slow GPU holds the job back: rank 2");
    let slow = strings(&figure_in(&seen, "Steps")["slow"]);
    assert!(slow.len() == job.steps && slow.iter().all(|cell| cell.starts_with("rank 2,")), "{slow:?}");
}

#[test]
#[ignore = "needs Chromium"]
fn a_fleet_opens_with_its_bad_hosts_and_a_slow_switch_is_a_block() {
    let report = read_json(&faulty_fleet(64));
    let seen = browse(&page_of(std::slice::from_ref(&report)), WIDE);
    let under_switch = (40..48).map(|node| format!("nid{node:06}")).collect_vec();
    let first_screen = strings(&seen["firstScreen"]);
    assert_eq!(
        (&seen["verdict"], &seen["hosts"]),
        (&json!("1 of 64 hosts is faulty: nid000010"), &json!(64))
    );
    // The switch is to blame for its hosts' links, so they are only suspect.
    let suspect = under_switch.iter().map(|host| format!("{host}: suspect"));
    for status in suspect.chain(["nid000010: faulty".to_owned()]) {
        assert!(first_screen.contains(&status.as_str()), "{first_screen:?}");
    }
    assert!(!first_screen.iter().any(|line| line.contains("power cap")), "{first_screen:?}");

    // Before any click, the panel has the slow rank's own rate in the case that it lists first.
    let row = strings(&seen["panel"]["rows"][1]);
    assert_eq!(
        (&seen["panel"]["name"], row[0]),
        (&json!("nid000010"), "cuda gemm best fp64 nt 4096x4096x4096 burst")
    );
    let rate = 2.0 * 4096_f64.powi(3) / number(&report["results"][0]["per_rank"]["seconds"][42]) / 1e12;
    assert!((row[4].parse::<f64>().unwrap() - rate).abs() < 0.1, "{row:?} lacks {rate}");
    let clicked = &seen["lastPanel"];
    assert!(
        matches!(strings(&clicked["findings"])[..], [only] if only.contains("switch leaf5")),
        "{clicked}"
    );
    assert!(text(&clicked["rows"][1][0]).contains("inter-node"), "{clicked}");

    let matrix = figure_in(&seen, "Links");
    let slow = strings(&matrix["slow"]);
    assert_eq!(slow.len(), 64 * 64 - 56 * 56 - 8, "every link of the switch's hosts, but none inside them");
    assert!(
        slow.iter().all(|link| under_switch.iter().any(|host| link.contains(host.trim_start_matches("nid"))))
    );
    assert!(strings(&matrix["words"]).contains(&"nid000040"), "{}", matrix["words"]);
}

#[test]
#[ignore = "needs Chromium"]
fn slow_hosts_are_red_even_where_they_are_the_majority() {
    let mut report = fleet(4, &[]);
    report["results"].as_array_mut().unwrap().truncate(1);
    let times = report["results"][0]["per_rank"]["seconds"].as_array_mut().unwrap();
    times[4..].iter_mut().for_each(|time| *time = json!(2.0 * number(time)));
    let seen = browse(&page_of(&[report]), WIDE);
    assert_eq!(list(&seen["accused"]).len(), 3);
    assert_eq!(list(&figure_in(&seen, "Hosts")["slow"]).len(), 3);
}

#[test]
#[ignore = "needs Chromium"]
fn a_healthy_fleet_with_odd_names_has_nothing_red_and_fits_a_narrow_window() {
    let mut report = fleet(12, &[]);
    for rank in report["ranks"].as_array_mut().unwrap() {
        rank["host"] = json!(match count(&rank["rank"]) / 4 {
            0 => PLANTED.to_owned(),
            1 => "W".repeat(200),
            node => format!("rack-12-chassis-4-blade-{node}.hall-b.cluster.example.org"),
        });
    }
    let seen = browse(&page_of(&[report]), NARROW);
    assert_eq!((&seen["verdict"], &seen["accused"]), (&json!("No fault found on 12 hosts"), &json!([])));
    assert!(list(&seen["figures"]).iter().all(|figure| list(&figure["slow"]).is_empty()));
    let names = strings(&figure_in(&seen, "Hosts")["words"]);
    assert!(names.iter().any(|name| name.ends_with("blade-11")), "{names:?}");
}

#[test]
#[ignore = "needs Chromium"]
fn ten_thousand_ranks_fit_5_mb_and_the_slow_one_is_on_the_first_screen() {
    let page = tpbench("report --format html").args([faulty_fleet(2688)]).exits(0).stdout;
    assert!(page.len() < 5_000_000, "{}", page.len());
    let seen = browse(&page, WIDE);
    assert_eq!((&seen["hosts"], &seen["panel"]["name"]), (&json!(2688), &json!("nid000010")));
    let first_screen = strings(&seen["firstScreen"]);
    assert!(
        first_screen.iter().any(|line| line.contains("slow_rank rank 42 (nid000010)")),
        "{first_screen:?}"
    );
    let close_up = figure_in(&seen, "Links");
    assert!(strings(&close_up["words"]).contains(&"nid000043"), "{close_up}");
}

#[test]
#[ignore = "needs Chromium"]
fn absent_hosts_are_unchecked_and_lead_to_their_finding() {
    let mut report = real_report();
    report["run"]["complete"] = json!(false);
    let ran = with_files("report --format html --expect-hosts vm,n[1-20]", &[report]).exits(3);
    let seen = browse(&ran.stdout, WIDE);
    assert_eq!(seen["verdict"], "The run did not finish, and 21 of 21 hosts are unchecked");
    assert!(matches!(strings(&seen["lastPanel"]["findings"])[..], [only] if only.contains("did not finish")));
}

#[test]
#[ignore = "needs Chromium"]
fn every_section_is_drawn_and_a_hosts_name_stays_text() {
    let commands = [
        "gemm --kernel naive,tiled,best --dtype fp32 --size 16,32,64",
        "attention --kernel blocked,best --tokens 64 --seq-len 16,32,64",
        "p2p --bytes 1K:4K",
        "collective --op all-reduce --bytes 8:8K",
        "scale --kernel tiled,best --mode strong --tokens 32",
        "burn",
    ];
    let reports =
        commands.map(|command| quick_cpu(command).env("TPBENCH_HOST", PLANTED).on_ranks(2).passes());
    let seen = browse(&page_of(&reports), WIDE);
    assert!(
        text(&seen["verdict"]).contains(PLANTED) && seen["panel"]["name"] == PLANTED,
        "{}",
        seen["verdict"]
    );
    for (section, words) in [
        ("GEMM", &["naive", "tiled", "best", "M = N = K"][..]),
        ("Attention", &["blocked", "best", "sequence length"]),
        ("Scaling", &["tiled", "best", "ideal"]),
        ("Point to point", &["4 KiB"]),
        ("Collectives", &["8 B", "time"]),
        ("Inside a step", &["overlap none, queue 0"]),
        ("Burn-in", &[]),
    ] {
        let figure = figure_in(&seen, section);
        assert!(words.iter().all(|word| strings(&figure["words"]).contains(word)), "{figure}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn the_page_and_the_file_have_one_roofline_with_every_point_and_roof_named() {
    let ran = tpbench("roofline --from r.json --format html").file("r.json", ROOFLINE).exits(0);
    let on_page = figure_in(&browse(&ran.stdout, WIDE), "Roofline").clone();
    let svg = fs::read_to_string(ran.folder().join("r.plots/roofline.svg")).unwrap();
    let in_file = browse(&format!("<body><section><h2></h2><figure><figcaption></figcaption>{svg}"), WIDE);
    assert_eq!(in_file["figures"][0]["tooltips"], on_page["tooltips"]);

    let words = strings(&on_page["words"]);
    let kernels = strings(&on_page["tooltips"]).into_iter().filter_map(|tooltip| tooltip.lines().next());
    let kernels = kernels.filter(|kernel| !kernel.starts_with("sweep")).collect_vec();
    assert!(kernels.len() > 10, "{kernels:?}");
    for name in
        kernels.into_iter().chain(["DRAM:", "L2:", "L1 and shared:", "fp64:", "tensor bf16:", "tensor fp16:"])
    {
        assert!(words.iter().any(|word| word.starts_with(name)), "no {name} in {words:?}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn one_gpu_in_the_first_format_has_a_ladder_and_no_section_that_needs_several() {
    let seen = browse(&page_of(&[real_report()]), WIDE);
    assert_eq!(seen["verdict"], "No fault found on vm");
    let sections = strings(&seen["sections"]);
    assert!(
        ["Hosts", "Findings", "Links", "Scaling", "Placement"].iter().all(|name| !sections.contains(name)),
        "{sections:?}"
    );
    assert_eq!(strings(&figure_in(&seen, "GEMM")["words"]), ["naive", "best", "cublas"]);
    assert!(text(&figure_in(&seen, "Roofline")["caption"]).contains("derived peaks"));
    let rows = list(&seen["rows"]).iter().map(strings).collect_vec();
    assert!(rows.iter().any(|row| row.contains(&"57.8 TFLOP/s")));
    assert!(
        rows.iter().any(|row| row.starts_with(&["backward", "dW", "2.73 ms"])),
        "no operations in {rows:?}"
    );
}

#[test]
#[ignore = "needs Chromium"]
fn a_plan_opens_with_its_layout_and_draws_where_the_time_goes() {
    let job = "--model llama3-8b --gpus 8 --global-batch 8 --seq-len 1024 --micro-batch 1 --recompute none --zero 1";
    let command = format!(
        "plan {job} --intra-node-bandwidth 300GB/s --inter-node-bandwidth 25GB/s --output plan.html --format json"
    );
    let ran = with_files(&command, &[real_report()]).exits(0);
    let report = ran.json();
    let best = list(&report["layouts"]).iter().find(|layout| layout["fits"] == true).unwrap();
    let grid = format!("tp {} × pp {} × dp {}", best["tp"], best["pp"], best["dp"]);
    let seen = browse(&fs::read_to_string(ran.folder().join("plan.html")).unwrap(), WIDE);
    assert_eq!(seen["verdict"], format!("Train llama3-8b on 8 GPUs with {grid}"));
    assert_eq!(figure_in(&seen, "Layouts")["words"][0], grid);
    assert_eq!(strings(&seen["rows"][1])[..3], ["tp", "pp", "dp"].map(|key| best[key].to_string()));
}

#[test]
#[ignore = "needs Chromium"]
fn a_history_is_a_chart_and_a_table() {
    let night = |day: usize| {
        let mut report = real_report();
        report["run"]["started"] = json!(format!("2026-03-{day:02}T02:00:00Z"));
        report["ranks"][0]["host"] = json!(PLANTED);
        let time = &mut report["results"][0]["per_rank"]["seconds"][0];
        *time = json!(number(time) * if day > 5 { 1.2 } else { 1.0 });
        report
    };
    let page = with_files("compare --format html", &(1..=8).map(night).collect_vec()).exits(1).stdout;
    let seen = browse(&page, WIDE);
    assert_eq!(list(&figure_in(&seen, "Hardware over time")["tooltips"]).len(), 8);
    let row = strings(&seen["rows"][1]);
    assert!(row[0].contains(PLANTED) && row[1..3] == ["slower since 2026-03-06 02:00", "+20%"], "{row:?}");
}

#[test]
fn two_reports_compare_as_a_page() {
    let page = with_files("compare --format html", &[real_report(), real_report()]).exits(0).stdout;
    assert!(page.contains("<h1>The new run is no worse") && page.contains("gemm/cuda/best/fp64"), "{page}");
}

#[test]
fn a_roofline_is_drawn_again_only_from_a_report_that_has_one() {
    let mut report = real_report();
    report["results"].as_array_mut().unwrap().retain(|result| result["benchmark"] == "copy");
    with_files("roofline --from", &[report]).exits(2).says_once(&["0.json has no kernel to place"]);
}

#[test]
fn a_run_does_not_put_json_in_a_file_named_html() {
    quick_cpu("stream --format html --output page.html").exits(2).says_once(&["> page.html"]);
}
