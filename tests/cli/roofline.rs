//! Measured roofs, and other programs' profiles.

use std::{env, fs, path::PathBuf};

use itertools::Itertools;
use serde_json::Value;

use crate::{
    injection::{FAULTS, drill},
    support::*,
};

/// One fp64 launch of 2 s, 4e9 FLOP and 1e9 bytes.
pub const PROFILE: &str = "ID,Kernel Name,gpu__time_duration.sum,dram__bytes.sum,sm__sass_thread_inst_executed_op_dadd_pred_on.sum,\
sm__sass_thread_inst_executed_op_dmul_pred_on.sum,sm__sass_thread_inst_executed_op_dfma_pred_on.sum\n,,s,Gbyte,inst,inst,inst\n\
0,a&b<script>(int),2,1,0,0,2000000000\n";

fn import(arguments: &str) -> Launch {
    tpbench(&format!("roofline --output r.json --format json --ncu p.csv {arguments}")).file("p.csv", PROFILE)
}

/// Another machine's profile, if the folder of them is given.
fn real(name: &str) -> Option<PathBuf> {
    let folder = env::var_os("TPBENCH_TEST_DATA").map(|folder| PathBuf::from(folder).join("ncu").join(name));
    folder.or_else(|| {
        say_skipped("TPBENCH_TEST_DATA is not set");
        None
    })
}

fn imported(path: &PathBuf) -> Value {
    tpbench("roofline --output /dev/null --format json --ncu").args([path]).exits(0).json()
}

#[track_caller]
fn assert_near(got: &Value, want: f64) {
    assert!((number(got) / want - 1.0).abs() < 5e-3, "{got} is not {want}");
}

#[test]
fn real_profiles_give_their_known_answers_as_saved_and_saved_again() {
    for (file, launch, precision, intensity, gigaflops) in [
        ("long-gpp-fp64-cc89.csv", 0, "fp64", 14.551, 86.26),
        ("wide-gpp-default.csv", 0, "fp64", 4.81, 85.2),
        ("wide-gpp-default.csv", 1, "fp64", 0.125, 5.15),
        ("wide-gpp-de_DE-base.csv", 0, "fp64", 4.81, 85.2),
        ("wide-gpp-de_DE-base.csv", 1, "fp64", 0.125, 5.15),
        ("long-interpolate-stdout-noise.csv", 0, "fp32", 284.0, 19.42),
        ("long-a100-sgemm-smsp.csv", 2, "fp32", 85.085, 2052.69),
    ] {
        let Some(path) = real(file) else { return };
        let again = format!(
            "\u{feff}{}",
            fs::read_to_string(&path).unwrap().replace("\",\"", "\";\"").replace('\n', "\r\n")
        );
        for report in [imported(&path), import("").file("p.csv", again.trim_end()).exits(0).json()] {
            let result = &report["results"][launch];
            assert!(result["status"] == "imported" && result["params"]["launch"] == launch, "{result:#}");
            assert_eq!(result["roofline"]["precision"], precision, "{file}");
            assert_near(&result["metrics"]["intensity"], intensity);
            assert_near(&result["metrics"]["flops_per_second"], 1e9 * gigaflops);
        }
    }
}

#[test]
fn a_real_profile_gives_exact_flop_its_own_roofs_or_what_it_lacks() {
    let Some(sgemm) = real("long-a100-sgemm-smsp.csv") else { return };
    assert_eq!(imported(&sgemm)["results"][2]["metrics"]["flops"], 2.0 * 40960.0 * 20480.0 * 40960.0);
    let report = imported(&sgemm.with_file_name("wide-gpp-default.csv"));
    assert_near(&report["roofs"]["compute"]["fp64"]["rate"], 96.0 * 1.62e9);
    assert_near(&report["roofs"]["memory"]["dram"]["rate"], 32.0 * 7.993e9);
    assert_eq!(
        [0, 1].map(|launch| text(&report["results"][launch]["roofline"]["bound"])),
        ["compute", "memory"]
    );
    let ran = tpbench("roofline --ncu").args([sgemm.with_file_name("long-windows-bom-cc120.csv")]).exits(2);
    ran.says_once(&["sass_thread_inst_executed_op", "scripts/ncu-roofline"]);
}

