//! Whole, unsharded matrices as expressions over seeded data and over results that are checked on their own.

use std::{ops::Range, rc::Rc};

use super::{Pointwise, Random, Rope};
use crate::types::{Dtype, Layout};

/// `count` indices from `start`, `step` apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub start: usize,
    pub step: usize,
    pub count: usize,
}

impl Span {
    /// The `index`th index.
    pub fn at(self, index: usize) -> usize {
        self.start + index * self.step
    }

    /// Consecutive parts of at most `most` indices.
    pub fn chunks(self, most: usize) -> impl Iterator<Item = Self> {
        (0..self.count).step_by(most).map(move |first| Self {
            start: self.at(first),
            step: self.step,
            count: most.min(self.count - first),
        })
    }

    /// The same indices, `offset` further on.
    pub fn shifted(self, offset: usize) -> Self {
        Self { start: self.start + offset, ..self }
    }
}

impl From<Range<usize>> for Span {
    fn from(range: Range<usize>) -> Self {
        Self { start: range.start, step: 1, count: range.len() }
    }
}

/// How a matrix is defined.
#[derive(Debug)]
pub enum Node {
    /// Seeded data, rounded to a type.
    Input(Random, Dtype),
    /// An exact GEMM over `k` terms.
    Product {
        layout: Layout,
        a: Formula,
        b: Formula,
        k: usize,
    },
    Pointwise(Pointwise, Vec<Formula>),
    /// Another matrix, from this row and column on.
    Shifted {
        whole: Formula,
        row: usize,
        col: usize,
    },
    /// Another matrix, rotated. Only runs of whole pairs of its columns can be evaluated.
    Rotated(Formula, Rope),
    /// An earlier result, as the step left it in memory. `rms` is its typical size.
    Stored {
        name: String,
        /// The name of a stored element that it is multiplied by.
        factor: Option<String>,
        rms: f64,
    },
}

/// An element of a stored result passes through a few pointwise functions, which take as long as so many
/// multiply-adds.
const STORED_COST: f64 = 300.0;

/// A matrix of which any part can be evaluated.
#[derive(Clone, Debug)]
pub struct Formula(Rc<Node>);

impl Formula {
    pub fn input(random: Random, dtype: Dtype) -> Self {
        Self(Rc::new(Node::Input(random, dtype)))
    }

    /// A matrix whose every element is `value`.
    pub fn constant(value: f64) -> Self {
        let zero = Self::input(Random { seed: 0, amplitude: 0.0 }, Dtype::Fp64);
        Self::pointwise(Pointwise::Offset(value), &[&zero])
    }

    pub fn stored(name: impl ToString, rms: f64) -> Self {
        Self(Rc::new(Node::Stored { name: name.to_string(), factor: None, rms }))
    }

    /// A stored fp8 tensor, times the stored inverse of its scale.
    pub fn dequantised(name: impl ToString, inverse_scale: impl ToString, rms: f64) -> Self {
        Self(Rc::new(Node::Stored { name: name.to_string(), factor: Some(inverse_scale.to_string()), rms }))
    }

    pub fn product(layout: Layout, a: &Self, b: &Self, k: usize) -> Self {
        Self(Rc::new(Node::Product { layout, a: a.clone(), b: b.clone(), k }))
    }

    pub fn pointwise(function: Pointwise, arguments: &[&Self]) -> Self {
        let arguments = arguments.iter().map(|&argument| argument.clone()).collect();
        Self(Rc::new(Node::Pointwise(function, arguments)))
    }

    /// The matrix that begins at this one's `row`.
    pub fn below(&self, row: usize) -> Self {
        Self(Rc::new(Node::Shifted { whole: self.clone(), row, col: 0 }))
    }

    /// The matrix that begins at this one's `col`.
    pub fn right_of(&self, col: usize) -> Self {
        Self(Rc::new(Node::Shifted { whole: self.clone(), row: 0, col }))
    }

    pub fn rotated(&self, rope: Rope) -> Self {
        Self(Rc::new(Node::Rotated(self.clone(), rope)))
    }

    /// The elementwise product.
    pub fn times(&self, other: &Self) -> Self {
        Self::pointwise(Pointwise::Multiply, &[self, other])
    }

    pub fn minus(&self, other: &Self) -> Self {
        Self::pointwise(Pointwise::AddScaled(-1.0), &[self, other])
    }

    /// Panics if there are no terms.
    pub fn sum(terms: impl IntoIterator<Item = Self>) -> Self {
        terms
            .into_iter()
            .reduce(|sum, term| Self::pointwise(Pointwise::AddScaled(1.0), &[&sum, &term]))
            .expect("a term")
    }

    pub fn node(&self) -> &Node {
        &self.0
    }

    /// The typical size of an element, from the distribution of the data.
    pub fn rms(&self) -> f64 {
        match self.node() {
            Node::Input(random, _) => random.rms(),
            Node::Stored { rms, .. } => *rms,
            Node::Shifted { whole, .. } | Node::Rotated(whole, _) => whole.rms(),
            Node::Product { a, b, k, .. } => a.rms() * b.rms() * (*k as f64).sqrt(),
            Node::Pointwise(function, arguments) => {
                function.rms(&arguments.iter().map(Self::rms).collect::<Vec<_>>())
            }
        }
    }

    /// Whether it follows from the seeds alone.
    pub fn is_seeded(&self) -> bool {
        match self.node() {
            Node::Input(..) => true,
            Node::Stored { .. } => false,
            Node::Shifted { whole, .. } | Node::Rotated(whole, _) => whole.is_seeded(),
            Node::Product { a, b, .. } => a.is_seeded() && b.is_seeded(),
            Node::Pointwise(_, arguments) => arguments.iter().all(Self::is_seeded),
        }
    }

    /// About how many multiply-adds it takes to evaluate `rows` x `cols` elements.
    pub fn cost(&self, rows: f64, cols: f64) -> f64 {
        match self.node() {
            Node::Input(..) => 0.0,
            Node::Stored { .. } => STORED_COST * rows * cols,
            Node::Shifted { whole, .. } | Node::Rotated(whole, _) => whole.cost(rows, cols),
            Node::Product { layout, a, b, k } => {
                let [of_a, of_b] = layout.operands(rows, cols, *k as f64);
                rows * cols * *k as f64 + a.cost(of_a[0], of_a[1]) + b.cost(of_b[0], of_b[1])
            }
            Node::Pointwise(_, arguments) => arguments.iter().map(|argument| argument.cost(rows, cols)).sum(),
        }
    }
}
