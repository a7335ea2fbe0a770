//! Launching `kernels/stream.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::{compiler::Source, context::Context, launch::KernelLaunch};
use crate::{
    device::{Allocation, Matrix, STREAM_SCALAR},
    types::{Dtype, StreamTest},
};

const MAP_THREADS: usize = 128;
const DOT_THREADS: usize = 512;

pub fn source(dtype: Dtype) -> Source {
    Source::new("stream.cu").with_dtype(dtype)
}

pub fn prepare(context: &Rc<Context>, test: StreamTest, [a, b, c]: [&Matrix; 3]) -> Result<KernelLaunch> {
    let threads = if test == StreamTest::Dot { DOT_THREADS } else { MAP_THREADS };
    let kernel = KernelLaunch::new(context, &source(a.dtype()), &format!("stream_{test}"), threads)?;
    let kernel = kernel.pointer(a).pointer(b).pointer(c).arg(a.cols());
    let blocks = a.extent().div_ceil(16 * threads);
    if test != StreamTest::Dot {
        return kernel.arg(STREAM_SCALAR).blocks(blocks);
    }
    let blocks = blocks.min(kernel.resident_blocks()? * context.spec.sms);
    let sums = context.workspace(blocks * size_of::<f64>())?;
    kernel.arg(sums.address()).keep(sums).arg(context.flags(1)).blocks(blocks)
}