/// The authors counted 512 FLOP a tensor instruction.
#[test]
fn a_real_profile_matches_its_authors_table() {
    let Some(path) = real("long-bert-flashattn.csv") else { return };
    let (report, table) =
        (imported(&path), fs::read_to_string(path.with_extension("published-results.csv")).unwrap());
    assert_eq!(report["findings"][0]["code"], "tensor_estimate");
    let columns = table.lines().next().unwrap().split(',').collect_vec();
    for (line, result) in table.lines().skip(1).zip_eq(list(&report["results"])) {
        let row = line.split(',').collect_vec();
        let published = |name: &str| {
            row[columns.iter().position(|column| *column == name).unwrap()].parse::<f64>().unwrap()
        };
        let sum = |keys: &[&str]| keys.iter().map(|key| number(result.pointer(key).unwrap())).sum::<f64>();
        assert_eq!(
            sum(&["/roofline/flops/fp64", "/roofline/flops/fp32", "/roofline/flops/fp16"]),
            published("CC FLOPs")
        );
        assert_eq!(
            [sum(&["/roofline/flops/tensor"]), sum(&["/roofline/bytes/dram"])],
            ["TC FLOPs", "dram__bytes.sum"].map(published)
        );
        assert_near(&sum(&["/seconds/median"]).into(), published("Time"));
    }
}

#[test]
fn roofs_come_from_flags_and_without_any_there_are_still_points() {
    let bare = import("").exits(0).json();
    assert!(
        bare["results"][0]["metrics"]["intensity"] == 4.0
            && bare["results"][0]["roofline"].get("bound").is_none(),
        "{bare:#}"
    );
    for (peaks, bound, share) in [("fp64=100G,dram=1G", "memory", 0.5), ("fp64=8G,dram=1T", "compute", 0.25)]
    {
        let placed = &import(&format!("--peak {peaks}")).exits(0).json()["results"][0]["roofline"];
        assert!(placed["bound"] == bound && placed["share_of_roof"] == share, "{placed:#}");
    }
}

#[test]
fn the_table_has_the_point_with_tensor_flop_and_the_one_without() {
    let profile = PROFILE.replace("dadd_pred_on.sum", "dadd_pred_on.sum,sm__ops_path_tensor_src_int8.sum");
    let profile = profile.replace("Gbyte,", "Gbyte,,").replace("2,1,0,", "2,1,0,96000000000,");
    let ran = tpbench("roofline --ncu p.csv").file("p.csv", &profile).exits(0);
    let words = ran.stdout.split_whitespace().join(" ");
    assert!(words.contains("96.0 48.0 GFLOP/s 2.00 GFLOP/s at 4.00 50.0 GFLOP/s at 100"), "{ran}");
}

#[test]
fn a_kernels_name_stays_text_in_its_plots() {
    let ran = import("--peak fp64=8G,dram=1G").exits(0);
    let plots = fs::read_dir(ran.folder().join("r.plots"))
        .unwrap()
        .map(|file| fs::read_to_string(file.unwrap().path()).unwrap())
        .collect_vec();
    assert_eq!(plots.len(), 2);
    assert!(
        plots
            .iter()
            .all(|svg| svg.contains("a&amp;b") && !svg.contains("<script") && svg.contains("ridge 8.00")),
        "{plots:?}"
    );
}

#[test]
fn input_that_cannot_be_used_names_the_cause_and_is_kept() {
    for (arguments, cause) in
        [("missing.csv", "No such file"), ("--roofs p.csv", "report p.csv"), ("old.ncu-rep", "needs ncu")]
    {
        import(arguments).file("old.ncu-rep", "").env("NCU", "no-such-ncu").exits(2).says_once(&[cause]);
    }
    import("").file("p.csv", "hello\n").exits(2).says_once(&["no table"]);
    let ran = tpbench("roofline --ncu p.csv --output ./p.csv").file("p.csv", PROFILE).exits(2);
    assert_eq!(fs::read_to_string(ran.folder().join("p.csv")).unwrap(), PROFILE);
}

