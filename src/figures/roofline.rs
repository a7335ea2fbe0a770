//! A device's roofs from its measurements, and each kernel's place under them.

use std::{collections::BTreeMap, mem::take};

use crate::{
    report::{Counts, DeviceInfo, Record, Report, Roof, Roofs, Status, case::RooflineCase},
    types::{Bound, DeviceKind, Dtype, Kernel, Level, Precision, Role},
};

/// Bytes that an SM reads from shared memory per cycle.
const SHARED_BYTES_PER_CYCLE: f64 = 128.0;
const WARP: f64 = 32.0;
/// A kernel this near its compute roof is compute-bound whatever its traffic, since less traffic could not speed it up.
const AT_COMPUTE_ROOF: f64 = 0.95;

/// Computes a run's roofs, and places each kernel under them.
pub fn complete(report: &mut Report) {
    if let Some(rank) = report.ranks.first() {
        report.roofs = measured(&report.results, &rank.device);
    }
    let dram = report.roofs.memory.get(&Level::Dram).map(|roof| roof.rate);
    for roof in report.roofs.compute.values_mut() {
        roof.ridge = dram.map(|dram| roof.rate / dram);
    }
    for record in &mut report.results {
        add_loads(record);
        let Some((work, seconds)) = record.roofline.as_mut().zip(record.seconds) else { continue };
        place(work, seconds.median, &report.roofs);
        let flops = work.precision.map_or(0.0, |precision| work.flops[&precision]);
        record.metrics.flops = Some(flops);
        record.metrics.intensity = work.intensity.get(&Level::Dram).copied();
        record.metrics.flops_per_second = record.per_second(flops);
    }
}

/// Adds what the inner loop of `naive` or `tiled` loads from the caches, which is all that tells the two apart.
fn add_loads(record: &mut Record) {
    let Some(probe) = record.case.of().and_then(RooflineCase::probe) else { return };
    let Some((work, shape)) = record.roofline.as_mut().zip(probe.shape) else { return };
    let element = probe.dtype.bytes() as f64;
    // A GPU's L1 and shared memory serve a warp one 128-byte line per cycle, however little of it the warp uses. These
    // are the cycles for one term of K. A 16-byte load holds several terms, and takes two cycles if all threads share it.
    let vector_loads = element / 16.0;
    let gpu_bytes = |cycles: f64| cycles * SHARED_BYTES_PER_CYCLE / WARP;
    let per_multiply_add = match (record.device, record.resolved.kernel) {
        // The threads share their vector of A. B is in the layout `nt`, so each thread's vector is in another line.
        (DeviceKind::Cuda, Some(Kernel::Naive)) => vec![(Level::L1, gpu_bytes((2.0 + WARP) * vector_loads))],
        // Here their elements of B are neighbours.
        (DeviceKind::Cuda, Some(Kernel::Tiled)) => {
            vec![(Level::Shared, element + gpu_bytes(2.0 * vector_loads))]
        }
        // A row of A stays in L1, and all of B passes it.
        (DeviceKind::Cpu, Some(Kernel::Naive)) => vec![(Level::L1, 2.0 * element), (Level::L2, element)],
        // A's element is in a register, and a tile of B in L1.
        (DeviceKind::Cpu, Some(Kernel::Tiled)) => vec![(Level::L1, element)],
        _ => Vec::new(),
    };
    for (level, bytes) in per_multiply_add {
        work.bytes.entry(level).or_insert(bytes * shape.flops() / 2.0);
    }
}

/// The level of memory whose roof allows the least speed, and the least time that it allows.
pub fn tightest_level(work: &Counts, roofs: &Roofs) -> Option<(Level, f64)> {
    let seconds = |(&level, bytes): (&Level, &f64)| Some((level, bytes / roofs.of_level(level)?.rate));
    work.bytes.iter().filter_map(seconds).max_by(|a, b| a.1.total_cmp(&b.1))
}

