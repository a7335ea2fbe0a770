//! The Prometheus textfile, the alert rules, the Grafana dashboard and the ReFrame check, under the real programs.

use std::{fs, net::TcpListener};

use itertools::Itertools;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    daemons::{Daemons, wait_until},
    simulator::{Case, GH200, Run},
    support::*,
};

const ODD_HOST: &str = "n\"1\\\n} 5";

/// A real GPU report with a CPU run's links, on a host with an odd name, as a textfile in `folder`.
fn write_textfile(folder: &TempDir) -> Value {
    let (mut report, linked) = (real_report(), quick_cpu("--only p2p,collective,scale").on_ranks(2).passes());
    report["ranks"] = json!([report["ranks"][0], linked["ranks"][1]]);
    report["ranks"][0]["host"] = json!(ODD_HOST);
    report["results"].as_array_mut().unwrap().extend(list(&linked["results"]).iter().cloned());
    let launch =
        tpbench("report r.json --format prometheus --output").args([folder.path().join("tpbench.prom")]);
    assert_eq!(launch.file("r.json", &report.to_string()).exits(0).stdout, "");
    report
}

#[test]
#[ignore = "needs Prometheus"]
fn prometheus_scrapes_the_textfile_and_answers_every_query_of_the_dashboard() {
    let folder = TempDir::new().unwrap();
    let (report, path) = (write_textfile(&folder), folder.path().display());
    Launch::of(["sh", "-c", &format!("promtool check metrics < {path}/tpbench.prom")]).exits(0);

    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [exporter, server] = listeners.map(|listener| listener.local_addr().unwrap());
    let job =
        json!({"job_name": "node", "scrape_interval": "1s", "static_configs": [{"targets": [exporter]}]});
    fs::write(folder.path().join("prometheus.yml"), json!({"scrape_configs": [job]}).to_string()).unwrap();
    let mut daemons = Daemons::new(folder.path());
    let collector =
        format!("--collector.disable-defaults --collector.textfile --collector.textfile.directory={path}");
    daemons.spawn("prometheus-node-exporter", &format!("{collector} --web.listen-address={exporter}"), &[]);
    let files = "--config.file=prometheus.yml --storage.tsdb.path=data";
    daemons.spawn("prometheus", &format!("{files} --web.listen-address={server}"), &[]);
    let ask = |query: &str| -> Vec<Value> {
        let asking =
            Launch::of(["promtool", "query", "instant", "-o", "json", &format!("http://{server}"), query]);
        serde_json::from_str(&asking.run().stdout).unwrap_or_default()
    };
    wait_until("the first scrape", || !ask("tpbench_run_info").is_empty());

    let value = |query: &str| text(&ask(query)[0]["value"][1]).parse::<f64>().unwrap();
    assert_eq!(value("node_textfile_scrape_error"), 0.0);
    let first = &report["results"][0];
    assert_close(
        &first["metrics"]["flops_per_second"],
        value(&format!("tpbench_case_flops_per_second{{case={}}}", first["case"])),
    );
    assert_eq!(ask("tpbench_rank_faulty{local_rank=\"0\"}")[0]["metric"]["host"], ODD_HOST);
    let widest =
        results_of(&report, "collective").into_iter().rfind(|result| result["params"]["op"] == "all-reduce");
    assert_close(
        &widest.unwrap()["metrics"]["bus_bytes_per_second"],
        value(r#"tpbench_group_bus_bytes_per_second{op="all-reduce", nodes="2", ranks="2"}"#),
    );
    let of_block =
        |gauge: &str, labels: &str| value(&format!(r#"{gauge}{{layer="block", ranks="2", {labels}}}"#));
    let factors = ["load_balance", "communication", "parallel"];
    let [balance, communication, parallel] =
        factors.map(|factor| of_block("tpbench_scaling_pop_ratio", &format!("factor={factor:?}")));
    assert!(parallel < 1.0);
    assert_close(&json!(balance * communication), parallel);
    let dashboard: Value =
        serde_json::from_str(include_str!("../../scripts/monitoring/grafana.json")).unwrap();
    let queries = list(&dashboard["panels"]).iter().flat_map(|panel| list(&panel["targets"])).collect_vec();
    assert!(queries.len() >= 10);
    for query in queries.iter().map(|target| text(&target["expr"]).replace("$instance", ".*")) {
        assert!(!ask(&query).is_empty(), "no data for {query}");
    }
}

#[test]
#[ignore = "needs Prometheus"]
fn the_alert_rules_pass_their_unit_tests_and_use_only_gauges_that_exist() {
    let root = env!("CARGO_MANIFEST_DIR");
    let rules = format!("{root}/scripts/monitoring/alerts.yml");
    Launch::of(["promtool", "check", "rules", "--lint-fatal", &rules]).exits(0);
    Launch::of(["promtool", "test", "rules", &format!("{root}/tests/fixtures/alerts-test.yml")]).exits(0);

    let run = Run::new(GH200, 0..1).measure(Case::AllReduce { width: 4 }, |_| 9.0);
    let gauges = with_files("report --format prometheus", &[run.json]).exits(0).stdout;
    let rules = fs::read_to_string(rules).unwrap();
    let words = rules.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    for name in words.filter(|word| word.starts_with("tpbench_")) {
        assert!(gauges.contains(&format!("# TYPE {name} gauge")), "there is no {name}");
    }
}

fn reframe(arguments: &str) -> Launch {
    let partition =
        json!({"name": "here", "scheduler": "local", "launcher": "mpirun", "environs": ["builtin"]});
    let site = json!({"systems": [{"name": "test", "hostnames": [".*"], "partitions": [partition]}]});
    Launch::of(["python3"])
        .args(["-c", "from reframe.frontend.cli import main; main()"])
        .args(
            "-C site.yaml --system test -c check.py -r --performance-report --report-file run.json"
                .split(' '),
        )
        .args([
            "-S",
            "num_tasks=1",
            "-S",
            "num_tasks_per_node=1",
            "-S",
            &format!("binary={}", binary().display()),
        ])
        .args(["-S", &format!("arguments=--device cpu --quick --only gemm,stream {arguments}")])
        .env("OMPI_MCA_hwloc_base_binding_policy", "none")
        .env("RFM_ENABLE_RESULTS_STORAGE", "0")
        .env("RFM_GENERATE_FILE_REPORTS", "1")
        .file("site.yaml", &site.to_string())
        .file("check.py", include_str!("../../scripts/monitoring/reframe_check.py"))
}

#[test]
#[ignore = "needs ReFrame"]
fn the_reframe_check_passes_with_figures_and_fails_on_a_wrong_result() {
    let ran = reframe("").exits(0);
    let figures =
        read_json(&ran.folder().join("run.json"))["runs"][0]["testcases"][0]["perfvalues"].to_string();
    assert!(figures.contains("stream/cpu/triad") && figures.contains("GFLOP/s"), "{figures}\n{ran}");
    let wrong = reframe("--inject nan:0").exits(1);
    assert!(wrong.stdout.contains("gave a wrong result in gemm/cpu"), "{wrong}");
}
