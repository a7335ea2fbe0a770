//! Launching `kernels/attention/wgmma/`.

mod order;

use std::{ffi::c_void, rc::Rc};

use anyhow::Result;
use cudarc::driver::sys::{self, CUtensorMap};

use self::order::Order;
use super::rung::{Rung, source};
use crate::{
    device::{
        Allocation, Attention, AttentionGradients, Launch, Matrix,
        cuda::{
            architecture::GpuSpec,
            compiler::Source,
            context::Context,
            driver::cu,
            gemm::{Pipeline, scratch},
            launch::KernelLaunch,
            memory::Memory,
        },
    },
    error::skip,
    report::Resolved,
    types::{AttentionKernel, AttentionShape, Dtype, Kernel, Shape},
};

const FORWARD: &str = "attention/wgmma/forward.cu";
const BACKWARD: &str = "attention/wgmma/backward.cu";
const SCRATCH: &str = "attention/wgmma/scratch.cu";

const WARPGROUP: usize = 128;
/// The keys in a tile, and the forward pass's queries.
const BLOCK: usize = 128;
/// The tokens in a tile of the backward pass's queries, and of its scratch.
const TILE: usize = 64;
/// The rows that a warp stores.
const WARP_ROWS: usize = 16;
/// How much of K and V the forward pass works on at a time. Each half of L2 keeps its own copy.
const SECTION_BYTES: usize = 16 << 20;

pub struct Wgmma;

impl Rung for Wgmma {
    fn kernel(&self) -> AttentionKernel {
        AttentionKernel::Wgmma
    }

    fn require(&self, spec: GpuSpec, dtype: Dtype) -> Result<()> {
        if !spec.architecture().has_wgmma {
            skip!("wgmma needs compute capability 9.0, and this GPU has {}", spec.capability);
        }
        if !matches!(dtype, Dtype::Bf16 | Dtype::Fp16) {
            skip!("wgmma attention takes bf16 and fp16, not {dtype}");
        }
        Ok(())
    }

    fn sources(&self, spec: GpuSpec, dtype: Dtype, head_dim: usize) -> Vec<Source> {
        [FORWARD, BACKWARD, SCRATCH].map(|file| sized_source(file, spec, dtype, head_dim)).into()
    }

    fn prepare(&self, context: &Rc<Context>, attention: &Attention) -> Result<Rc<dyn Launch>> {
        let pass = Pass { context, attention };
        Ok(Rc::new(match &attention.gradients {
            None => pass.forward()?,
            Some(gradients) => pass.backward(gradients)?,
        }))
    }
}

fn sized_source(file: &'static str, spec: GpuSpec, dtype: Dtype, head_dim: usize) -> Source {
    source(file, dtype, head_dim).with("SHARED_BYTES", spec.shared_bytes)
}

/// Laid out as `Schedule` in `forward.cu`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Schedule {
    seq_len: u32,
    heads: u32,
    group: u32,
    all_heads: u32,
    section: u32,
    leaves_room: u32,
}

/// Laid out as `Scratch` in `backward/scratch.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Scratch {
    statistics: usize,
    dq: usize,
    dk: usize,
    dv: usize,
    seq_len: u32,
    tiles: u32,
    heads: u32,
    kv_heads: u32,
}

struct Pass<'a> {
    context: &'a Rc<Context>,
    attention: &'a Attention,
}

