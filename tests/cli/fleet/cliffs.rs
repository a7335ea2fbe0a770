//! Wide groups that are slow while the narrower ones inside them are fine. `--nocapture` shows the scores.

use fastrand::Rng;
use itertools::iproduct;

use super::{scores::rows_of, *};

/// The suite's all-reduces, in which a group takes `factor` times as long as usual.
fn series(machine: Machine, hosts: usize, factor: impl Fn(&[usize]) -> f64) -> Run {
    let cases = all_reduces(&machine, hosts).into_iter();
    cases.fold(Run::new(machine, 0..hosts), |run, case| run.measure(case, &factor))
}

/// Whether a group, whose ranks are in order, has some in two blocks of so many ranks.
fn crosses(group: &[usize], block: usize) -> bool {
    group[0] / block != group[group.len() - 1] / block
}

fn cliffs(report: &Value) -> Vec<&Value> {
    let warnings = list(&report["findings"]).iter().filter(|finding| finding["severity"] != "info");
    warnings.filter(|finding| finding["code"] == "scaling_cliff").collect()
}

fn sizes(report: &Value) -> Vec<usize> {
    cliffs(report).iter().map(|finding| count(&finding["figures"]["group_ranks"])).collect()
}

fn slow_spine() -> Run {
    series(GH200, 256, |group| slower_if(crosses(group, 64), 4.0))
}

#[test]
fn a_slow_spine_is_named_once_by_its_size_and_blames_no_host() {
    let report = judged(&[slow_spine()]);
    let [warning] = warnings(&report)[..] else { panic!("{:?}", warnings(&report)) };
    assert!(warning.starts_with("all-reduce (nccl) breaks down at 256 ranks on 64 hosts: "), "{warning}");
    assert!(warning.contains("between groups of 64 ranks"), "{warning}");
    assert_eq!(verdicts(&report), NOBODY);
    command("report --strict", &[slow_spine()]).exits(1);
}

/// Turns all-reduces of whole nodes into the suite's replicas of a block, whose steps take 5 ms longer.
fn as_replicas(mut run: Run) -> Run {
    let results = run.json["results"].as_array_mut().unwrap();
    results.retain(|result| count(&result["rank_count"]) >= 4);
    for result in results {
        let ranks = count(&result["rank_count"]);
        let longer = |seconds: &mut Value| *seconds = (number(seconds) + 5e-3).into();
        for key in ["median", "mean", "min", "p95"] {
            longer(&mut result["seconds"][key]);
        }
        for own in result["per_rank"].as_object_mut().unwrap().values_mut() {
            own.as_array_mut().unwrap().iter_mut().for_each(longer);
        }
        let step = number(&result["seconds"]["median"]);
        let gpu = json!({"runtime": step, "elapsed": step, "useful": 5e-3, "active": step});
        result["times"] =
            (0..ranks).map(|rank| json!({"rank": rank, "elapsed": step, "mpi": 0.0, "gpu": gpu})).collect();
        result["case"] = format!("scale/cuda/weak/block/ranks{ranks}/tp4").into();
        result["benchmark"] = "scale".into();
        result["params"] = json!({
            "mode": "weak", "layer": "block", "activation": "swiglu", "sequence_parallel": false, "overlap": "backward",
            "comm": "nccl", "tp": 4, "kernel": "best", "dtype": "bf16", "tokens": 2048 * ranks, "hidden": 4096, "ffn": 14336,
            "seq_len": 8192, "heads": 32, "kv_heads": 8, "head_dim": 128, "norm": "rms", "rope": true, "regime": "burst",
        });
        result["metrics"] = json!({
            "gradient_bus_bytes_per_second": result["metrics"]["bus_bytes_per_second"],
            "exposed_data_parallel_seconds": step - 5e-3,
        });
    }
    run
}

#[test]
fn replicas_on_ten_thousand_ranks_are_judged_and_drawn() {
    let replicas = |factor| as_replicas(series(GH200, 2688, |group| slower_if(crosses(group, 1024), factor)));
    assert!(sizes(&judged(&[replicas(1.0)])).is_empty());
    let page = command("report --format html", &[replicas(8.0)]).exits(0).stdout;
    let parts =
        ["block layer (burst) breaks down at 4096 ranks", "Exposed communication", "per replica of width 4"];
    assert_eq!(parts.map(|part| page.contains(part)), [true; 3]);
}

