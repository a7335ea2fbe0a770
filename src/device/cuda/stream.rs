//! Launching `kernels/stream.cu` and `kernels/recur.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::{call::Call, compiler::Source, context::Context};
use crate::{
    device::{self, Allocation, Matrix, Recurrence, STREAM_SCALAR},
    terms::{Dtype, StreamTest},
};

const MAP_THREADS: usize = 128;
const DOT_THREADS: usize = 512;

pub fn source(dtype: Dtype) -> Source {
    Source::new("stream.cu").with_dtype(dtype)
}

pub fn prepare(context: &Rc<Context>, test: StreamTest, [a, b, c]: [&Matrix; 3]) -> Result<Call> {
    let threads = if test == StreamTest::Dot { DOT_THREADS } else { MAP_THREADS };
    let call = Call::new(context, &source(a.dtype()), &format!("stream_{test}"), threads)?;
    let call = call.pointer(a).pointer(b).pointer(c).arg(a.cols());
    let blocks = a.extent().div_ceil(16 * threads);
    if test != StreamTest::Dot {
        return call.arg(STREAM_SCALAR).blocks(blocks);
    }
    let blocks = blocks.min(call.resident_blocks()? * context.chip.multiprocessors);
    let sums = context.workspace(blocks * size_of::<f64>())?;
    call.arg(sums.address()).keep(sums).arg(context.flags(1)).blocks(blocks)
}

pub fn recur_source(dtype: Dtype, source: device::Source, steps: usize) -> Source {
    Source::new("recur.cu").with_dtype(dtype).with("SOURCE", source as usize).with("STEPS", steps)
}

pub fn recur(context: &Rc<Context>, work: &Recurrence) -> Result<Call> {
    let Recurrence { a, b, c, steps, source } = work;
    assert!(c.extent().is_multiple_of(Recurrence::GRAIN_BYTES));
    let call = Call::new(context, &recur_source(c.dtype(), *source, *steps), "recur", 256)?;
    call.pointer(a).pointer(b).pointer(c).blocks(c.extent() / Recurrence::GRAIN_BYTES)
}
