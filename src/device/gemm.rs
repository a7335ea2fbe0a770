//! A GEMM with its operands, as every device takes it.

use std::ops::Range;

use super::Matrix;
use crate::{
    reference::{Epilogue, Scaling},
    types::{DeviceKind, Dtype, Kernel, Layout, Shape},
};

/// C = A B.
#[derive(Clone)]
pub struct Gemm {
    pub kernel: Kernel,
    /// An index into `Device::variants`.
    pub variant: usize,
    pub layout: Layout,
    pub a: Matrix,
    pub b: Matrix,
    pub c: Matrix,
    pub epilogue: Option<Epilogue<Matrix>>,
    /// With it the operands are casts, and A may be E5M2.
    pub scaling: Option<Scaling<Matrix>>,
    /// SMs to leave to communication and casts.
    pub reserved_sms: usize,
    /// Slightly larger matrices that A, B and C are the corners of. The rest of A and B is zero.
    pub padded: Option<[Matrix; 3]>,
}

impl Gemm {
    /// A GEMM on the kernel's first variant. Panics if the matrices do not fit each other.
    pub fn new(kernel: Kernel, layout: Layout, [a, b, c]: [&Matrix; 3]) -> Self {
        let gemm = Self {
            kernel,
            variant: 0,
            layout,
            a: a.clone(),
            b: b.clone(),
            c: c.clone(),
            epilogue: None,
            scaling: None,
            reserved_sms: 0,
            padded: None,
        };
        let Shape { m, n, k } = gemm.shape();
        assert_eq!(layout.operands(m, n, k), [[a.rows(), a.cols()], [b.rows(), b.cols()]]);
        assert!(a.dtype() == b.dtype() || (a.dtype(), b.dtype()) == (Dtype::E5m2, Dtype::Fp8));
        assert!(
            [DeviceKind::Cuda, DeviceKind::Cpu].iter().any(|&device| c.dtype() == b.dtype().wide(device))
        );
        gemm
    }

    pub fn shape(&self) -> Shape {
        let k = if self.layout.k_major()[0] { self.a.cols() } else { self.a.rows() };
        Shape::new(self.c.rows(), self.c.cols(), k)
    }

    /// The GEMM for some rows and columns of C, without an epilogue.
    pub fn part(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let ends = [rows.clone(), cols.clone(), 0..self.shape().k].map(|range| (range.start, range.end));
        let [a, b] =
            self.layout.operands(ends[0], ends[1], ends[2]).map(|sides| sides.map(|(first, end)| first..end));
        let part = |matrix: &Matrix, [rows, cols]: [Range<usize>; 2]| matrix.part(rows, cols);
        Self {
            a: part(&self.a, a),
            b: part(&self.b, b),
            c: self.c.part(rows, cols),
            epilogue: None,
            padded: None,
            ..self.clone()
        }
    }

    /// The GEMM on the padded matrices, which leaves the same result in C.
    pub fn on_padded(&self) -> Option<Self> {
        self.padded.clone().map(|[a, b, c]| Self { a, b, c, padded: None, ..self.clone() })
    }

    pub fn dtype(&self) -> Dtype {
        self.b.dtype()
    }
}

/// A GEMM's rows cut into equal parts, for [`Device::signalled`](super::Device::signalled).
#[derive(Clone, Debug)]
pub struct Parts {
    /// Each part's position among the rows, in the order to compute them.
    pub order: Vec<usize>,
    /// The parts that must be opened before each launch.
    pub gated: Vec<usize>,
    /// Whether anything will wait for single parts of C.
    pub awaited: bool,
    /// Seconds after which a shut gate is a fault.
    pub timeout: f64,
}
