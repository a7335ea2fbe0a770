//! Fitting `cost.csv`: timing many variants of drawn GEMMs, and then finding the rates that rank them best.
//!
//! Both steps are tests only so that they reach the variants. `scripts/fit-gemm-costs` runs them.

use std::{env, path::PathBuf, rc::Rc, time::Duration};

use clap::ValueEnum;
use itertools::Itertools;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::{
    GemmSpec, Variant,
    cost::{Demand, Family, PerTerm, Term, keep_first, rates},
    hopper, own_variants, tiled,
};
use crate::{
    device::{
        Device, Gemm, Launch, Matrix, Queue, Work,
        cuda::{Cuda, architecture::GpuSpec, visible},
    },
    reference::{Random, mix},
    statistics::median,
    types::{Dtype, Kernel, Layout, Shape},
};

/// Longer GEMMs take long to time, and say nothing new.
const LONGEST_CLOCKS: f64 = 4e6;
/// How hard a rate is held near its old value, so that one which no timing depends on stays there.
const INERTIA: f64 = 2e-5;

/// A variant with its demand.
pub struct Modelled {
    variant: Box<dyn Variant>,
    demand: Demand,
}

impl Modelled {
    pub fn new(variant: impl Variant + 'static, demand: Demand) -> Self {
        Self { variant: Box::new(variant), demand }
    }
}

/// A line of the file of timings.
#[derive(Serialize, Deserialize)]
struct Timing {
    dtype: Dtype,
    layout: Layout,
    m: usize,
    n: usize,
    k: usize,
    variant: String,
    clocks: f64,
}

/// Every variant that `best` chooses among, fastest first.
fn all(spec: GpuSpec, problem: GemmSpec) -> Vec<Modelled> {
    let rung = if problem.dtype == Dtype::Fp32 { Kernel::Register } else { Kernel::Mma };
    let tiled = tiled::search::all(spec, rung, problem).into_iter();
    let mut all =
        tiled.map(|variant| Modelled::new(variant, tiled::search::demand(&variant, spec))).collect_vec();
    if spec.architecture().has_wgmma && problem.dtype != Dtype::Fp32 {
        all.extend(hopper::all(spec, problem));
    }
    all.sort_by_cached_key(|modelled| modelled.demand.clocks() as u64);
    all
}

/// The shortlist, and in each family a draw of variants that the model expects to be up to half as slow again.
fn sample(spec: GpuSpec, problem: GemmSpec) -> Vec<Box<dyn Variant>> {
    let mut sample = own_variants(spec, Kernel::Best, problem).unwrap();
    for (_, family) in all(spec, problem).into_iter().into_group_map_by(|modelled| modelled.demand.family) {
        let limit = 1.5 * family[0].demand.clocks();
        let near = family.into_iter().take_while(|modelled| modelled.demand.clocks() < limit).enumerate();
        let shuffled =
            near.sorted_by_key(|(index, _)| mix(problem.shape.m as u64, *index as u64) % (8 + *index as u64));
        let mut drawn = shuffled.map(|(_, modelled)| modelled.variant).take(200).collect_vec();
        keep_first(&mut drawn, 5, 4, |variant| variant.sources());
        sample.extend(drawn);
    }
    sample.into_iter().unique_by(|variant| variant.name()).collect()
}

/// Shapes as `scripts/gemm-ratios.py` draws them, from another generator. The layouts take turns.
fn drawn(spec: GpuSpec) -> Vec<GemmSpec> {
    let [seed, count] = [("TPBENCH_FIT_SEED", 1), ("TPBENCH_FIT_SHAPES", 60)]
        .map(|(name, default)| env::var(name).map_or(default, |value| value.parse().unwrap()));
    let dtypes = env::var("TPBENCH_FIT_DTYPES").expect("run scripts/fit-gemm-costs");
    let mut problems = Vec::new();
    for dtype in dtypes.split(',').map(|name| Dtype::from_str(name, true).unwrap()) {
        let problem = |case: u64| {
            let [m, n, k] = [(0, 16.0), (1, 256.0), (2, 256.0)].map(|(axis, least): (u64, f64)| {
                let share = mix(mix(seed, case), axis) as f64 / u64::MAX as f64;
                (least * (16384.0 / least).powf(share) / 8.0).round() as usize * 8
            });
            GemmSpec::new(dtype, Layout::value_variants()[case as usize % 3], Shape::new(m, n, k))
        };
        let peak = spec.peaks(1.0)[&dtype];
        let brief = (0..).map(problem).filter(|problem| problem.shape.flops() / peak < LONGEST_CLOCKS);
        problems.extend(brief.take(count as usize));
    }
    problems
}

