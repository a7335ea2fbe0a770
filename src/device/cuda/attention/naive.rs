//! Launching `kernels/attention/naive.cu`.

use std::rc::Rc;

use anyhow::Result;

use super::rung::{Rung, source};
use crate::{
    device::{
        Attention, Launch,
        cuda::{
            architecture::GpuSpec,
            compiler::Source,
            context::Context,
            gemm::{Pipeline, scratch},
            launch::KernelLaunch,
        },
    },
    error::skip,
    report::Resolved,
    types::{AttentionKernel, Dtype, Kernel},
};

const FILE: &str = "attention/naive.cu";
const WARPS: usize = 8;

pub struct Naive;

impl Rung for Naive {
    fn kernel(&self) -> AttentionKernel {
        AttentionKernel::Naive
    }

    fn require(&self, _: GpuSpec, dtype: Dtype) -> Result<()> {
        if dtype == Dtype::Fp8 {
            skip!("attention has no fp8 kernel: use bf16");
        }
        Ok(())
    }

    fn sources(&self, _: GpuSpec, dtype: Dtype, head_dim: usize) -> Vec<Source> {
        vec![source(FILE, dtype, head_dim)]
    }

    fn prepare(&self, context: &Rc<Context>, attention: &Attention) -> Result<Rc<dyn Launch>> {
        let shape = attention.shape;
        let source = source(FILE, attention.dtype(), shape.head_dim);
        let over_heads = |name: &str, heads: usize| {
            let kernel = KernelLaunch::new(context, &source, name, 32 * WARPS)?.operands(attention);
            kernel.blocks((shape.tokens() * heads).div_ceil(WARPS))
        };
        let steps: Vec<Rc<dyn Launch>> = if attention.gradients.is_none() {
            vec![Rc::new(over_heads("attention_naive_forward", shape.heads)?)]
        } else {
            let [deltas] =
                scratch(context, [(Attention::log_sum_exp_size(shape), attention.log_sum_exp.dtype())])?;
            vec![
                Rc::new(over_heads("attention_naive_dq", shape.heads)?.matrix(&deltas)),
                Rc::new(over_heads("attention_naive_dk_dv", shape.kv_heads)?.matrix(&deltas)),
            ]
        };
        let resolved = Resolved { kernel: Some(Kernel::Naive), ..steps[0].resolved() };
        Ok(Rc::new(Pipeline { steps, resolved }))
    }
}
