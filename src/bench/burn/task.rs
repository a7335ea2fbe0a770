//! One load of a burn-in: setting it up on a device, and what it has found at the end.

use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;

use super::burner::{Burner, InputSet};
use crate::{
    bench::{
        gemm::GemmProblem,
        harness::{
            BufferSet, Injector, Live, Operands,
            check::Checked,
            measure::{Timing, is_cache_resident, typical},
        },
        stream::{Buffers, Stores},
    },
    device::{Device, Matrix, cache::fingerprint},
    report::{
        Burn, Case, Checksum, Libraries, Moment, Record, Resolved,
        case::{Amount, BurnCase, Scope},
    },
    types::{Checking, DeviceKind, Kernel, Shape, StreamTest},
};

const MOST_MOMENTS: usize = 120;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Task {
    pub device: DeviceKind,
    pub case: BurnCase,
    /// The first of its seeds.
    pub seed: u64,
}

/// What one task found on one rank.
pub struct Outcome {
    pub timing: Timing,
    pub checked: Checked,
    pub mismatch: Option<String>,
    pub resolved: Resolved,
    pub cache_resident: bool,
    pub burn: Burn,
}

impl Task {
    pub fn record(&self) -> Record {
        Record::planned(Case::Burn(self.case), Scope::on(self.device))
    }

    /// Checking each of STREAM's results would add a third to its traffic.
    fn checking(&self) -> Checking {
        if self.case.shape.is_some() { self.case.check.unwrap_or(Checking::Every) } else { Checking::Last }
    }

    /// The bytes of its largest buffer.
    fn buffer_bytes(&self) -> usize {
        let of_gemm = |shape: Shape| Matrix::footprint([shape.m, shape.n], self.case.dtype.output());
        self.case.shape.map(of_gemm).or(self.case.bytes).unwrap_or_default()
    }

    /// A second result lets a check run beside the next GEMM, which is safe only with tpbench's own kernels.
    fn results(&self) -> usize {
        let is_library = matches!(self.case.kernel, Some(Kernel::Cublas | Kernel::Blas));
        if self.case.shape.is_some() && !is_library { 2 } else { 1 }
    }

    /// Each seed has two inputs and its results.
    pub fn bytes(&self) -> usize {
        self.buffer_bytes().saturating_mul((2 + self.results()) * self.case.seeds.unwrap_or(1))
    }

    /// One for each result, all on the same inputs.
    fn sets(&self, operands: &Operands) -> Result<Vec<BufferSet>> {
        let BurnCase { dtype, shape, kernel, .. } = self.case;
        match shape {
            Some(shape) => {
                let inputs = GemmProblem::square(dtype, shape.m).inputs(operands, 1)?;
                let sets = |_| Ok(inputs.untuned(operands.device, kernel.unwrap_or(Kernel::Best))?.sets);
                (0..self.results()).map(sets).flatten_ok().collect()
            }
            None => {
                let buffers = Buffers::new(operands, dtype, self.buffer_bytes())?;
                Ok(buffers.workload(operands.device, StreamTest::Triad, Stores::Streaming)?.sets)
            }
        }
    }

    pub fn start<'a>(&self, rank: usize, device: &'a dyn Device, injector: Injector) -> Result<Burner<'a>> {
        let input_set = |index: usize| {
            let operands = Operands::new(device, self.seed.wrapping_add(index as u64), injector.clone());
            InputSet::start(device, self.sets(&operands)?)
        };
        let input_sets = (0..self.case.seeds.unwrap_or(1)).map(input_set).try_collect()?;
        let idle = Duration::from_millis(self.case.idle_milliseconds.unwrap_or(0));
        Ok(Burner::new(device, input_sets, self.checking(), idle, injector, Live::new(self.record(), rank)))
    }

    /// A hash of all that decides the bits of a result, beside the case itself.
    fn recipe(&self, device: &dyn Device, resolved: &Resolved) -> Result<String> {
        let mut libraries = Libraries::default();
        device.describe_libraries(&mut libraries);
        let info = device.info();
        let software = [env!("CARGO_PKG_VERSION"), device.kernels_fingerprint()];
        let all = (
            self.seed,
            &info.name,
            info.multiprocessors,
            software,
            libraries.nvrtc,
            libraries.cublas,
            resolved,
        );
        Ok(fingerprint([serde_json::to_vec(&all)?]))
    }

    pub fn finish(
        &self,
        rank: usize,
        device: &dyn Device,
        burner: &Burner,
        timing: Timing,
    ) -> Result<Outcome> {
        let resolved = burner.resolved();
        let series = self.series(&timing, &burner.right);
        let burn = Burn {
            rank,
            operations: timing.samples.len() * timing.batch,
            seconds: series.last().map_or(0.0, |last| last.seconds),
            checked: Some(burner.compared),
            checksum: Some(Checksum { value: burner.checksum()?, recipe: self.recipe(device, &resolved)? }),
            series,
        };
        let cache_resident = is_cache_resident(device, (2 + self.results()) * self.buffer_bytes());
        let checked = burner.checked.clone();
        Ok(Outcome { timing, checked, mismatch: burner.mismatch.clone(), resolved, cache_resident, burn })
    }

    fn series(&self, timing: &Timing, right: &[bool]) -> Vec<Moment> {
        let count = timing.samples.len();
        let work = self.record().work().map_or(0.0, Amount::value);
        let mut seconds = 0.0;
        let each = count.div_ceil(MOST_MOMENTS);
        let series = (0..count).step_by(each).map(|first| {
            let stretch = first..count.min(first + each);
            let spent: f64 = timing.samples[stretch.clone()].iter().sum();
            seconds += spent * timing.batch as f64;
            Moment {
                seconds,
                rate: work * stretch.len() as f64 / spent,
                right: right[stretch.clone()].iter().all(|&right| right),
                telemetry: timing.readings.get(stretch).and_then(typical).unwrap_or_default(),
            }
        });
        series.collect()
    }
}