/// Every kernel passed and has a bound, and these roofs were measured.
fn check_roofline(report: &Value, roofs: &[&str]) {
    let results = results_of(report, "roofline");
    results.iter().for_each(|result| {
        assert!(result["status"] == "passed" && result["roofline"].get("bound").is_some(), "{result:#}")
    });
    for kernel in
        ["compute_loop", "smem_loop", "matmul_timed", "conv_train_sim", "stream_triad", "naive", "sweep1"]
    {
        assert!(results.iter().any(|result| result["params"]["kernel"] == kernel), "no {kernel}");
    }
    roofs.iter().for_each(|roof| assert!(number(&report["roofs"].pointer(roof).unwrap()["rate"]) > 0.0));
}

#[test]
fn the_cpu_measures_its_roofs_and_a_profile_can_take_them() {
    let ran = quick_cpu("roofline --output roofs.json").exits(0);
    let report = read_json(&ran.folder().join("roofs.json"));
    check_roofline(&report, &["/compute/fp32", "/compute/fp64", "/memory/dram", "/memory/l2", "/memory/l1"]);
    assert!(ran.folder().join("roofs.plots/roofline.svg").is_file() && ran.stdout.contains("ridge"), "{ran}");
    assert_eq!(
        import("--roofs roofs.json").file("roofs.json", &report.to_string()).exits(0).json()["roofs"],
        report["roofs"]
    );
}

#[test]
fn every_kernel_fails_every_drill_and_gives_no_roof() {
    for fault in FAULTS {
        drill(quick_cpu("roofline --plots plots"), &format!("{fault}:0"), |_| vec![0]);
    }
}

mod gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn nsight_compute_counts_the_analytic_flop() {
        let script = Launch::of("bash ncu-roofline --profile-from-start off --".split(' '))
            .file("ncu-roofline", include_str!("../../scripts/ncu-roofline"));
        let ran = script
            .args([binary()])
            .args(
                "roofline --device cuda --quick --iterations 1 --profile --capture --output own.json"
                    .split(' '),
            )
            .run();
        if ran.stderr.contains("was not found") {
            return say_skipped("ncu is not on PATH");
        }
        let (own, counted) =
            (read_json(&ran.folder().join("own.json")), imported(&ran.folder().join("roofline.csv")));
        check_roofline(&own, &["/compute/tensor_bf16", "/memory/shared"]);
        // The derived peak is dense, and at the highest clock. A sparse peak would be twice as high.
        for roof in ["tensor_fp64", "tensor_bf16", "fp32"] {
            let peak = number(&own["roofs"]["compute"][roof]["derived_peak"]);
            let share = number(&counted["roofs"]["compute"][roof]["rate"]) / peak;
            assert!((0.6..1.05).contains(&share), "{roof}: {share}");
        }
        assert!(list(&counted["findings"]).is_empty(), "{:#}", counted["findings"]);
        let mut launches = list(&counted["results"]).iter().filter(|launch| {
            !["sum_splits", "transpose"]
                .iter()
                .any(|name| text(&launch["params"]["kernel"]).starts_with(name))
        });
        for result in results_of(&own, "roofline") {
            let flops = |launch: &Value| {
                launch["roofline"]["flops"][text(&result["roofline"]["precision"])].as_f64().unwrap_or(0.0)
            };
            // An operation can be several launches, and the convolution's, which come last, are many.
            let (enough, mut ratio) =
                (if result["params"]["kernel"] == "conv_train_sim" { f64::MAX } else { 0.99 }, 0.0);
            while let Some(launch) = (ratio < enough).then(|| launches.next()).flatten() {
                ratio += flops(launch) / number(&result["metrics"]["flops"]);
            }
            assert!((0.99..1.01 * most_padding(result)).contains(&ratio), "{}: {ratio}", result["case"]);
        }
    }

    /// The counters include the parts of tiles that overhang the matrix. This is the most work that those can make.
    fn most_padding(result: &Value) -> f64 {
        let sides = |key: &str| -> Vec<usize> {
            let sides = result["resolved"][key].as_str().unwrap_or("1x1").split('x');
            sides.map(|side| side.parse().unwrap()).collect()
        };
        if result["params"]["kernel"] == "cublas" {
            // Its tiles are not reported. The worst that it has been seen to choose make a third more work.
            return 1.5;
        }
        let side: usize = text(&result["case"]).rsplit('/').next().unwrap().parse().unwrap();
        let padded = |(tile, cluster)| side.next_multiple_of(tile * cluster) as f64 / side as f64;
        sides("tile").into_iter().zip(sides("cluster")).take(2).map(padded).product()
    }
}