/// One GEMM on enough sets of buffers to pass L2.
fn buffer_sets(gpu: &Cuda, GemmSpec { dtype, layout, shape, .. }: GemmSpec) -> Vec<Gemm> {
    let device: &dyn Device = gpu;
    let set = |_| {
        let [a, b] =
            layout.operands(shape.m, shape.n, shape.k).map(|size| Matrix::new(gpu, size, dtype).unwrap());
        device.run(&Work::fill(&a, Random::new(1, 0), [0, 0])).unwrap();
        device.run(&Work::fill(&b, Random::new(1, 1), [0, 0])).unwrap();
        Gemm::new(
            Kernel::Best,
            layout,
            [&a, &b, &Matrix::new(gpu, [shape.m, shape.n], dtype.output()).unwrap()],
        )
    };
    let bytes = ((shape.m + shape.n) * shape.k + shape.m * shape.n) * dtype.bytes();
    (0..(2 * gpu.context.spec.cache_bytes).div_ceil(bytes).min(64)).map(set).collect()
}

/// The seconds of one launch in a burst.
fn seconds(gpu: &Cuda, variant: &dyn Variant, sets: &[Gemm]) -> f64 {
    let launches: Vec<Rc<dyn Launch>> =
        sets.iter().map(|set| variant.prepare(&gpu.context, set).unwrap()).collect();
    let count = sets.len() * if sets.len() > 1 { 12_usize.div_ceil(sets.len()) } else { 2 };
    let batch = gpu.batch(launches.into_iter().cycle().take(count).collect()).unwrap();
    let [start, end] = [(); 2].map(|()| gpu.event().unwrap());
    batch.run(Queue::MAIN).unwrap();
    start.record(Queue::MAIN).unwrap();
    batch.run(Queue::MAIN).unwrap();
    end.record(Queue::MAIN).unwrap();
    let seconds = end.seconds_since(&*start).unwrap();
    std::thread::sleep(Duration::from_secs_f64(2.0 * seconds));
    seconds / count as f64
}

fn timings_file() -> PathBuf {
    env::var_os("TPBENCH_FIT_TIMINGS").expect("run scripts/fit-gemm-costs").into()
}

#[test]
#[ignore = "a tool, which needs a GPU"]
fn time_variants() {
    let visible = &visible().unwrap()[0];
    let gpu = Cuda::open(visible).unwrap();
    let spec = gpu.context.spec;
    // The model's clock is a little under a Hopper's fastest, as under load.
    let hertz = 1.8e9;
    let problems = drawn(spec);
    let sources = |&problem: &GemmSpec| {
        sample(spec, problem).iter().flat_map(|variant| variant.sources()).collect_vec()
    };
    gpu.context.load(&problems.par_iter().flat_map_iter(sources).collect::<Vec<_>>()).unwrap();
    let mut file = csv::Writer::from_path(timings_file()).unwrap();
    for problem in problems {
        let GemmSpec { dtype, layout, shape: Shape { m, n, k }, .. } = problem;
        let sets = buffer_sets(&gpu, problem);
        for variant in sample(spec, problem) {
            let clocks = hertz * seconds(&gpu, &*variant, &sets);
            file.serialize(Timing { dtype, layout, m, n, k, variant: variant.name(), clocks }).unwrap();
        }
        file.flush().unwrap();
    }
}

