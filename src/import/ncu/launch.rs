//! One launch's time, FLOP, bytes and peaks, from whichever counters it has.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::counter::{Counter, Form, INSTRUCTIONS, Instruction, Pipe, Quantity, TRAFFIC, TensorOps};
use crate::{
    report::Counts,
    types::{Level, Precision},
};

/// Compilers move registers with tensor-pipe instructions, which keeps the pipe slightly busy in any kernel.
const BUSY_PERCENT: f64 = 3.0;

/// A launch's values. One that is `n/a` is NaN.
pub struct Counters<'a> {
    pub values: Vec<(&'a Counter, f64)>,
    pub has_sparsity: bool,
}

/// What a launch did.
pub struct Work {
    pub counts: Counts,
    /// Whether its tensor FLOP are estimated from a count of instructions.
    pub is_estimated: bool,
    pub uncounted: Vec<Uncounted>,
}

/// Work that a profile shows, but that is not in the FLOP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Uncounted {
    /// A pipe was at work, and no counter gives its FLOP.
    Pipe { pipe: Pipe, busy_percent: Option<f64> },
    /// A precision has work, but the profile lacks some of its instructions.
    Instructions(Precision),
    /// Most FLOP are fp16, and the profile does not show whether its instructions had one lane or two.
    HalfLanes,
}

impl<'a> Counters<'a> {
    /// A value that is `n/a` counts as one that was not collected.
    fn get(&self, quantity: &Quantity, form: Form) -> Option<f64> {
        let all =
            self.values.iter().filter(|(counter, _)| counter.form == form && counter.quantity == *quantity);
        all.map(|(_, value)| *value).find(|value| !value.is_nan())
    }

    /// The clock that a quantity's cycles are of.
    fn clock(&self, quantity: &Quantity) -> Option<f64> {
        let cycles = Quantity::Cycles(match quantity {
            Quantity::Traffic(traffic) => Some(traffic.level),
            Quantity::DramReads | Quantity::DramWrites => Some(Level::Dram),
            _ => None,
        });
        self.get(&cycles, Form::PerSecond)
            .or_else(|| Some(self.get(&cycles, Form::Total)? / self.get(&Quantity::Duration, Form::Total)?))
    }

    pub fn seconds(&self) -> Option<f64> {
        let cycles = |form| self.get(&Quantity::Cycles(None), form);
        self.get(&Quantity::Duration, Form::Total)
            .filter(|seconds| *seconds > 0.0)
            .or_else(|| Some(cycles(Form::Total)? / cycles(Form::PerSecond)?))
            .filter(|seconds| seconds.is_normal())
    }

    fn total(&self, quantity: &Quantity) -> Option<f64> {
        let rate = || {
            self.get(quantity, Form::PerSecond)
                .or_else(|| Some(self.get(quantity, Form::PerCycle)? * self.clock(quantity)?))
        };
        self.get(quantity, Form::Total).or_else(|| Some(rate()? * self.seconds()?))
    }

    fn peak(&self, quantity: &Quantity) -> Option<f64> {
        let by_cycle = || Some(self.get(quantity, Form::PeakPerCycle)? * self.clock(quantity)?);
        by_cycle().or_else(|| self.get(quantity, Form::PeakPerSecond)).filter(|peak| peak.is_normal())
    }

    /// Whether the fp16 counters are bare totals. The usual recipe that collects those counts one lane per instruction.
    /// NVIDIA's own sections count two, and come as rates with a peak.
    fn has_bare_half_counts(&self) -> bool {
        let is_half = |counter: &Counter| matches!(counter.quantity, Quantity::Scalar(row) if row.precision == Precision::Fp16);
        self.values.iter().all(|(counter, _)| !is_half(counter) || counter.form == Form::Total)
    }

