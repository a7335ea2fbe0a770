//! Launching `kernels/attention/mma/`: the tiles, and how the heads are divided among the blocks.

use std::rc::Rc;

use anyhow::Result;

use super::rung::{Rung, source};
use crate::{
    device::{
        Attention, AttentionGradients, Launch,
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
    types::{AttentionKernel, AttentionShape, Dtype, Kernel, Shape},
};

const ELEMENT_BYTES: usize = 2;
/// The backward pass's longest block takes twice the mean, so the SMs finish together only if each has a few.
const BLOCKS_PER_SM: usize = 3;

pub struct Mma;

impl Rung for Mma {
    fn kernel(&self) -> AttentionKernel {
        AttentionKernel::Mma
    }

    fn require(&self, _: GpuSpec, dtype: Dtype) -> Result<()> {
        if !matches!(dtype, Dtype::Bf16 | Dtype::Fp16) {
            skip!("mma attention runs bf16 and fp16, not {dtype}");
        }
        Ok(())
    }

    fn sources(&self, spec: GpuSpec, dtype: Dtype, head_dim: usize) -> Vec<Source> {
        vec![Forward::new(head_dim).source(dtype), Backward::new(spec, head_dim).source(dtype)]
    }

    fn prepare(&self, context: &Rc<Context>, attention: &Attention) -> Result<Rc<dyn Launch>> {
        let head_dim = attention.shape.head_dim;
        Ok(Rc::new(match &attention.gradients {
            None => Forward::new(head_dim).prepare(context, attention)?,
            Some(gradients) => {
                Backward::new(context.spec, head_dim).prepare(context, attention, gradients)?
            }
        }))
    }
}

/// The forward kernel's tile of scores. A thread has one query.
#[derive(Clone, Copy)]
struct Forward {
    queries: usize,
    keys: usize,
    head_dim: usize,
}

impl Forward {
    /// With as many keys as leave the scores and O in registers.
    fn new(head_dim: usize) -> Self {
        Self { queries: 128, keys: 8192 / head_dim, head_dim }
    }

    fn source(self, dtype: Dtype) -> Source {
        let source = source("attention/mma/forward.cu", dtype, self.head_dim);
        source.with("QUERIES", self.queries).with("KEYS", self.keys).with("THREADS", self.queries)
    }

    fn prepare(self, context: &Rc<Context>, attention: &Attention) -> Result<Pipeline> {
        let shape = attention.shape;
        let heads = shape.sequences * shape.heads;
        // The K and V of a section fit in L2.
        let sections =
            (2 * shape.tokens() * shape.kv_width() * ELEMENT_BYTES).div_ceil(context.spec.cache_bytes);
        let kernel = KernelLaunch::new(
            context,
            &self.source(attention.dtype()),
            "attention_mma_forward",
            self.queries,
        )?
        .shared((self.queries + 2 * self.keys) * self.head_dim * ELEMENT_BYTES)?
        .blocks(heads * shape.seq_len.div_ceil(self.queries))?
        .with_pdl()
        .operands(attention)
        .arg(heads.div_ceil(sections) as u32);
        let tile = Some(Shape::new(self.queries, self.keys, self.head_dim));
        let resolved = Resolved { kernel: Some(Kernel::Mma), tile, ..kernel.resolved() };
        Ok(Pipeline { steps: vec![Rc::new(kernel)], resolved })
    }
}

/// The backward kernel's tile of scores. Two threads have one key.
#[derive(Clone, Copy)]
struct Backward {
    queries: usize,
    keys: usize,
    head_dim: usize,
}

impl Backward {
    /// The smaller tile is for GPUs with less shared memory than an A100.
    fn new(spec: GpuSpec, head_dim: usize) -> Self {
        let large = Self { queries: 64, keys: 128, head_dim };
        if large.shared_bytes() <= spec.shared_bytes {
            large
        } else {
            Self { queries: 32, keys: 64, head_dim }
        }
    }

    fn threads(self) -> usize {
        2 * self.keys
    }

    /// K and V, and two of the kernel's `Stage`.
    fn shared_bytes(self) -> usize {
        let stage = self.queries * ((2 * self.head_dim + self.keys) * ELEMENT_BYTES + 2 * size_of::<f32>());
        2 * self.keys * self.head_dim * ELEMENT_BYTES + 2 * stage
    }

    fn source(self, dtype: Dtype) -> Source {
        let source = source("attention/mma/backward.cu", dtype, self.head_dim);
        source.with("QUERIES", self.queries).with("KEYS", self.keys).with("THREADS", self.threads())
    }

    /// The fewest blocks among which to divide a group's query heads so that every SM has enough.
    fn splits(self, spec: GpuSpec, shape: AttentionShape) -> usize {
        let blocks = shape.sequences * shape.kv_heads * shape.seq_len.div_ceil(self.keys);
        let suffices = |&splits: &usize| {
            shape.group().is_multiple_of(splits) && blocks * splits >= BLOCKS_PER_SM * spec.sms
        };
        (1..shape.group()).find(suffices).unwrap_or(shape.group())
    }

    fn prepare(
        self,
        context: &Rc<Context>,
        attention: &Attention,
        gradients: &AttentionGradients,
    ) -> Result<Pipeline> {
        const SUM_THREADS: usize = 256;
        let shape = attention.shape;
        let dtype = attention.dtype();
        let splits = self.splits(context.spec, shape);
        let query_tiles = shape.sequences * shape.heads * shape.seq_len.div_ceil(self.queries);
        let parts = ([if splits > 1 { splits * shape.tokens() } else { 0 }, shape.kv_width()], dtype);
        // Each row is the kernel's `QueryTile`.
        let of_tiles = ([query_tiles, self.queries * (2 + self.head_dim)], Dtype::Fp32);
        let [tiles, dk_parts, dv_parts] = scratch(context, [of_tiles, parts, parts])?;
        let [dk, dv] = if splits > 1 { [&dk_parts, &dv_parts] } else { [&gradients.dk, &gradients.dv] };

        let kernel = |name: &str, threads: usize, blocks: usize| {
            anyhow::Ok(
                KernelLaunch::new(context, &self.source(dtype), name, threads)?
                    .blocks(blocks)?
                    .with_pdl()
                    .operands(attention),
            )
        };
        let subgroups = shape.sequences * shape.kv_heads * splits;
        let blocks = subgroups * shape.seq_len.div_ceil(self.keys);
        // The smaller a section, the more of the running blocks share each tile of Q, dO and dQ in L2.
        let sections = (blocks / (BLOCKS_PER_SM * context.spec.sms)).max(1);
        let main = kernel("attention_mma_backward", self.threads(), blocks)?
            .shared(self.shared_bytes())?
            .pointer(&tiles)
            .matrix(dk)
            .matrix(dv)
            .arg(splits as u32)
            .arg(subgroups.div_ceil(sections) as u32);
        let tile = Some(Shape::new(self.queries, self.keys, self.head_dim));
        let resolved = Resolved { kernel: Some(Kernel::Mma), tile, ..main.resolved() };
        let mut steps: Vec<Rc<dyn Launch>> = vec![
            Rc::new(kernel("attention_mma_begin", self.threads(), query_tiles)?.pointer(&tiles)),
            Rc::new(main),
            Rc::new(kernel("attention_mma_end", self.threads(), query_tiles)?.pointer(&tiles)),
        ];
        if splits > 1 {
            let vectors = shape.tokens() * shape.kv_width() * ELEMENT_BYTES / 16;
            let sum = kernel("attention_mma_sum", SUM_THREADS, vectors.div_ceil(SUM_THREADS))?;
            steps.push(Rc::new(sum.matrix(dk).matrix(dv).arg(splits as u32)));
        }
        Ok(Pipeline { steps, resolved })
    }
}