/// The timed variants of one GEMM: each one's demand, and its clocks.
type Timed = Vec<(Demand, f64)>;

/// The mean error of the logarithms of the estimates, with outliers counted less.
///
/// Ranking needs only the differences between the variants of one GEMM, so their common error counts a quarter.
fn loss(problems: &[Timed], rates: &PerTerm) -> f64 {
    let damped = |error: f64| (error * error + 0.03 * 0.03).sqrt() - 0.03;
    let of_problem = |timed: &Timed| {
        let errors =
            timed.iter().map(|(demand, clocks)| (demand.clocks_at(rates) / clocks).ln()).collect_vec();
        let common = errors.iter().sum::<f64>() / errors.len() as f64;
        errors.iter().map(|error| damped(error - common)).sum::<f64>() / errors.len() as f64
            + damped(common) / 4.0
    };
    problems.iter().map(of_problem).sum::<f64>() / problems.len() as f64
}

/// Coordinate descent, by ever smaller factors. A rate of zero stays zero.
fn descend(problems: &[Timed], start: &PerTerm) -> PerTerm {
    let total = |rates: &PerTerm| {
        let moved =
            rates.iter().zip(start).filter(|(_, old)| **old > 0.0).map(|(new, old)| (new / old).ln().powi(2));
        loss(problems, rates) + INERTIA * moved.sum::<f64>()
    };
    let mut rates = *start;
    let mut least = total(&rates);
    for factor in [1.5, 1.2, 1.08, 1.03, 1.01] {
        for _ in 0..20 {
            let before = least;
            for (term, factor) in Term::iter().cartesian_product([factor, 1.0 / factor]) {
                let mut tried = rates;
                tried[term as usize] *= factor;
                let loss = total(&tried);
                if loss < least {
                    rates = tried;
                    least = loss;
                }
            }
            if least == before {
                break;
            }
        }
    }
    rates
}

#[test]
#[ignore = "a tool, which rewrites cost.csv"]
fn fit_rates() {
    let timings: Vec<Timing> =
        csv::Reader::from_path(timings_file()).unwrap().deserialize().try_collect().unwrap();
    let by_problem = timings.into_iter().into_group_map_by(|timing| {
        GemmSpec::new(timing.dtype, timing.layout, Shape::new(timing.m, timing.n, timing.k))
    });
    let modelled = |(problem, timings): (GemmSpec, Vec<Timing>)| -> Timed {
        let clocks = timings.into_iter().map(|timing| (timing.variant, timing.clocks)).into_group_map();
        let timed =
            |modelled: Modelled| Some((modelled.demand, median(clocks.get(&modelled.variant.name())?)));
        all(GpuSpec::H100, problem).into_iter().filter_map(timed).collect()
    };
    let problems: Vec<Timed> = by_problem.into_par_iter().map(modelled).collect();
    let mut columns = Vec::new();
    for family in Family::iter() {
        let own =
            |timed: &Timed| timed.iter().copied().filter(|(demand, _)| demand.family == family).collect_vec();
        let own = problems.iter().map(own).filter(|timed| !timed.is_empty()).collect_vec();
        let fitted = if own.is_empty() { *rates(family) } else { descend(&own, rates(family)) };
        if !own.is_empty() {
            let [before, after] = [rates(family), &fitted].map(|rates| 100.0 * loss(&own, rates));
            let variants = own.iter().map(Vec::len).sum::<usize>();
            println!(
                "{family}: {variants} variants of {} GEMMs, loss {before:.1}% before and {after:.1}% now",
                own.len()
            );
        }
        columns.push(fitted);
    }
    let rounded = |rate: f64| format!("{rate:.3e}").parse::<f64>().unwrap();
    let mut table = format!("term,{}\n", Family::iter().join(","));
    for term in Term::iter() {
        table += &format!("{term},{}\n", columns.iter().map(|rates| rounded(rates[term as usize])).join(","));
    }
    std::fs::write("src/device/cuda/gemm/cost.csv", table).unwrap();
}