    /// The FLOP of a scalar precision, if the profile counts any of its instructions. Without its FMA they are NaN.
    fn scalar_flops(&self, precision: Precision) -> Option<f64> {
        let has_one_lane = precision == Precision::Fp16 && self.has_bare_half_counts();
        let flops = INSTRUCTIONS.iter().filter(|row| row.precision == precision).filter_map(|row| {
            Some(self.total(&Quantity::Scalar(row))? * row.flops * if has_one_lane { 1.0 } else { row.lanes })
        });
        let fma = Quantity::Scalar(Instruction::fma(precision)?);
        if self.total(&fma).is_some() {
            return flops.sum1();
        }
        let counts_fma = |counter: &Counter| {
            counter.quantity == fma && matches!(counter.form, Form::Total | Form::PerSecond | Form::PerCycle)
        };
        (flops.count() > 0 || self.values.iter().any(|(counter, _)| counts_fma(counter))).then_some(f64::NAN)
    }

    fn tensor_counters(&self) -> impl Iterator<Item = (&'a Quantity, &'a TensorOps)> {
        self.values.iter().filter_map(|&(counter, _)| match &counter.quantity {
            Quantity::Tensor(ops) => Some((&counter.quantity, &**ops)),
            _ => None,
        })
    }

    /// Several counters can count one operation. The largest are taken first, and any that overlaps one is left out.
    fn tensor_flops(&self) -> BTreeMap<Precision, f64> {
        let counts = self.tensor_counters().filter_map(|(quantity, ops)| Some((ops, self.total(quantity)?)));
        let mut counts = counts.collect_vec();
        let is_mixed = |ops: &TensorOps| ops.source_name.contains('_');
        counts.sort_by(|a, b| b.1.total_cmp(&a.1).then(is_mixed(a.0).cmp(&is_mixed(b.0))));
        let mut taken: Vec<&TensorOps> = Vec::new();
        let mut flops = BTreeMap::new();
        for (ops, count) in counts {
            if !taken.iter().any(|other| other.overlaps(ops)) {
                *flops.entry(ops.precision()).or_default() += count;
                taken.push(ops);
            }
        }
        flops
    }

    fn bytes(&self, level: Level) -> Option<f64> {
        let mut rows = TRAFFIC.iter().filter(|row| row.level == level);
        let both_ways = || Some(self.total(&Quantity::DramReads)? + self.total(&Quantity::DramWrites)?);
        rows.find_map(|row| {
            Some(self.total(&Quantity::Traffic(row))? * row.bytes).filter(|bytes| bytes.is_finite())
        })
        .or_else(|| both_ways().filter(|bytes| level == Level::Dram && bytes.is_finite()))
    }

    /// Its work, or the names of the counters that it lacks.
    pub fn work(&self, flops_per_instruction: f64) -> Result<Work, Vec<&'static str>> {
        let mut flops = self.tensor_flops();
        let estimate = self.total(&Quantity::TensorInstructions).filter(|_| flops.is_empty());
        flops.extend(estimate.map(|count| (Precision::Tensor, count * flops_per_instruction)));
        let scalars = INSTRUCTIONS.iter().map(|row| row.precision).dedup();
        flops.extend(scalars.filter_map(|precision| Some((precision, self.scalar_flops(precision)?))));
        let levels = TRAFFIC.iter().map(|row| row.level).dedup();
        let bytes: BTreeMap<_, _> = levels.filter_map(|level| Some((level, self.bytes(level)?))).collect();

