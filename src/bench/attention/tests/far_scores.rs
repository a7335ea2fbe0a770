//! The benchmark's highest scores lie on the diagonal, where the `wgmma` rung starts a row. So its online softmax
//! hardly ever has to rescale. Here they lie far from it.

use clap::ValueEnum;
use itertools::iproduct;

use super::{AttentionProblem, check, on_seeded_data};
use crate::{
    device::{Attention, Device, Work, testing::on_each_device},
    error::Skip,
    reference::Pointwise,
    types::{AttentionKernel, AttentionShape, DeviceKind, Dtype},
};

on_each_device!(scores_far_above_the_diagonal_are_weighed_right);

fn scores_far_above_the_diagonal_are_weighed_right(device: &dyn Device) {
    let on_gpu = device.info().kind == DeviceKind::Cuda;
    let dtypes: &[Dtype] = if on_gpu { &[Dtype::Bf16, Dtype::Fp16] } else { &[Dtype::Fp32] };
    let head_dim = if on_gpu { 128 } else { 4 };
    let shape = AttentionShape { sequences: 1, seq_len: 400, heads: 2, kv_heads: 1, head_dim };
    // The smaller factor leaves the other keys some weight. The larger overflows fp32's exponential.
    for (&dtype, factor) in iproduct!(dtypes, [5.0, 50.0]) {
        let forward = on_seeded_data(device, AttentionProblem { dtype, shape }).forward();
        for key in [3, 140] {
            let target = forward.k.part(key..key + 1, 0..head_dim);
            let arguments = vec![target.clone()];
            device.run(&Work::Pointwise { function: Pointwise::Scale(factor), arguments, target }).unwrap();
        }
        for &kernel in AttentionKernel::value_variants() {
            let attention = Attention { kernel, ..forward.clone() };
            device.run(&Work::Poison(attention.o.clone())).unwrap();
            match device.run(&Work::Attention(attention.clone())) {
                Err(error) if error.is::<Skip>() && kernel != AttentionKernel::Best => continue,
                ran => ran.unwrap(),
            }
            let checked = check(device, &attention).unwrap();
            assert!(checked.passed(), "{kernel} {dtype}, keys times {factor}: {}", checked.reason());
        }
    }
}
