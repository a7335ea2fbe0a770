//! The flags of `attention`, and the problems that they describe.

use anyhow::Result;
use itertools::{Itertools, iproduct};

use super::problem::AttentionProblem;
use crate::{
    error::usage,
    types::{AttentionKernel, AttentionShape, DeviceKind, Dtype, Regime, SizeClass, Sizes, or_default},
};

/// Bounds both factors of a tensor's width.
const MOST_HEADS: usize = 4096;
const WIDEST_HEAD: usize = 4096;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Options {
    /// Kernels to time against each other [default: the whole ladder]
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<AttentionKernel>,
    /// Tokens in all sequences together [default: as many whole sequences as fit in 8192 on a GPU, or one]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    tokens: Option<Sizes>,
    /// Tokens in one sequence [default: all of them]
    #[arg(long, value_name = "N", value_parser = Sizes::counts)]
    seq_len: Option<Sizes>,
    /// Query heads [default: 32 on a GPU]
    #[arg(long, value_name = "N", value_parser = Sizes::counts_up_to::<MOST_HEADS>)]
    heads: Option<Sizes>,
    /// KV heads, which must divide the query heads [default: the most that do, up to 8 on a GPU]
    #[arg(long, value_name = "N", value_parser = Sizes::counts_up_to::<MOST_HEADS>)]
    kv_heads: Option<Sizes>,
    /// Columns of one head: 64 or 128 on a GPU [default: 128 on a GPU]
    #[arg(long, value_name = "N", value_parser = Sizes::counts_up_to::<WIDEST_HEAD>)]
    head_dim: Option<Sizes>,
    /// Types: bf16 or fp16 on tensor cores, fp32 or fp64 on the CPU [default: bf16 on a GPU, fp32 on the CPU]
    #[arg(long, value_delimiter = ',')]
    dtype: Vec<Dtype>,
    /// The state to measure in [default: burst]
    #[arg(long, value_delimiter = ',')]
    regime: Vec<Regime>,
}

/// On a GPU, the attention of Llama-3 8B.
fn default_shape(size_class: SizeClass) -> AttentionShape {
    let one = AttentionShape { sequences: 1, seq_len: 8192, heads: 32, kv_heads: 8, head_dim: 128 };
    match size_class {
        SizeClass::QuickCpu => AttentionShape { seq_len: 144, heads: 2, kv_heads: 1, head_dim: 32, ..one },
        SizeClass::SmallCpu => AttentionShape { seq_len: 512, heads: 4, kv_heads: 2, ..one },
        SizeClass::LargeCpu => AttentionShape { seq_len: 2048, kv_heads: 32, ..one },
        SizeClass::QuickGpu => AttentionShape { seq_len: 512, heads: 8, kv_heads: 2, ..one },
        SizeClass::Gpu => one,
    }
}

/// A flag's values, or one `None` if it was not given.
fn choices(flag: &Option<Sizes>) -> Vec<Option<usize>> {
    flag.as_ref().map_or(vec![None], |sizes| sizes.0.iter().copied().map(Some).collect())
}

/// One value, or none, of each flag that gives a size.
struct GivenSizes {
    tokens: Option<usize>,
    seq_len: Option<usize>,
    heads: Option<usize>,
    kv_heads: Option<usize>,
    head_dim: Option<usize>,
}

