//! Published language models, as far as their MLP goes.

use super::{Activation, words};

words! {
    /// A model whose MLP the layer can take its widths from.
    Model {
        Llama3_8b = "llama3-8b",
        Llama3_70b = "llama3-70b",
        Llama3_405b = "llama3-405b",
        Gpt3_175b = "gpt3-175b",
    }
}

impl Model {
    /// The hidden and the feed-forward width.
    pub fn widths(self) -> [usize; 2] {
        match self {
            Self::Llama3_8b => [4096, 14336],
            Self::Llama3_70b => [8192, 28672],
            Self::Llama3_405b => [16384, 53248],
            Self::Gpt3_175b => [12288, 49152],
        }
    }

    pub fn activation(self) -> Activation {
        if self == Self::Gpt3_175b { Activation::Gelu } else { Activation::Swiglu }
    }
}