/// Each roof is the highest rate that any kernel reached.
fn measured(results: &[Record], device: &DeviceInfo) -> Roofs {
    fn raise<Kind: Ord>(roofs: &mut BTreeMap<Kind, Roof>, kind: Kind, rate: f64, derived_peak: Option<f64>) {
        let roof = roofs.entry(kind).or_insert(Roof { derived_peak, ..rate.into() });
        roof.rate = roof.rate.max(rate);
    }
    let mut roofs = Roofs::default();
    for record in results.iter().filter(|record| record.status == Status::Passed) {
        let Some((work, seconds)) = record.roofline.as_ref().zip(record.seconds) else { continue };
        if let Some(level) = record.case.of().and_then(RooflineCase::probe).and_then(|probe| probe.level) {
            let rate = work.bytes.get(&level).map_or(0.0, |bytes| bytes / seconds.median);
            raise(&mut roofs.memory, level, rate, memory_peak(device, level));
        }
        for (&precision, flops) in &work.flops {
            raise(&mut roofs.compute, precision, flops / seconds.median, compute_peak(device, precision));
        }
    }
    roofs
}

fn compute_peak(device: &DeviceInfo, precision: Precision) -> Option<f64> {
    let peaks = &device.peak_flops_per_second;
    match precision {
        // On both architectures with known peaks, the scalar units have half the tensor cores' rate.
        Precision::Fp64 => peaks.get(&Dtype::Fp64).map(|peak| peak / 2.0),
        _ => peaks.iter().find(|(dtype, _)| Precision::fastest(**dtype) == precision).map(|(_, peak)| *peak),
    }
}

fn memory_peak(device: &DeviceInfo, level: Level) -> Option<f64> {
    match level {
        Level::Dram => device.peak_bytes_per_second,
        Level::Shared if device.kind == DeviceKind::Cuda => {
            Some(SHARED_BYTES_PER_CYCLE * device.multiprocessors? as f64 * device.clock_hertz?)
        }
        _ => None,
    }
}

/// Derives a kernel's precision, intensities and bound. It has no bound without a roof of each kind.
fn place(work: &mut Counts, seconds: f64, roofs: &Roofs) {
    // A saved report may have been placed under other roofs.
    *work = Counts { flops: take(&mut work.flops), bytes: take(&mut work.bytes), ..Counts::default() };
    let dominant = work.flops.iter().filter(|(_, flops)| **flops > 0.0).max_by(|a, b| a.1.total_cmp(b.1));
    let Some((&precision, &flops)) = dominant else { return };
    work.precision = Some(precision);
    let traffic = work.bytes.iter().filter(|(_, bytes)| **bytes > 0.0);
    work.intensity = traffic.map(|(&level, bytes)| (level, flops / bytes)).collect();
    let Some(((level, moving), roof)) = tightest_level(work, roofs).zip(roofs.compute.get(&precision)) else {
        return;
    };
    let computing = flops / roof.rate;
    let is_memory_bound = moving > computing && computing < AT_COMPUTE_ROOF * seconds;
    let least_seconds = if is_memory_bound { moving } else { computing };
    work.level = is_memory_bound.then_some(level);
    work.bound = Some(if is_memory_bound { Bound::Memory } else { Bound::Compute });
    work.share_of_roof = Some(least_seconds / seconds).filter(|share| share.is_finite());
}

/// One kernel, with all its launches summed.
pub struct Summed {
    pub name: String,
    pub role: Option<Role>,
    pub launches: usize,
    pub seconds: f64,
    pub work: Counts,
}

/// A kernel's place on the chart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    /// FLOP per byte. It is infinite without traffic.
    pub intensity: f64,
    /// FLOP per second.
    pub rate: f64,
}

impl Summed {
    /// The FLOP per second of its dominant precision.
    pub fn rate(&self) -> Option<f64> {
        Some(self.work.flops[&self.work.precision?] / self.seconds)
    }

    /// Its point with the FLOP of all precisions.
    pub fn point(&self, level: Level) -> Option<Point> {
        self.point_of(self.work.total(true), level)
    }

    /// Its point without the tensor cores' FLOP, if it has any.
    pub fn scalar_point(&self, level: Level) -> Option<Point> {
        let scalar = self.work.total(false);
        self.point_of(scalar, level).filter(|_| scalar < self.work.total(true))
    }

    fn point_of(&self, flops: f64, level: Level) -> Option<Point> {
        let bytes = self.work.bytes.get(&level).copied().unwrap_or(0.0);
        (flops > 0.0).then(|| Point { intensity: flops / bytes, rate: flops / self.seconds })
    }
}

