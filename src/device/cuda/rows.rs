//! Copies and sums of whole rows.

use std::rc::Rc;

use anyhow::Result;

use super::{compiler::Source, context::Context, driver::cu, launch::KernelLaunch};
use crate::{
    device::{Launch, Matrix, Queue},
    types::Dtype,
};

const THREADS: usize = 256;

pub fn copy(context: &Rc<Context>, from: &Matrix, to: &Matrix) -> Rc<dyn Launch> {
    assert_eq!(from.padded_bytes(), to.padded_bytes());
    let context = Rc::clone(context);
    let from = from.clone();
    let to = to.clone();
    Rc::new(move |queue: Queue| {
        let [source, target] = [&from, &to].map(|matrix| matrix.raw().address as u64);
        // SAFETY: both matrices are kept alive here, and cover the bytes.
        unsafe { cu!(cuMemcpyAsync(target, source, from.padded_bytes(), context.stream(queue))) }
    })
}

pub fn sum_source(dtype: Dtype) -> Source {
    Source::new("sum.cu").with_dtype(dtype)
}

pub fn sum(context: &Rc<Context>, parts: &[Matrix], target: &Matrix) -> Result<KernelLaunch> {
    let vectors = target.padded_bytes() / 16;
    let mut addresses = [0; 16];
    for (index, part) in parts.iter().enumerate() {
        assert_eq!(part.padded_bytes(), target.padded_bytes());
        addresses[index] = part.raw().address;
    }
    let kernel = KernelLaunch::new(context, &sum_source(target.dtype()), "sum", THREADS)?
        .blocks(vectors.div_ceil(THREADS))?;
    Ok(kernel.pointer(target).arg(vectors).arg(addresses).arg(parts.len() as u32).keep(parts.to_vec()))
}