        let mut lacking = Vec::new();
        if self.seconds().is_none() {
            lacking.push("gpu__time_duration.sum");
        }
        if flops.is_empty() || flops.values().any(|flops| !flops.is_finite()) {
            lacking.push("sm__sass_thread_inst_executed_op_{d,f,h}{add,mul,fma}_pred_on.sum");
        }
        if !bytes.contains_key(&Level::Dram) {
            lacking.push("dram__bytes.sum");
        }
        if !lacking.is_empty() {
            return Err(lacking);
        }
        Ok(Work {
            uncounted: self.uncounted(&flops),
            is_estimated: estimate.is_some_and(|count| count > 0.0),
            counts: Counts { flops, bytes, ..Counts::default() },
        })
    }

    fn uncounted(&self, flops: &BTreeMap<Precision, f64>) -> Vec<Uncounted> {
        let of = |precision| flops.get(&precision).copied().unwrap_or(0.0);
        let is_mostly_half =
            of(Precision::Fp16) > 0.0 && flops.values().all(|&other| other <= of(Precision::Fp16));
        let is_counted = |pipe: &Pipe| match *pipe {
            Pipe::Tensor => flops.iter().any(|(precision, &flops)| !precision.is_scalar() && flops > 0.0),
            Pipe::Scalar(Precision::Fp64) if of(Precision::TensorFp64) > 0.0 => true,
            Pipe::Scalar(precision) => flops.contains_key(&precision),
            Pipe::ScalarFp8 => false,
        };
        let pipes = self.values.iter().filter_map(|(counter, _)| match counter.quantity {
            Quantity::Activity(pipe) => Some(pipe),
            Quantity::TensorInstructions => Some(Pipe::Tensor),
            _ => None,
        });
        let busy = pipes.unique().filter(|pipe| !is_counted(pipe)).filter_map(|pipe| self.activity(pipe));
        let lacked = INSTRUCTIONS.iter().filter(|row| {
            row.is_universal() && of(row.precision) > 0.0 && self.total(&Quantity::Scalar(row)).is_none()
        });
        busy.chain(lacked.map(|row| Uncounted::Instructions(row.precision)).dedup())
            .chain((is_mostly_half && self.has_bare_half_counts()).then_some(Uncounted::HalfLanes))
            .collect()
    }

    /// A pipe's work, if any counter shows some.
    fn activity(&self, pipe: Pipe) -> Option<Uncounted> {
        let is_tensor = pipe == Pipe::Tensor;
        let most = |form: Form| {
            let own =
                self.values.iter().filter(|(counter, _)| counter.form == form).filter(|(counter, _)| {
                    counter.quantity == Quantity::Activity(pipe)
                        || (is_tensor && counter.quantity == Quantity::TensorInstructions)
                });
            own.map(|(_, value)| *value).reduce(f64::max)
        };
        // On Ampere and Hopper, HFMA2 can run on the tensor pipe. A warp's instruction is taken to have 16 threads or more.
        let hfma = Instruction::fma(Precision::Fp16).filter(|_| is_tensor).map(Quantity::Scalar);
        let explained = hfma.and_then(|hfma| self.total(&hfma)).unwrap_or(0.0) / 16.0;
        let busy_percent = most(Form::PercentOfPeak).filter(|percent| !percent.is_nan());
        let is_seen = match busy_percent {
            Some(percent) => percent >= if is_tensor { BUSY_PERCENT } else { f64::MIN_POSITIVE },
            None => most(Form::Total).is_some_and(|count| count > explained),
        };
        is_seen.then_some(Uncounted::Pipe { pipe, busy_percent })
    }

    /// The FLOP per second that the peak counters allow, at the clock that the launch ran at.
    pub fn compute_roof(&self, precision: Precision) -> Option<f64> {
        match Instruction::fma(precision) {
            Some(fma) => Some(self.peak(&Quantity::Scalar(fma))? * fma.flops * fma.lanes),
            None => self.tensor_roof(precision),
        }
    }

    /// The dense peak of the fastest instruction that accumulates in full precision. Sparsity and fp16 accumulators can
    /// each double it, so they count only where the launch used them.
    fn tensor_roof(&self, precision: Precision) -> Option<f64> {
        let own = self.tensor_counters().filter(|(_, ops)| ops.precision() == precision);
        let roofs = own.filter_map(|(quantity, ops)| {
            let is_used = self.total(quantity).is_some_and(|count| count > 0.0);
            // A counter that does not tell sparse from dense has the sparse peak.
            let is_doubled = match ops.is_sparse {
                Some(is_sparse) => is_sparse && !is_used,
                None => self.has_sparsity && ops.source.is_none_or(|source| source.can_be_sparse),
            };
            let applies = is_used || ops.destination.as_deref() != Some("fp16");
            Some((applies, self.peak(quantity)? / if is_doubled { 2.0 } else { 1.0 }))
        });
        roofs.max_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1))).map(|(_, roof)| roof)
    }

    /// The bytes per second that the peak counters allow. A cache's roof is that of its port, as in NVIDIA's charts.
    pub fn memory_roof(&self, level: Level) -> Option<f64> {
        let mut ports_first =
            TRAFFIC.iter().filter(|row| row.level == level).sorted_by_key(|row| row.bytes == 1.0);
        ports_first.find_map(|row| Some(self.peak(&Quantity::Traffic(row))? * row.bytes))
    }
}
