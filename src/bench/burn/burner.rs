//! One load, run sample after sample. Its kernels are deterministic, so each result must repeat the first bit for bit.

use std::{collections::HashMap, rc::Rc, time::Duration};

use anyhow::{Result, ensure};
use itertools::{Itertools, chain};

use super::checksum::{CHUNK_BYTES, Hashes, with_padding};
use crate::{
    bench::harness::{
        BufferSet, Injector, Live,
        check::Checked,
        check_outputs,
        measure::{Measurable, time_kernels},
    },
    device::{Device, Launch, Matrix, Queue, Sensors, Work, cache::fingerprint, clock},
    profiling::span,
    report::Resolved,
    types::{Checking, format_bytes},
};

/// Operations in one batch of launches, beyond which the batch is repeated instead.
const LONGEST_BATCH: usize = 128;

/// The operation with one buffer for its result.
struct ResultBuffer {
    operation: Rc<dyn Launch>,
    result: Matrix,
    check: Rc<dyn Launch>,
    /// Follows the operation on the other buffer, and runs beside it.
    lagging_check: Rc<dyn Launch>,
}

/// The operation on one seed's inputs.
pub struct InputSet {
    /// With two, each result is checked while the other is computed.
    buffers: Vec<ResultBuffer>,
    hashes: Hashes,
    /// The first result against the reference.
    first: Checked,
    /// Batches of launches, by their number of operations.
    batches: HashMap<usize, Rc<dyn Launch>>,
}

impl InputSet {
    /// Runs the operation once, checks that result against the reference, and learns it. The sets share their inputs.
    pub fn start(device: &dyn Device, sets: Vec<BufferSet>) -> Result<Self> {
        let result = |set: &BufferSet| set.outputs[0].matrix.clone();
        sets.iter().try_for_each(|set| device.run(&Work::Zero(with_padding(&result(set)))))?;
        sets[0].launch.run(Queue::MAIN)?;
        let first = check_outputs(device, &[sets[0].outputs.clone()])?.remove(0);
        let hashes = Hashes::learn(device, &result(&sets[0]))?;
        let buffer = |set: BufferSet| {
            let result = result(&set);
            anyhow::Ok(ResultBuffer {
                operation: set.launch,
                check: hashes.check(device, &result)?,
                lagging_check: hashes.lagging_check(device, &result)?,
                result,
            })
        };
        Ok(Self {
            buffers: sets.into_iter().map(buffer).try_collect()?,
            hashes,
            first,
            batches: HashMap::new(),
        })
    }

    /// So many operations in a row, each with its check if all are checked. The first writes the first buffer.
    fn launches(&self, operations: usize, checking: Checking) -> Vec<Rc<dyn Launch>> {
        let buffers = self.buffers.iter().cycle().take(operations).collect_vec();
        let launches = match (checking, &buffers[..]) {
            (Checking::Last, _) => buffers.iter().map(|buffer| &buffer.operation).collect_vec(),
            (Checking::Every, [first, .., last]) if self.buffers.len() > 1 => {
                let pairs = buffers.iter().tuple_windows();
                let middle = pairs.flat_map(|(earlier, later)| [&later.operation, &earlier.lagging_check]);
                chain!([&first.operation], middle, [&last.check]).collect()
            }
            (Checking::Every, _) => {
                buffers.iter().flat_map(|buffer| [&buffer.operation, &buffer.check]).collect()
            }
        };
        launches.into_iter().cloned().collect()
    }

    /// Batches that together run so many operations.
    fn batches(
        &mut self,
        device: &dyn Device,
        operations: usize,
        checking: Checking,
    ) -> Result<Vec<Rc<dyn Launch>>> {
        let mut batches = Vec::new();
        for done in (0..operations).step_by(LONGEST_BATCH) {
            let length = LONGEST_BATCH.min(operations - done);
            if !self.batches.contains_key(&length) {
                self.batches.insert(length, device.batch(self.launches(length, checking))?);
            }
            batches.push(Rc::clone(&self.batches[&length]));
        }
        Ok(batches)
    }
}

pub struct Burner<'a> {
    device: &'a dyn Device,
    /// The samples rotate through them.
    input_sets: Vec<InputSet>,
    checking: Checking,
    idle: Duration,
    injector: Injector,
    live: Live,
    is_warm: bool,
    /// The worst of all checks so far, those of the warm-up included.
    pub checked: Checked,
    /// Where a result first differed from the one that it should repeat.
    pub mismatch: Option<String>,
    /// The results of the samples that the device has compared with the first.
    pub compared: usize,
    /// Whether each sample's results were right.
    pub right: Vec<bool>,
}

