//! One profile, saved in every way that people save them.

use itertools::Itertools;
use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::*;
use crate::report::FindingCode;

const KERNEL: &str = "void k<\"a\", 2>(int; float)";

#[derive(Clone, Copy, Debug)]
struct Style {
    wide: bool,
    delimiter: char,
    /// The separator of thousands, and the decimal mark.
    locale: (&'static str, char),
    quote_all: bool,
    scaled: bool,
    windows: bool,
    utf16: bool,
    noise: bool,
}

const PLAIN: Style = Style {
    wide: false,
    delimiter: ',',
    locale: ("", '.'),
    quote_all: true,
    scaled: false,
    windows: false,
    utf16: false,
    noise: false,
};

/// A metric's name, its unit and a thousand of that, and its value.
type Metric = (String, [&'static str; 2], u64);

fn metrics([nanoseconds, bytes, add, mul, fma]: [u64; 5]) -> Vec<Metric> {
    let scalar = |(name, count)| {
        (format!("smsp__sass_thread_inst_executed_op_{name}_pred_on.sum"), ["inst", "Kinst"], count)
    };
    let others = [
        ("gpu__time_duration.sum".into(), ["ns", "us"], nanoseconds),
        ("dram__bytes.sum".into(), ["byte", "Kbyte"], bytes),
    ];
    others.into_iter().chain([("fadd", add), ("fmul", mul), ("ffma", fma)].map(scalar)).collect()
}

fn saved(launches: &[Vec<Metric>], style: Style) -> Vec<u8> {
    let number = |value: u64| {
        let whole = (if style.scaled { value / 1000 } else { value }).to_string();
        let groups = whole
            .as_bytes()
            .rchunks(3)
            .rev()
            .map(|group| str::from_utf8(group).unwrap())
            .join(style.locale.0);
        if style.scaled { format!("{groups}{}{:03}000", style.locale.1, value % 1000) } else { groups }
    };
    let row = |start: [&str; 3], rest: Vec<String>| {
        let quoted = |cell: String| {
            if style.quote_all || cell.contains([style.delimiter, '"']) {
                format!("\"{}\"", cell.replace('"', "\"\""))
            } else {
                cell
            }
        };
        start.map(String::from).into_iter().chain(rest).map(quoted).join(&style.delimiter.to_string())
    };
    let header = ["ID", "Process ID", "Kernel Name"];
    let unit = |metric: &Metric| metric.1[usize::from(style.scaled)].to_owned();
    let mut lines = match style.wide {
        true => vec![
            row(header, launches[0].iter().map(|metric| metric.0.clone()).collect()),
            row([""; 3], launches[0].iter().map(unit).collect()),
        ],
        false => vec![row(header, ["Metric Name", "Metric Unit", "Metric Value"].map(String::from).into())],
    };
    for (id, metrics) in launches.iter().enumerate() {
        let id = id.to_string();
        match style.wide {
            true => {
                lines.push(row([&id, "7", KERNEL], metrics.iter().map(|metric| number(metric.2)).collect()))
            }
            false => lines.extend(metrics.iter().map(|metric| {
                row([&id, "7", KERNEL], vec![metric.0.clone(), unit(metric), number(metric.2)])
            })),
        }
    }
    if style.noise {
        lines.insert(0, "==PROF== a 5\" disk, 1,2,3".into());
        lines.extend(["42".into(), "done, \"all".into()]);
    }
    let end = if style.windows { "\r\n" } else { "\n" };
    let text =
        format!("{}{}{end}", if style.windows || style.utf16 { "\u{feff}" } else { "" }, lines.join(end));
    if style.utf16 { text.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() }
}

fn profile(bytes: &[u8]) -> Result<Profile> {
    interpret(&export::read(bytes)?, "p", 512.0)
}

fn assert_counts(record: &Record, [nanoseconds, bytes, add, mul, fma]: [u64; 5]) {
    let work = record.roofline.as_ref().unwrap();
    let got = [record.seconds.unwrap().median * 1e9, work.bytes[&Level::Dram], work.flops[&Precision::Fp32]];
    for (got, want) in got.into_iter().zip([nanoseconds, bytes, add + mul + 2 * fma]) {
        assert!((got - want as f64).abs() <= 1e-12 * want as f64, "{got} is not {want}");
    }
    assert_eq!(record.case.of::<RooflineCase>().unwrap().kernel(), KERNEL);
}

fn counts() -> impl Strategy<Value = Vec<[u64; 5]>> {
    prop::collection::vec(
        prop::array::uniform5((1..1000_u64, 0..12_u32).prop_map(|(digits, power)| digits * 7_u64.pow(power))),
        1..4,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 512, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_saved_form_gives_the_same_counts_or_names_its_ambiguity(
        launches in counts(),
        [wide, quote_all, scaled, windows, utf16, noise] in any::<[bool; 6]>(),
        delimiter in select(&[',', ';', '\t'][..]),
        locale in select(&[("", '.'), (",", '.'), ("'", '.'), ("", ','), (".", ','), ("\u{202f}", ',')][..]),
    ) {
        let style = Style { wide, delimiter, locale, quote_all, scaled, windows, utf16, noise };
        match profile(&saved(&launches.iter().copied().map(metrics).collect_vec(), style)) {
            Ok(profile) => profile.records.iter().zip_eq(launches).for_each(|(record, counts)| assert_counts(record, counts)),
            // Only a time such as 4,224 ns, with no other separator in the file, can be read both ways.
            Err(error) => prop_assert!(error.to_string().contains("decimal mark") && launches.iter().flatten().all(|&count| count < 1_000_000), "{error}"),
        }
    }

    #[test]
    fn a_file_cut_anywhere_gives_only_whole_launches(launches in counts(), wide: bool, cut: prop::sample::Index) {
        let bytes = saved(&launches.iter().copied().map(metrics).collect_vec(), Style { wide, ..PLAIN });
        for (record, counts) in profile(&bytes[..cut.index(bytes.len())]).into_iter().flat_map(|profile| profile.records).zip(launches) {
            assert_counts(&record, counts);
        }
    }
}

#[test]
fn a_row_without_any_unit_is_not_taken_for_the_units() {
    let counts = [2000, 3000, 5, 6, 7];
    let text = String::from_utf8(saved(&[metrics(counts)], Style { wide: true, ..PLAIN })).unwrap();
    let units = text.find("\n\"\",").unwrap();
    let text = format!("{}\n\"\",\"-\",\"-\"{}", &text[..units], &text[units..]);
    assert_counts(&profile(text.as_bytes()).unwrap().records[0], counts);
}

#[test]
fn tensor_operations_count_once_and_instructions_only_without_them() {
    let flops = |extra: &[(&str, u64)]| {
        let mut all = metrics([1, 1, 0, 0, 0]);
        all.extend(extra.iter().map(|&(name, count)| (format!("sm__{name}.sum"), [""; 2], count)));
        let profile = profile(&saved(&[all], PLAIN)).unwrap();
        (profile.records[0].roofline.as_ref().unwrap().total(true), profile.findings.len())
    };
    let instructions = ("inst_executed_pipe_tensor", 3);
    let child = ("ops_path_tensor_src_bf16_dst_fp32_sparsity_off", 900);
    assert_eq!(flops(&[instructions]), (1536.0, 1));
    assert_eq!(
        flops(&[
            instructions,
            child,
            ("ops_path_tensor_src_bf16_dst_fp32", 1000),
            ("ops_path_tensor_op_hgmma_src_bf16_dst_fp32", 1000)
        ]),
        (1000.0, 0)
    );
    assert_eq!(
        flops(&[("ops_path_tensor_src_fp16_dst_fp16", 10), ("ops_path_tensor_src_fp16_dst_fp32", 20)]),
        (30.0, 0)
    );
}

#[test]
fn a_counter_that_is_not_needed_refuses_nothing() {
    let counts = [1000, 2000, 3, 4, 5];
    let names = [
        "derived__smsp__sass_thread_inst_executed_op_hadd_pred_on_x2",
        "smsp__sass_thread_inst_executed_op_dmul_pred_on.sum",
        "sm__sass_thread_inst_executed_op_ffma_pred_on.sum",
        "sm__sass_thread_inst_executed_op_dfma_pred_on.sum.peak_sustained",
        "sm__ops_path_tensor_src_bf16.sum",
        "sm__cycles_elapsed.avg.per_second",
        "lts__t_bytes.sum",
    ];
    let cells = [("inst", "no data"), ("inst", "n/a"), ("inst", "pending"), ("furlong", "1")];
    for (name, (unit, value), wide) in itertools::iproduct!(names, cells, [false, true]) {
        let launch = [vec![(name.to_owned(), [unit; 2], 66)], metrics(counts)].concat();
        let text = String::from_utf8(saved(&[launch], Style { wide, ..PLAIN })).unwrap();
        let read = profile(text.replace("66", value).as_bytes()).unwrap();
        assert_counts(&read.records[0], counts);
        assert!(read.findings.is_empty(), "{name} as {value}: {:?}", read.findings);
    }
}

#[test]
fn adds_that_are_not_available_are_said_to_be_uncounted() {
    let text = String::from_utf8(saved(&[metrics([1, 2, 66, 4, 5])], PLAIN)).unwrap();
    let read = profile(text.replace("66", "no data").as_bytes()).unwrap();
    assert_counts(&read.records[0], [1, 2, 0, 4, 5]);
    assert_eq!(read.findings[0].code, FindingCode::UncountedWork);
}

#[test]
fn a_launch_with_a_counter_that_is_not_available_is_skipped() {
    let text =
        String::from_utf8(saved(&[metrics([1, 2, 3, 4, 5]), metrics([1, 2, 3, 4, 66])], PLAIN)).unwrap();
    let records = profile(text.replace("\"66\"", "\"n/a\"").as_bytes()).unwrap().records;
    assert!(
        records[0].status == Status::Imported && records[1].reason.as_ref().unwrap().contains("fma"),
        "{records:?}"
    );
    for (wrong, cause) in [("\"many\"", "not a number"), ("\"1.5,5.5\"", "not a number")] {
        assert!(
            profile(text.replace("\"66\"", wrong).as_bytes()).unwrap_err().to_string().contains(cause),
            "{wrong}"
        );
    }
    let mixed = text.replace("\"66\"", "\"1,000,000\"").replace("\"5\"", "\"1.000.000\"");
    assert!(profile(mixed.as_bytes()).unwrap_err().to_string().contains("decimal comma"));
}

const TENSOR: &str = "sm__ops_path_tensor_";

/// A launch of 1 s at 1 GHz with these counters, whose names may leave out their common parts.
fn launch_with(counters: &[(&str, u64)]) -> Profile {
    let mut all: Vec<Metric> = vec![
        ("gpu__time_duration.sum".into(), ["s"; 2], 1),
        ("dram__bytes.sum".into(), ["byte"; 2], 1),
        ("sm__cycles_elapsed.avg.per_second".into(), ["Ghz"; 2], 1),
    ];
    for &(name, value) in counters {
        let name = match name.split_once('.') {
            _ if name.contains("__") => name.to_owned(),
            _ if name.contains("src_") => format!("{TENSOR}{name}"),
            Some((instruction, form)) => {
                format!("smsp__sass_thread_inst_executed_op_{instruction}_pred_on.{form}")
            }
            None => unreachable!("{name} has no form"),
        };
        all.push((name, [""; 2], value));
    }
    profile(&saved(&[all], Style { wide: true, ..PLAIN })).unwrap()
}

fn flops(profile: &Profile, precision: Precision) -> f64 {
    profile.records[0].roofline.as_ref().unwrap().flops[&precision]
}

const FP32: [(&str, u64); 3] = [("fadd.sum", 1), ("fmul.sum", 2), ("ffma.sum", 3)];

#[test]
fn packed_instructions_have_two_lanes() {
    let packed = launch_with(&[&FP32[..], &[("ffma2.sum", 10), ("fadd2.sum", 100)]].concat());
    assert_eq!((flops(&packed, Precision::Fp32), packed.findings), (249.0, Vec::new()));
    let half = launch_with(&[
        ("hfma.sum.per_cycle_elapsed", 10),
        ("hfma.sum.peak_sustained", 20),
        ("derived__smsp__sass_thread_inst_executed_op_hadd_pred_on_x2", 2),
        ("derived__smsp__sass_thread_inst_executed_op_hmul_pred_on_x2", 4),
    ]);
    assert_eq!([flops(&half, Precision::Fp16), half.roofs.compute[&Precision::Fp16].rate], [46e9, 80e9]);
    assert_eq!(half.findings, []);
}

#[test]
fn a_full_set_without_half_adds_and_multiplies_is_read() {
    let profile = launch_with(&[&FP32[..], &[("hfma.sum.per_cycle_elapsed", 0)]].concat());
    assert_eq!((flops(&profile, Precision::Fp32), profile.findings), (9.0, Vec::new()));
}

#[test]
fn every_tensor_type_is_kept_and_counted_once() {
    let profile = launch_with(&[
        ("op_hgmma_src_fp16_sparsity_off.sum", 100),
        ("op_hmma_src_fp16_dst_fp32_sparsity_off.sum", 10),
        ("op_utcqmma_src_fp4_fp6_fp8_dst_fp32_sparsity_off.sum", 50),
        ("op_utcqmma_src_fp8_dst_fp32_sparsity_off.sum", 50),
        ("src_int8.sum", 7),
        ("src_int8_realtime.sum", 7),
        ("src_fp2_dst_fp32.sum", 3),
    ]);
    let kinds = [Precision::TensorFp16, Precision::TensorFp8, Precision::TensorInt8, Precision::Tensor];
    assert_eq!(kinds.map(|kind| flops(&profile, kind)), [110.0, 50.0, 7.0, 3.0]);
}

#[test]
fn a_tensor_roof_is_dense_unless_the_work_is_sparse() {
    let roof = |counters: &[(&str, u64)]| {
        launch_with(counters).roofs.compute.values().exactly_one().unwrap().rate / 1e9
    };
    let unsplit = [("src_bf16_dst_fp32.sum", 5), ("src_bf16_dst_fp32.sum.peak_sustained", 800)];
    let split = |sparse_work| {
        [
            ("op_hmma_src_bf16_dst_fp32_sparsity_off.sum.peak_sustained", 200),
            ("op_hgmma_src_bf16_dst_fp32_sparsity_off.sum.peak_sustained", 400),
            ("op_hgmma_src_bf16_dst_fp32_sparsity_on.sum.peak_sustained", 800),
            ("op_hgmma_src_bf16_dst_fp32_sparsity_on.sum", sparse_work),
        ]
    };
    assert_eq!(
        [roof(&unsplit), roof(&[&unsplit[..], &split(0)].concat()), roof(&split(5))],
        [400.0, 400.0, 800.0]
    );
    assert_eq!(roof(&[("src_fp64.sum", 5), ("src_fp64.sum.peak_sustained", 60)]), 60.0);
}

#[test]
fn hopper_has_an_l1_roof() {
    let port = [
        ("l1tex__cycles_elapsed.avg.per_second", 2),
        ("l1tex__lsu_writeback_active_mem_lgds.sum.peak_sustained", 10),
    ];
    assert_eq!(launch_with(&[&FP32[..], &port].concat()).roofs.memory[&Level::L1].rate, 2560.0);
}

#[test]
fn work_that_was_seen_but_not_counted_is_a_finding() {
    let busy = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed";
    let instructions = "sm__inst_executed_pipe_tensor.sum";
    let found = |extra: &[(&str, u64)]| launch_with(&[&FP32[..], extra].concat()).findings;
    for (extra, text) in [
        (&[(busy, 85)][..], "85% busy"),
        (&[(instructions, 900), ("src_bf16_dst_fp32.sum", 0)], "tensor work"),
        (&[("sm__pipe_fp64_cycles_active.avg.pct_of_peak_sustained_active", 40)], "fp64 work"),
        (&[("dfma.sum", 5)], "fp64 adds"),
        (&[("qfma4.sum", 5)], "fp8 work"),
        (&[("hadd.sum", 0), ("hmul.sum", 0), ("hfma.sum", 50)], "half2"),
    ] {
        let [finding] = &found(extra)[..] else { panic!("{extra:?}") };
        assert!(finding.code == FindingCode::UncountedWork && finding.message.contains(text), "{finding:?}");
    }
    assert_eq!(found(&[(busy, 85), ("src_int8.sum", 9)]), []);
    assert_eq!(found(&[(busy, 0), (instructions, 0)]), []);
}

#[test]
fn labels_other_column_orders_line_breaks_and_nan_are_read() {
    let launch = |id: u32, value: &str| {
        let names = ["gpu__time_duration.sum", "dram__bytes.sum", "sm__ops_path_tensor_src_fp8.sum"];
        names.map(|name| format!("{value},,A (b) label ({name}),\"two\rlines\",{id}\r")).concat()
    };
    let text = format!(
        "METRIC VALUE,Metric Unit,Metric Name,Kernel Name,ID\r{}{}",
        launch(0, "4"),
        launch(1, "-nan")
    );
    let profile = profile(text.as_bytes()).unwrap();
    assert_eq!(flops(&profile, Precision::TensorFp8), 4.0);
    assert_eq!(
        profile.records.iter().map(|record| record.status).collect_vec(),
        [Status::Imported, Status::Skipped]
    );
}

mod nsight {
    use std::{env, fs};

    use super::{
        super::counter::{Counter, Quantity},
        *,
    };

    /// The text of the roofline sections of the ncu in `NCU`.
    fn sections() -> String {
        let ncu = fs::canonicalize(env::var_os("NCU").expect("NCU names Nsight Compute's ncu")).unwrap();
        let patterns = ["sections", "nsight-compute*/sections"];
        let in_folder = |(folder, sections): (&Path, &str)| {
            glob::glob(&format!("{}/{sections}/*Roofline*.section", folder.display()))
                .unwrap()
                .flatten()
                .collect_vec()
        };
        let files =
            ncu.ancestors().cartesian_product(patterns).map(in_folder).find(|files| !files.is_empty());
        files
            .expect("ncu has its sections beside it")
            .iter()
            .map(|file| fs::read_to_string(file).unwrap())
            .collect()
    }

    #[test]
    #[ignore = "needs Nsight"]
    fn the_tables_agree_with_the_section_files() {
        let text = sections();
        let quoted = text.split('"').skip(1).step_by(2).unique().collect_vec();
        let quantity =
            |name: &str| Counter::named(name).unwrap_or_else(|| panic!("{name} has no row")).quantity;
        let tensor = quoted.iter().filter(|name| name.starts_with(TENSOR)).collect_vec();
        for name in &tensor {
            let base = name.split('.').next().unwrap();
            let Quantity::Tensor(ops) = quantity(&format!("{base}.sum")) else { panic!("{name}") };
            assert!(ops.source.is_some(), "{name} has no row");
        }
        let products = quoted.iter().filter_map(|expression| expression.split_once(" * ")).collect_vec();
        for &(name, factor) in &products {
            let own = match quantity(name) {
                Quantity::Scalar(row) => row.flops * row.lanes,
                Quantity::Traffic(row) => row.bytes,
                other => panic!("{name} is taken for {other:?}"),
            };
            assert_eq!(own.to_string(), factor, "{name}");
        }
        assert!(tensor.len() > 20 && products.len() > 5, "the sections have changed their form");
    }
}
