//! Launching `kernels/attention/reference.cu`.

use std::rc::Rc;

use anyhow::Result;

use crate::{
    device::{
        Attention, AttentionGradients, Launch,
        cuda::{compiler::Source, context::Context, gemm::scratch, launch::KernelLaunch},
        in_order,
    },
    error::skip,
    types::Dtype,
};

const THREADS: usize = 256;
const SIDE: usize = 64;
const WIDEST_HEAD: usize = 128;

/// Laid out as `Shape` in the kernel file.
#[derive(Clone, Copy)]
#[repr(C)]
struct Shape {
    seq_len: u32,
    heads: u32,
    kv_heads: u32,
    head_dim: u32,
}

pub fn source() -> Source {
    Source::new("attention/reference.cu")
}

pub fn prepare(context: &Rc<Context>, attention: &Attention) -> Result<Rc<dyn Launch>> {
    attention.assert_sizes();
    let Attention { shape, q, k, v, o, log_sum_exp, gradients, .. } = attention;
    if shape.head_dim > WIDEST_HEAD {
        skip!("the GPU checks head dimensions up to {WIDEST_HEAD}, not {}", shape.head_dim);
    }
    let argument = Shape {
        seq_len: shape.seq_len as u32,
        heads: shape.heads as u32,
        kv_heads: shape.kv_heads as u32,
        head_dim: shape.head_dim as u32,
    };
    let over_heads = |name: &str, heads: usize| {
        let kernel = KernelLaunch::new(context, &source(), name, THREADS)?.arg(argument);
        let kernel = kernel.values(q).values(k).values(v).values(o).values(log_sum_exp);
        kernel.blocks(shape.sequences * heads * shape.seq_len.div_ceil(SIDE))
    };
    let Some(AttentionGradients { d_o, dq, dk, dv }) = gradients else {
        return Ok(Rc::new(over_heads("reference_forward", shape.heads)?));
    };
    let [deltas] = scratch(context, [(Attention::log_sum_exp_size(*shape), Dtype::Fp64)])?;
    let backward =
        |name: &str, heads: usize| anyhow::Ok(over_heads(name, heads)?.values(d_o).values(&deltas));
    let of_keys = || backward("reference_dk_or_dv", shape.kv_heads);
    Ok(in_order(vec![
        Rc::new(backward("reference_dq", shape.heads)?.values(dq)),
        Rc::new(of_keys()?.values(dk).arg(u32::from(true))),
        Rc::new(of_keys()?.values(dv).arg(u32::from(false))),
    ]))
}
