//! GEMMs. The kernels of one problem share their inputs and are timed in turn.

mod problem;

use anyhow::Result;
use itertools::{Itertools, iproduct};

pub use self::problem::GemmProblem;
use super::{Benchmark, Experiment, Experiments, harness::Session};
use crate::{
    bench::harness::{Compared, Conditions, measure::buffer_sets},
    device::ladder,
    error::catch_skipped,
    profiling::span,
    report::{
        Case, Record, Status,
        case::{GemmCase, Scope},
    },
    types::{Concurrency, DeviceKind, Dtype, Kernel, Layout, Regime, Shape, SizeClass, Sizes, or_default},
};

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Kernels to time against each other [default: the whole ladder]
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<Kernel>,
    /// Input types [default: fp32 for the scalar rungs and bf16 for the others; fp32,fp64 on the CPU]
    #[arg(long, value_delimiter = ',')]
    dtype: Vec<Dtype>,
    /// Sides of square GEMMs, such as 4096 [default: 512:8192 on a GPU]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    size: Option<Sizes>,
    /// Shapes of other GEMMs
    #[arg(long, value_name = "MxNxK", value_delimiter = ',')]
    shape: Vec<Shape>,
    /// How the operands are stored [default: nt]
    #[arg(long, value_delimiter = ',')]
    layout: Vec<Layout>,
    /// The state to measure in [default: burst]
    #[arg(long, value_delimiter = ',')]
    regime: Vec<Regime>,
}

/// The kernels to run in a type when none are asked for.
fn default_kernels(device: DeviceKind, dtype: Dtype) -> Vec<Kernel> {
    match device {
        DeviceKind::Cpu => ladder::of(device).iter().map(|rung| rung.kernel).collect(),
        DeviceKind::Cuda => [ladder::rungs(dtype), vec![Kernel::Best, Kernel::Cublas]].concat(),
    }
}

impl Options {
    /// Each type to run, with its kernels.
    fn entries(&self, device: DeviceKind) -> Vec<(Dtype, Vec<Kernel>)> {
        let kernels = |dtype: Dtype| or_default(&self.kernel, &default_kernels(device, dtype));
        if device == DeviceKind::Cpu || !self.dtype.is_empty() {
            let dtypes = or_default(&self.dtype, &[Dtype::Fp32, Dtype::Fp64]);
            return dtypes.into_iter().map(|dtype| (dtype, kernels(dtype))).collect();
        }
        // Each rung runs in its own type, and `best` and `cublas` beside whichever rungs there are.
        let is_rung = |kernel: &Kernel| !matches!(kernel, Kernel::Best | Kernel::Cublas);
        let entries = [Dtype::Fp32, Dtype::Bf16].map(|dtype| {
            let own =
                kernels(dtype).into_iter().filter(|kernel| default_kernels(device, dtype).contains(kernel));
            (dtype, own.collect_vec())
        });
        let with_rungs = entries.into_iter().filter(|(_, kernels)| kernels.iter().any(is_rung));
        or_default(&with_rungs.collect_vec(), &[(Dtype::Bf16, kernels(Dtype::Bf16))])
    }
}

impl Benchmark for Options {
    fn experiments(&self, session: &Session) -> Result<Experiments> {
        let sides: &[usize] = match session.size_class {
            SizeClass::QuickCpu => &[256],
            SizeClass::SmallCpu | SizeClass::QuickGpu => &[512, 1024],
            SizeClass::LargeCpu => &[512, 1024, 2048],
            SizeClass::Gpu => &[512, 1024, 2048, 4096, 8192],
        };
        let squares = |sides: &[usize]| sides.iter().copied().map(Shape::square).collect_vec();
        let given = [squares(self.size.as_ref().map_or(&[], |sizes| &sizes.0)), self.shape.clone()].concat();
        let device = session.kind();
        let problems = iproduct!(
            or_default(&self.regime, &[Regime::Burst]),
            or_default(&self.layout, &[Layout::Nt]),
            or_default(&given, &squares(sides)),
            self.entries(device)
        );
        let comparison = |(regime, layout, shape, (dtype, kernels))| {
            let problem = GemmProblem { dtype, layout, shape };
            Comparison { device, kernels, problem, regime }
        };
        Ok(problems.map(|problem| Box::new(comparison(problem)) as _).collect())
    }
}