/// A report's kernels: tpbench's own in the order that they ran, and imported ones by their time.
pub fn kernels(report: &Report) -> Vec<Summed> {
    let mut all: Vec<Summed> = Vec::new();
    let mut known = BTreeMap::new();
    for record in report.results.iter().filter(|record| record.status != Status::Failed) {
        let Some((work, seconds)) = record.roofline.as_ref().zip(record.seconds) else { continue };
        let Some(case) = record.case.of::<RooflineCase>() else { continue };
        let role = case.probe().map(|probe| probe.role);
        let name = case
            .probe()
            .map_or_else(|| case.kernel().to_owned(), |probe| format!("{} {}", probe.kernel, probe.dtype));
        let index = *known.entry((name.clone(), role)).or_insert(all.len());
        if index == all.len() {
            all.push(Summed { name, role, launches: 0, seconds: 0.0, work: Counts::default() });
        }
        let sum = &mut all[index];
        sum.launches += 1;
        sum.seconds += seconds.median;
        for (&precision, flops) in &work.flops {
            *sum.work.flops.entry(precision).or_default() += flops;
        }
        for (&level, bytes) in &work.bytes {
            *sum.work.bytes.entry(level).or_default() += bytes;
        }
    }
    for sum in &mut all {
        place(&mut sum.work, sum.seconds, &report.roofs);
    }
    if report.ranks.is_empty() {
        all.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_roof_above_the_dominant_precision_is_the_bound() {
        let roofs = Roofs {
            compute: [(Precision::Fp32, 100.0.into())].into(),
            memory: [(Level::Dram, 10.0.into()), (Level::L2, 20.0.into())].into(),
        };
        let placed = |dram: f64, l2: f64| {
            let mut work = Counts {
                flops: [(Precision::Fp64, 7.0), (Precision::Fp32, 100.0)].into(),
                bytes: [(Level::Dram, dram), (Level::L2, l2)].into(),
                ..Counts::default()
            };
            place(&mut work, 8.0, &roofs);
            (
                work.bound.unwrap(),
                work.level,
                work.share_of_roof.unwrap(),
                work.intensity.get(&Level::Dram).copied(),
            )
        };
        assert_eq!(placed(40.0, 40.0), (Bound::Memory, Some(Level::Dram), 0.5, Some(2.5)));
        assert_eq!(placed(5.0, 40.0), (Bound::Memory, Some(Level::L2), 0.25, Some(20.0)));
        assert_eq!(placed(0.0, 10.0), (Bound::Compute, None, 0.125, None));
    }

    /// The counts follow from the kernels' source, and the times are an H200's.
    #[test]
    fn naive_and_tiled_lie_just_under_the_roof_of_l1_and_shared_memory() {
        let mut report = Report::load("results/h200-roofline.json".as_ref()).unwrap();
        complete(&mut report);
        let kernels = kernels(&report);
        for (name, level, intensity) in
            [("naive fp32", Level::L1, 1.0 / 17.0), ("tiled fp32", Level::Shared, 1.0 / 3.0)]
        {
            let work = &kernels.iter().find(|kernel| kernel.name == name).unwrap().work;
            assert_eq!((work.level, work.intensity[&level]), (Some(level), intensity));
            assert!((0.75..=1.0).contains(&work.share_of_roof.unwrap()), "{name}: {work:?}");
        }
    }

    /// An H200's `wgmma` on a square of 4096, whose requests come to 101% of L2's roof.
    #[test]
    fn a_kernel_at_its_compute_roof_is_not_memory_bound() {
        let roofs = Roofs {
            compute: [(Precision::TensorBf16, 849.6e12.into())].into(),
            memory: [(Level::L2, 8310e9.into())].into(),
        };
        let placed = |seconds: f64| {
            let mut work = Counts {
                flops: [(Precision::TensorBf16, 137.44e9)].into(),
                bytes: [(Level::L2, 1375.7e6)].into(),
                ..Counts::default()
            };
            place(&mut work, seconds, &roofs);
            (work.bound.unwrap(), work.level, (100.0 * work.share_of_roof.unwrap()).round())
        };
        assert_eq!(placed(164.45e-6), (Bound::Compute, None, 98.0));
        assert_eq!(placed(175e-6), (Bound::Memory, Some(Level::L2), 95.0));
    }
}