#[test]
fn the_summary_and_the_page_show_bus_bandwidth_against_nodes() {
    let summary = command("report", &[slow_spine().healthy()]).exits(0).stdout;
    let (_, table) =
        summary.split_once("Bus bandwidth against nodes: all-reduce, nccl, fp32, 64 MiB\n").unwrap();
    let rows = table.lines().skip(1).take_while(|line| !line.is_empty()).collect_vec();
    let sizes = rows.iter().map(|row| row.split_whitespace().take(3).join(" ")).collect_vec();
    assert_eq!(sizes, ["1 4 256", "2 8 128", "4 16 64", "16 64 16", "64 256 4", "256 1024 1"]);
    assert!(rows[0].contains("280 GB/s"), "{summary}");
    assert_eq!(rows.iter().positions(|row| row.ends_with("breaks down")).collect_vec(), [4]);
    let page = command("report --format html", &[slow_spine()]).exits(0).stdout;
    assert!(page.contains("Bus bandwidth of the median group"));
}

#[test]
fn slow_uplinks_make_only_the_narrowest_slow_group_suspect() {
    let report =
        judged(&[series(GH200, 256, |group| slower_if(group.contains(&70) && group.len() > 16, 4.0))]);
    assert_eq!((sizes(&report), warnings(&report).len()), (vec![64], 1));
    assert_eq!(
        verdicts(&report),
        (16..32).map(|host| format!("n{host} suspect scaling_cliff")).collect_vec()
    );
}

#[test]
fn a_slow_host_is_no_cliff_and_a_faulty_gpu_hides_none() {
    let slow_host =
        judged(&[series(GH200, 64, |group| slower_if(group.contains(&70) && group.len() > 4, 4.0))]);
    assert_eq!(verdicts(&slow_host), ["n16 suspect slow_group", "n17 suspect slow_group"]);
    let report = judged(&[slow_spine().case(GEMM, |rank| slower_if(rank % 256 == 0, 2.0))]);
    assert_eq!((sizes(&report), verdicts(&report).len()), (vec![256], 4));
}

/// The last host then brings one NIC where the others bring four.
#[test]
fn a_host_with_fewer_ranks_may_slow_the_whole_job() {
    let uneven = |factor: f64| {
        let cases = [8, 16, 17].map(|width| Case::AllReduce { width });
        let of_width = |group: &[usize]| slower_if(group.len() == 17, factor);
        judged(&[cases.into_iter().fold(Run::new(GH200, 0..5), |run, case| run.measure(case, of_width))])
    };
    assert_eq!([uneven(4.0), uneven(12.0)].map(|report| sizes(&report)), [vec![], vec![17]]);
}

#[test]
fn one_fast_repeat_clears_a_cliff() {
    let repeated = |factors: [f64; 3]| {
        let run = series(GH200, 16, |group| slower_if(group.len() == 64, 4.0));
        let last = list(&run.json["results"]).len() - 1;
        let usual = number(&run.json["results"][last]["seconds"]["median"]) / 4.0;
        let again = factors.map(|factor| factor * usual).map(|time| {
            json!({"ranks": (0..64).collect_vec(), "seconds": {"min": time, "median": time, "p95": time}})
        });
        judged(&[run.set(&format!("/results/{last}/rechecks"), json!(again))])
    };
    assert!(warnings(&repeated([4.0; 3]))[0].contains("it repeated"));
    assert_eq!(warnings(&repeated([4.0, 1.0, 4.0])), NOBODY);
}