/// The top rung in each type. On a GPU: beside cuBLAS, in the layer's three layouts, and sustained.
pub fn suite(session: &Session) -> Result<Experiments> {
    use Dtype::*;
    use Kernel::*;
    let square = |side: usize, kernels: &[Kernel], dtypes: &[Dtype]| Options {
        kernel: kernels.to_vec(),
        dtype: dtypes.to_vec(),
        shape: vec![Shape::square(side)],
        ..Options::default()
    };
    let parts = match session.size_class {
        SizeClass::QuickCpu => vec![square(384, &[Best], &[Fp32, Fp64])],
        SizeClass::SmallCpu => vec![square(1024, &[Best], &[Fp32, Fp64])],
        SizeClass::LargeCpu => vec![square(4096, &[Best], &[Fp32, Fp64])],
        SizeClass::QuickGpu => vec![square(1024, &[Naive, Best, Cublas], &[Bf16])],
        SizeClass::Gpu => vec![
            square(4096, &[Best, Cublas], &[Fp64]),
            square(4096, &[Naive, Best, Cublas], &[Bf16]),
            Options {
                layout: vec![Layout::Nt, Layout::Nn, Layout::Tn],
                ..square(8192, &[Best, Cublas], &[Bf16])
            },
            Options { regime: vec![Regime::Sustained], ..square(8192, &[Best, Cublas], &[Bf16]) },
        ],
    };
    parts.iter().map(|options| options.experiments(session)).flatten_ok().collect()
}

/// The top rung in each type. On a GPU: bf16 and fp64 on the tensor cores, and fp32 on the scalar units.
pub fn for_health(session: &Session) -> Result<Experiments> {
    if !session.on_gpu() {
        return suite(session);
    }
    let square = |(dtype, side)| {
        let shape = vec![Shape::square(if session.settings.quick { 1024 } else { side })];
        Options { kernel: vec![Kernel::Best], dtype: vec![dtype], shape, ..Options::default() }
            .experiments(session)
    };
    let sides = [(Dtype::Bf16, 8192), (Dtype::Fp64, 4096), (Dtype::Fp32, 4096)];
    sides.into_iter().map(square).flatten_ok().collect()
}

/// Several kernels on one problem.
struct Comparison {
    device: DeviceKind,
    kernels: Vec<Kernel>,
    problem: GemmProblem,
    regime: Regime,
}

impl Comparison {
    fn record(&self, kernel: Kernel) -> Record {
        let Self { problem: GemmProblem { dtype, layout, shape }, regime, .. } = *self;
        Record::planned(Case::Gemm(GemmCase { kernel, dtype, layout, shape, regime }), Scope::on(self.device))
    }
}

impl Experiment for Comparison {
    fn planned(&self) -> Vec<Record> {
        self.kernels.iter().map(|&kernel| self.record(kernel)).collect()
    }

    fn bytes(&self) -> usize {
        self.problem.set_bytes(self.kernels.len())
    }

    fn run(&self, session: &Session) -> Result<Vec<Record>> {
        let device = session.device();
        let set_bytes = self.problem.set_bytes(1);
        let sets = buffer_sets(device, set_bytes);
        let setup = span!(Setup, "set-up");
        let inputs = session.world.all.agree_to_run(self.problem.inputs(&session.operands(device), sets))?;
        let mut candidates = Vec::new();
        let mut records = Vec::new();
        for &kernel in &self.kernels {
            match catch_skipped(inputs.tuned(session, self.record(kernel), kernel, self.regime))? {
                Ok(candidate) => candidates.push(candidate),
                Err(reason) => records.push(self.record(kernel).skipped(reason)),
            }
        }
        drop(setup);

        let rival = if self.device == DeviceKind::Cpu { Kernel::Blas } else { Kernel::Cublas };
        let baseline = candidates.iter().position(|candidate| kernel_of(&candidate.record) == Some(rival));
        let mut sampling = session.sampling(self.regime);
        if rival == Kernel::Blas && baseline.is_some() && self.regime == Regime::Burst {
            // A rest as long as the sample outlasts the spinning of idle threads, the library's and tpbench's alike.
            sampling.rest = 1.0;
        }
        let conditions = Conditions {
            device,
            concurrency: Concurrency::Together,
            sampling,
            working_set: Some(sets * set_bytes),
        };
        records.extend(with_ratios_to(rival, session.time_against(baseline, &conditions, candidates)?));
        records
            .sort_by_key(|record| self.kernels.iter().position(|&kernel| kernel_of(record) == Some(kernel)));
        Ok(records)
    }
}

fn kernel_of(record: &Record) -> Option<Kernel> {
    record.case.of::<GemmCase>().map(|case| case.kernel)
}

fn with_ratios_to(rival: Kernel, compared: Vec<Compared>) -> Vec<Record> {
    let is_baseline = |record: &&Record| kernel_of(record) == Some(rival) && record.status == Status::Passed;
    let baseline = compared.iter().map(|compared| &compared.record).find(is_baseline).and_then(Record::rate);
    let with_ratio = |Compared { mut record, speed_up }| {
        let ratio = record.rate().zip(baseline).map(|(rate, baseline)| rate / baseline);
        let interval = speed_up.zip(ratio).map(|(found, ratio)| found.including(ratio));
        if rival == Kernel::Blas {
            record.metrics.ratio_to_blas = ratio;
            record.metrics.ratio_to_blas_interval = interval;
        } else {
            record.metrics.ratio_to_cublas = ratio;
            record.metrics.ratio_to_cublas_interval = interval;
        }
        record
    };
    compared.into_iter().map(with_ratio).collect()
}