impl GivenSizes {
    fn complete(self, device: DeviceKind, usual: AttentionShape) -> Result<AttentionShape> {
        let seq_len = self.seq_len.or(self.tokens).unwrap_or(usual.seq_len);
        let tokens = self.tokens.unwrap_or((usual.tokens() / seq_len).max(1) * seq_len);
        if !tokens.is_multiple_of(seq_len) {
            let whole = tokens.next_multiple_of(seq_len);
            usage!(
                "--tokens {tokens} is not a whole number of sequences of --seq-len {seq_len}: use a multiple, such as {whole}"
            );
        }
        let heads = self.heads.unwrap_or(usual.heads.next_multiple_of(self.kv_heads.unwrap_or(1)));
        let divisors = || (1..=heads).filter(|&divisor| heads.is_multiple_of(divisor));
        let kv_heads =
            self.kv_heads.or_else(|| divisors().rfind(|&count| count <= usual.kv_heads)).unwrap_or(1);
        if !heads.is_multiple_of(kv_heads) {
            usage!(
                "--kv-heads {kv_heads} does not divide --heads {heads}: use one of {}",
                divisors().join(", ")
            );
        }
        let head_dim = self.head_dim.unwrap_or(usual.head_dim);
        if device == DeviceKind::Cuda && !AttentionShape::HEAD_DIMS.contains(&head_dim) {
            usage!(
                "--head-dim {head_dim} has no GPU kernel: use {}",
                AttentionShape::HEAD_DIMS.iter().join(" or ")
            );
        }
        Ok(AttentionShape { sequences: tokens / seq_len, seq_len, heads, kv_heads, head_dim })
    }
}

impl Options {
    /// A GPU's rate is taken sustained, as in training.
    pub(super) fn of_suite(size_class: SizeClass) -> Self {
        let regime = if size_class == SizeClass::Gpu { Regime::Sustained } else { Regime::Burst };
        Self { kernel: vec![AttentionKernel::Best], regime: vec![regime], ..Self::default() }
    }

    pub(super) fn kernels(&self, device: DeviceKind) -> Vec<AttentionKernel> {
        use AttentionKernel::*;
        or_default(
            &self.kernel,
            if device == DeviceKind::Cuda { &[Naive, Mma, Wgmma, Best] } else { &[Best] },
        )
    }

    pub(super) fn regimes(&self) -> Vec<Regime> {
        or_default(&self.regime, &[Regime::Burst])
    }

    pub(super) fn problems(
        &self,
        device: DeviceKind,
        size_class: SizeClass,
    ) -> Result<Vec<AttentionProblem>> {
        if self.dtype.contains(&Dtype::Fp8) {
            usage!("attention has no fp8 kernel: pass --dtype bf16");
        }
        let dtypes =
            or_default(&self.dtype, &[if device == DeviceKind::Cuda { Dtype::Bf16 } else { Dtype::Fp32 }]);
        let Self { tokens, seq_len, heads, kv_heads, head_dim, .. } = self;
        iproduct!(
            dtypes,
            choices(tokens),
            choices(seq_len),
            choices(heads),
            choices(kv_heads),
            choices(head_dim)
        )
        .map(|(dtype, tokens, seq_len, heads, kv_heads, head_dim)| {
            let given = GivenSizes { tokens, seq_len, heads, kv_heads, head_dim };
            Ok(AttentionProblem { dtype, shape: given.complete(device, default_shape(size_class))? })
        })
        .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_that_are_left_out_follow_those_that_are_given() {
        let on_gpu = |options: Options| {
            Ok::<_, anyhow::Error>(options.problems(DeviceKind::Cuda, SizeClass::Gpu)?[0].shape)
        };
        let one = |size| Some(Sizes(vec![size]));
        let usual = on_gpu(Options::default()).unwrap();
        let shape = on_gpu(Options { seq_len: one(2000), heads: one(12), ..Options::default() }).unwrap();
        assert_eq!(shape, AttentionShape { sequences: 4, seq_len: 2000, heads: 12, kv_heads: 6, ..usual });
        for long in [
            Options { seq_len: one(9000), ..Options::default() },
            Options { tokens: one(9000), ..Options::default() },
        ] {
            assert_eq!(on_gpu(long).unwrap(), AttentionShape { seq_len: 9000, ..usual });
        }
        let refusal = on_gpu(Options { head_dim: one(96), ..Options::default() }).unwrap_err();
        assert_eq!(refusal.to_string(), "--head-dim 96 has no GPU kernel: use 64 or 128");
    }
}