/// A fleet of any size, in which other jobs' traffic changes each size of group by 10% or so.
fn draw(hosts: usize, random: &mut Rng, factor: impl Fn(&Machine, &[usize]) -> f64) -> Value {
    let cluster = Cluster::new(random.choice(MACHINES).unwrap(), hosts, random.u64(..));
    let machine = cluster.machine;
    let mut run = Run::new(machine, 0..hosts);
    for case in all_reduces(&machine, hosts) {
        let traffic = log_normal(random, 0.1);
        let name = case.name();
        run = run.measure(case, |group| {
            let traffic = slower_if(crosses(group, machine.gpus), traffic);
            traffic * cluster.noise(case, &name, group, 0) * factor(&machine, group)
        });
    }
    command("report --format json", &[run]).exits(0).json()
}

/// The links between blocks of hosts are slow. The size to name is the least at which a group has two blocks.
#[test]
fn slow_links_between_blocks_are_found_at_their_size() {
    for factor in [2.0, 3.0, 4.0, 8.0] {
        let [mut found, mut trials] = [0; 2];
        for mut random in generators() {
            for (block, _) in iproduct!([4, 8, 16, 32], 0..6) {
                let hosts = random.usize(block + 1..=4 * block);
                let is_slow = |machine: &Machine, group: &[usize]| crosses(group, block * machine.gpus);
                let report =
                    draw(hosts, &mut random, |machine, group| slower_if(is_slow(machine, group), factor));
                let gpus = list(&report["ranks"]).len() / hosts;
                let widths = list(&report["results"]).iter().map(|result| count(&result["rank_count"]));
                let least = widths.filter(|&width| width > block * gpus).min().unwrap();
                found += usize::from(sizes(&report) == [least]);
                trials += 1;
            }
        }
        println!("cliffs of {factor}x: found at the right size, and at no other, in {found} of {trials}");
        assert!(factor < 4.0 || 100 * found >= 95 * trials);
    }
}

#[test]
fn fleets_with_a_sound_network_have_a_cliff_at_most_once_in_100() {
    let [mut alarms, mut trials] = [[0; 2]; 2];
    for mut random in generators() {
        for (has_slow_host, _) in iproduct!([false, true], 0..50) {
            let hosts = 2_f64.powf(2.0 + 5.0 * random.f64()) as usize;
            // Its GPUs exchange slowly, with each other and with other hosts.
            let slow = has_slow_host.then(|| random.usize(..hosts));
            let report = draw(hosts, &mut random, |machine, group| {
                slower_if(slow.is_some_and(|host| group.contains(&(host * machine.gpus))), 4.0)
            });
            alarms[usize::from(has_slow_host)] += usize::from(!cliffs(&report).is_empty());
            trials[usize::from(has_slow_host)] += 1;
        }
    }
    println!(
        "false cliffs: {} of {} healthy fleets, {} of {} with a slow host",
        alarms[0], trials[0], alarms[1], trials[1]
    );
    assert!(100 * (alarms[0] + alarms[1]) <= trials[0] + trials[1]);
}

/// Each message size is judged by itself, as if it were the suite's.
#[test]
fn azures_a100s_have_no_cliff_up_to_128_gpus() {
    let Some(rows) = rows_of("nccl_azure_a100.csv") else { return };
    let figure = |row: &HashMap<String, String>, column: &str| row[column].parse::<f64>().unwrap();
    let bulk = rows.iter().filter(|row| figure(row, "bytes") >= f64::from(1 << 20));
    let mut by_bytes = bulk.into_group_map_by(|row| &row["bytes"]);
    by_bytes.retain(|_, rows| rows.iter().any(|row| row["gpus"] == "128"));
    println!("Azure: {} message sizes", by_bytes.len());
    assert!(by_bytes.len() > 5);
    for (bytes, rows) in by_bytes {
        let judge = |factor_of_widest: f64| {
            let mut run = Run::new(Machine { gpus: 8, ..UNKNOWN }, 0..16);
            for row in &rows {
                let width = figure(row, "gpus") as usize;
                let seconds = figure(row, "us") / 1e6 * slower_if(width == 128, factor_of_widest);
                run = run
                    .with_times(Case::AllReduce { width }, &[Timed { ranks: (0..width).collect(), seconds }]);
            }
            sizes(&command("report --format json", &[run]).exits(0).json())
        };
        assert_eq!([judge(1.0), judge(4.0)], [vec![], vec![128]], "{bytes} bytes");
    }
}