impl<'a> Burner<'a> {
    /// There must be a set of inputs.
    pub fn new(
        device: &'a dyn Device,
        input_sets: Vec<InputSet>,
        checking: Checking,
        idle: Duration,
        injector: Injector,
        live: Live,
    ) -> Self {
        let first_checks = input_sets.iter().map(|inputs| inputs.first.clone());
        let checked = first_checks.reduce(Checked::worse).expect("a set of inputs");
        Self {
            device,
            input_sets,
            checking,
            idle,
            injector,
            live,
            is_warm: false,
            checked,
            mismatch: None,
            compared: 0,
            right: Vec::new(),
        }
    }

    pub fn resolved(&self) -> Resolved {
        Resolved {
            buffer_sets: Some(self.input_sets.len()),
            ..self.input_sets[0].buffers[0].operation.resolved()
        }
    }

    /// A hash of the results that all later ones must repeat.
    pub fn checksum(&self) -> Result<String> {
        let hashes: Vec<_> =
            self.input_sets.iter().map(|inputs| inputs.hashes.download(self.device)).try_collect()?;
        Ok(fingerprint(hashes))
    }

    /// Reads what the device's checks on one set of inputs have found. It must have run `due` of them.
    fn read_checks(&mut self, index: usize, due: usize) -> Result<()> {
        let InputSet { hashes, buffers, .. } = &self.input_sets[index];
        let result = &buffers[0].result;
        let tally = hashes.take_tally(self.device)?;
        ensure!(
            tally.results == due as u64,
            "the device ran {} of {due} checks: test it with its vendor's diagnostics",
            tally.results
        );
        let checked = Checked::new(tally.wrong_chunks as f64, 0.0, "a repeated result".to_owned());
        if tally.wrong_chunks > 0 {
            let element = tally.wrong_chunk as usize * CHUNK_BYTES / result.dtype().bytes();
            let row = element / result.raw().pitch;
            let col = element % result.raw().pitch;
            self.mismatch.get_or_insert(format!(
                "a result differs from the first in the {} from row {row}, column {col}",
                format_bytes(CHUNK_BYTES)
            ));
        }
        if self.is_warm {
            self.right.push(checked.passed());
            self.compared += due;
        }
        self.checked = self.checked.clone().worse(checked);
        Ok(())
    }
}

impl Measurable for Burner<'_> {
    fn run(&mut self, operations: usize) -> Result<f64> {
        let Self { device, checking, is_warm, ref injector, .. } = *self;
        let sample = self.right.len();
        let index = sample % self.input_sets.len();
        let inputs = &mut self.input_sets[index];
        // `--inject` damages the last operation of a sample, or the first of a short run of them in its middle.
        let flips_bit = is_warm && injector.flips_bit_in(sample);
        let drilled = if flips_bit { inputs.buffers.len() } else { 0 };
        let batched = operations.saturating_sub(1 + drilled);
        let early = if flips_bit { batched / 2 } else { 0 };
        let before = inputs.batches(device, early, checking)?;
        let drill = inputs.launches(drilled, checking);
        let after = inputs.batches(device, batched - early, checking)?;
        let ResultBuffer { operation, result, check, .. } = &inputs.buffers[0];
        if is_warm {
            clock::sleep(self.idle);
        }

        let _span = span!(Compute, size = operations, "burn");
        injector.note_output(device, result)?;
        let seconds = time_kernels(device, injector, || {
            before.iter().try_for_each(|batch| batch.run(Queue::MAIN))?;
            if let [spoilt, rest @ ..] = &drill[..] {
                spoilt.run(Queue::MAIN)?;
                injector.flip_bit(device, result)?;
                rest.iter().try_for_each(|launch| launch.run(Queue::MAIN))?;
            }
            after.iter().try_for_each(|batch| batch.run(Queue::MAIN))?;
            operation.run(Queue::MAIN)
        })?;
        if is_warm {
            injector.damage_result(device, result)?;
            injector.damage_sample(device, result, sample)?;
        }
        check.run(Queue::MAIN)?;

        let ran = batched + drilled + 1;
        self.read_checks(index, if checking == Checking::Every { ran } else { 1 })?;
        self.live.sampled(seconds / ran as f64, &self.checked, self.mismatch.clone());
        Ok(seconds / ran as f64)
    }

    /// Each check spoils the result that it has read, so nothing is left to poison.
    fn reset_outputs(&mut self) -> Result<()> {
        self.is_warm = true;
        Ok(())
    }

    fn sensors(&self) -> Option<&dyn Sensors> {
        self.device.sensors()
    }
}
