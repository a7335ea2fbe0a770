//! A block's memory-bound kernels, in which each token's row is independent of the others.
//!
//! `M` is a matrix, or a schedule's slice of one. All but a norm's parameters and their gradients have a row per token.

/// What a norm adds to the mean square before it takes the root.
pub const NORM_EPSILON: f64 = 1e-5;

/// One such kernel, with its operands.
#[derive(Clone, Debug, PartialEq)]
pub enum PerToken<M> {
    Norm(NormForward<M>),
    NormGradient(NormBackward<M>),
    /// `output` = `input`, rotated. The first row is the first token of a sequence.
    Rope {
        rope: Rope,
        input: M,
        output: M,
    },
    /// `residual.sum` = `input` + `residual.branch`.
    Add {
        input: M,
        residual: Residual<M>,
    },
}

/// What is added to the residual stream, and where the sum goes.
#[derive(Clone, Debug, PartialEq)]
pub struct Residual<M> {
    pub branch: M,
    pub sum: M,
}

/// LayerNorm if it has a bias, and otherwise RMSNorm.
#[derive(Clone, Debug, PartialEq)]
pub struct NormForward<M> {
    pub input: M,
    /// With it, the kernel adds the branch to `input` and normalises that sum.
    pub residual: Option<Residual<M>>,
    /// One row, like `bias`.
    pub gain: M,
    pub bias: Option<M>,
    pub output: M,
    /// A second copy of the output.
    pub saved: Option<M>,
    /// One element, which is raised to the largest magnitude in the output.
    pub maximum: Option<M>,
}

/// A norm's gradients. It computes the row's statistics again, since it has to read the row anyway.
#[derive(Clone, Debug, PartialEq)]
pub struct NormBackward<M> {
    /// What was normalised.
    pub input: M,
    pub gain: M,
    pub d_output: M,
    /// The gradient that passes the norm on the residual stream. `d_input` includes it.
    pub d_residual: M,
    pub d_input: M,
    /// One column, like `d_bias`, in the type that sums are kept in.
    pub d_gain: M,
    pub d_bias: Option<M>,
    /// Whether it adds to `d_gain` and `d_bias`, since an earlier launch had other tokens.
    pub accumulates: bool,
    /// One element, which is raised to the largest magnitude in `d_input`.
    pub maximum: Option<M>,
}

/// Rotary position embedding on adjacent pairs of columns, as in Meta's Llama.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rope {
    pub seq_len: usize,
    pub head_dim: usize,
    /// Rotates backwards, which is the gradient.
    pub inverse: bool,
}

impl Rope {
    /// The base of the frequencies. It is Llama 3's for every model, since it has no effect on the time.
    pub const THETA: f64 = 500_000.0;

    /// The angle by which the pair that holds `col` turns in a `token`'s row.
    ///
    /// The frequency is rounded to fp32, so that every device's `pow` gives the same one.
    pub fn angle(self, token: usize, col: usize) -> f64 {
        let exponent = (col % self.head_dim / 2 * 2) as f64 / self.head_dim as f64;
        let angle = (token % self.seq_len) as f64 * f64::from(Self::THETA.powf(-exponent) as f32);
        if self.inverse { -angle } else { angle }
    }

    /// A row of `head_dim` values for each position: every pair's cosine, then its sine.
    pub fn table(self) -> Vec<f64> {
        let pairs = |token| (0..self.head_dim).step_by(2).map(move |col| self.angle(token, col));
        (0..self.seq_len).flat_map(pairs).flat_map(|angle| [angle.cos(), angle.sin()]).collect()
    }
}

impl<M> PerToken<M> {
    /// Replaces each operand with a row per token by `tokens`, and each other by `parameters`.
    pub fn map<N>(&self, tokens: impl Fn(&M) -> N, parameters: impl Fn(&M) -> N) -> PerToken<N> {
        let residual = |own: &Residual<M>| Residual { branch: tokens(&own.branch), sum: tokens(&own.sum) };
        match self {
            Self::Norm(norm) => PerToken::Norm(NormForward {
                input: tokens(&norm.input),
                residual: norm.residual.as_ref().map(residual),
                gain: parameters(&norm.gain),
                bias: norm.bias.as_ref().map(&parameters),
                output: tokens(&norm.output),
                saved: norm.saved.as_ref().map(&tokens),
                maximum: norm.maximum.as_ref().map(&parameters),
            }),
            Self::NormGradient(norm) => PerToken::NormGradient(NormBackward {
                input: tokens(&norm.input),
                gain: parameters(&norm.gain),
                d_output: tokens(&norm.d_output),
                d_residual: tokens(&norm.d_residual),
                d_input: tokens(&norm.d_input),
                d_gain: parameters(&norm.d_gain),
                d_bias: norm.d_bias.as_ref().map(&parameters),
                accumulates: norm.accumulates,
                maximum: norm.maximum.as_ref().map(&parameters),
            }),
            Self::Rope { rope, input, output } => {
                PerToken::Rope { rope: *rope, input: tokens(input), output: tokens(output) }
            }
            Self::Add { input, residual: own } => {
                PerToken::Add { input: tokens(input), residual: residual(own) }
            }
        }
    }

    /// The operand that gives the kernel its rows, its columns and its type.
    pub fn input(&self) -> &M {
        match self {
            Self::Norm(NormForward { input, .. })
            | Self::NormGradient(NormBackward { input, .. })
            | Self::Rope { input, .. }
            | Self::Add { input, .. } => input,
        }
    }

    pub fn reads(&self) -> Vec<&M> {
        match self {
            Self::Norm(NormForward { input, residual, gain, bias, .. }) => {
                [input, gain].into_iter().chain(bias).chain(residual.iter().map(|own| &own.branch)).collect()
            }
            Self::NormGradient(NormBackward { input, gain, d_output, d_residual, .. }) => {
                vec![input, gain, d_output, d_residual]
            }
            Self::Rope { input, .. } => vec![input],
            Self::Add { input, residual } => vec![input, &residual.branch],
        }
    }

    pub fn writes(&self) -> Vec<&M> {
        match self {
            Self::Norm(NormForward { residual, output, saved, maximum, .. }) => {
                let sum = residual.iter().map(|own| &own.sum);
                [output].into_iter().chain(saved).chain(sum).chain(maximum).collect()
            }
            Self::NormGradient(NormBackward { d_input, d_gain, d_bias, maximum, .. }) => {
                [d_input, d_gain].into_iter().chain(d_bias).chain(maximum).collect()
            }
            Self::Rope { output, .. } => vec![output],
            Self::Add { residual, .. } => vec![&residual.sum],
        }
    }
}