impl Pass<'_> {
    fn forward(&self) -> Result<Pipeline> {
        let Attention { shape, q, k, v, o, log_sum_exp, reserved_sms, .. } = self.attention;
        let all_heads = shape.sequences * shape.heads;
        let kv_head_bytes = 2 * shape.seq_len * shape.head_dim * k.dtype().bytes();
        let sections = (shape.sequences * shape.kv_heads * kv_head_bytes).div_ceil(SECTION_BYTES);
        let schedule = Schedule {
            seq_len: shape.seq_len as u32,
            heads: shape.heads as u32,
            group: shape.group() as u32,
            all_heads: all_heads as u32,
            section: all_heads.div_ceil(sections).next_multiple_of(shape.group()) as u32,
            leaves_room: (*reserved_sms > 0).into(),
        };
        let tasks = all_heads * shape.seq_len.div_ceil(BLOCK);
        let kernel = self
            .main_kernel(FORWARD, "attention_forward")?
            .blocks(tasks.min(self.context.spec.sms.saturating_sub(*reserved_sms)))?
            .arg(tensor_map(q, *shape, BLOCK)?)
            .arg(tensor_map(k, *shape, BLOCK)?)
            .arg(tensor_map(v, *shape, BLOCK)?)
            .arg(tensor_map(o, *shape, WARP_ROWS)?)
            .matrix(log_sum_exp)
            .arg(schedule)
            .arg(self.context.flags(1));
        let resolved = self.resolved(&kernel, BLOCK);
        Ok(Pipeline { steps: vec![Rc::new(kernel)], resolved })
    }

    fn backward(&self, AttentionGradients { d_o, dq, dk, dv }: &AttentionGradients) -> Result<Pipeline> {
        let Attention { shape, q, k, v, o, log_sum_exp, .. } = self.attention;
        let order = Order::best(*shape, self.context.spec.sms);
        let assignments = Memory::new(size_of_val(&order.blocks[..]))?;
        self.context.upload(assignments.address(), bytemuck::cast_slice(&order.blocks))?;

        let tiles = shape.seq_len.div_ceil(TILE);
        let query_tiles = shape.sequences * tiles * shape.heads;
        let key_tiles = if order.splits(*shape) { query_tiles / shape.group() } else { 0 };
        let sums = |tiles| ([tiles, TILE * shape.head_dim], Dtype::Fp32);
        let statistics = ([query_tiles, 2 * TILE], Dtype::Fp32);
        let [statistics, dq_sums, dk_sums, dv_sums] =
            scratch(self.context, [statistics, sums(query_tiles), sums(key_tiles), sums(key_tiles)])?;
        let address = |matrix: &Matrix| if matrix.is_empty() { 0 } else { matrix.raw().address };
        let scratch = Scratch {
            statistics: address(&statistics),
            dq: address(&dq_sums),
            dk: address(&dk_sums),
            dv: address(&dv_sums),
            seq_len: shape.seq_len as u32,
            tiles: tiles as u32,
            heads: shape.heads as u32,
            kv_heads: shape.kv_heads as u32,
        };

        let begin = self
            .kernel(SCRATCH, "attention_begin_backward", WARPGROUP)?
            .blocks(query_tiles)?
            .matrix(o)
            .matrix(d_o)
            .matrix(log_sum_exp)
            .arg(scratch)
            .keep([statistics, dq_sums, dk_sums, dv_sums]);
        let main = self
            .main_kernel(BACKWARD, "attention_backward")?
            .blocks(order.blocks.len())?
            .arg(tensor_map(q, *shape, TILE)?)
            .arg(tensor_map(k, *shape, BLOCK)?)
            .arg(tensor_map(v, *shape, BLOCK)?)
            .arg(tensor_map(d_o, *shape, TILE)?)
            .arg(tensor_map(dk, *shape, WARP_ROWS)?)
            .arg(tensor_map(dv, *shape, WARP_ROWS)?)
            .arg(scratch)
            .arg(assignments.address())
            .arg(order.heads as u32)
            .keep(assignments);
        let end = self
            .kernel(SCRATCH, "attention_end_backward", WARPGROUP)?
            .blocks(query_tiles)?
            .arg(tensor_map(dq, *shape, WARP_ROWS)?)
            .arg(tensor_map(dk, *shape, WARP_ROWS)?)
            .arg(tensor_map(dv, *shape, WARP_ROWS)?)
            .arg(scratch);
        let resolved = self.resolved(&main, TILE);
        Ok(Pipeline { steps: vec![Rc::new(begin), Rc::new(main), Rc::new(end)], resolved })
    }

    fn kernel(&self, file: &'static str, name: &str, threads: usize) -> Result<KernelLaunch> {
        let attention = self.attention;
        let source = sized_source(file, self.context.spec, attention.dtype(), attention.shape.head_dim);
        Ok(KernelLaunch::new(self.context, &source, name, threads)?.with_pdl().keep(attention.clone()))
    }

    /// A kernel of three warpgroups, which has an SM to itself.
    fn main_kernel(&self, file: &'static str, name: &str) -> Result<KernelLaunch> {
        self.kernel(file, name, 3 * WARPGROUP)?.shared(self.context.spec.shared_bytes)
    }

    fn resolved(&self, kernel: &KernelLaunch, queries: usize) -> Resolved {
        let tile = Shape::new(queries, BLOCK, self.attention.shape.head_dim);
        Resolved { kernel: Some(Kernel::Wgmma), tile: Some(tile), ..kernel.resolved() }
    }
}

/// Describes a tensor to TMA, in tiles of `rows` tokens of one head. See `Place` in `tile.cuh`.
fn tensor_map(tensor: &Matrix, shape: AttentionShape, rows: usize) -> Result<CUtensorMap> {
    const BOX_COLS: usize = 64;
    let raw = tensor.raw();
    let sizes = [BOX_COLS, shape.seq_len, raw.cols / BOX_COLS, shape.sequences];
    let strides = [raw.pitch, BOX_COLS, raw.pitch * shape.seq_len];
    let tile = [BOX_COLS, rows, shape.head_dim / BOX_COLS, 1];
    let mut map = CUtensorMap { opaque: [0; 16] };
    // SAFETY: the arrays have the lengths that a map of four dimensions takes.
    unsafe {
        cu!(cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4,
            raw.address as *mut c_void,
            sizes.map(|size| size as u64).as_ptr(),
            strides.map(|elements| (elements * tensor.dtype().bytes()) as u64).as_ptr(),
            tile.map(|size| size as u32).as_ptr(),
            [1_u32; 4].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))?;
    }
    Ok(map)
}
