//! Evaluating part of a formula on a device, from seeds and stored results, in bounded memory.

use anyhow::{Context, Result};

use crate::{
    device::{Device, Matrix, Work},
    profiling::progress,
    reference::{Formula, Node, Pointwise, Span},
    types::Dtype,
};

/// The most elements of an operand that exist at once.
const OPERAND_ELEMENTS: usize = 1 << 24;

/// What a rank holds of a result that formulas read back: the part from `first_row` and `first_col` on.
pub struct Stored {
    pub name: String,
    pub matrix: Matrix,
    pub first_row: usize,
    pub first_col: usize,
    /// More than 1 where the matrix has other results' columns between its own.
    pub col_step: usize,
}

#[derive(Clone, Copy)]
pub struct Oracle<'a> {
    pub device: &'a dyn Device,
    pub stored: &'a [Stored],
}

impl<'a> Oracle<'a> {
    /// For formulas that follow from their seeds alone.
    pub fn new(device: &'a dyn Device) -> Self {
        Self { device, stored: &[] }
    }

    fn find(&self, name: &str) -> Result<&Stored> {
        self.stored.iter().find(|stored| stored.name == name).with_context(|| format!("{name} is not stored"))
    }

    /// These rows and columns of `formula`: inputs and stored results in their own type, everything else in fp64.
    pub fn evaluate(&self, formula: &Formula, rows: Span, cols: Span) -> Result<Matrix> {
        let device = self.device;
        let written = |dtype, work: &dyn Fn(Matrix) -> Work| {
            let target = Matrix::new(device, [rows.count, cols.count], dtype)?;
            device.run(&work(target.clone())).map(|()| target)
        };
        match formula.node() {
            &Node::Input(random, dtype) => {
                written(dtype, &|target| Work::Fill { target, random, rows, cols })
            }
            Node::Shifted { whole, row, col } => self.evaluate(whole, rows.shifted(*row), cols.shifted(*col)),
            Node::Stored { name, factor, .. } => {
                let Stored { matrix, first_row, first_col, col_step, .. } = self.find(name)?;
                let rows = Span { start: rows.start - first_row, ..rows };
                let [first, last] = [0, cols.count - 1].map(|index| (cols.at(index) - first_col) * col_step);
                let values =
                    matrix.part(rows, first..last + 1).every_nth_column(device, cols.step * col_step)?;
                let Some(factor) = factor else { return Ok(values) };
                let function = Pointwise::Scale(self.find(factor)?.matrix.first_fp32(device)?.into());
                written(Dtype::Fp64, &|target| Work::Pointwise {
                    function,
                    arguments: vec![values.clone()],
                    target,
                })
            }
            &Node::Rotated(ref whole, rope) => {
                assert!(
                    cols.step == 1 && cols.start.is_multiple_of(2) && cols.count.is_multiple_of(2),
                    "{cols:?}"
                );
                let source = self.evaluate(whole, rows, cols)?;
                let first_col = cols.start;
                written(Dtype::Fp64, &|target| Work::RopeReference {
                    rope,
                    tokens: rows,
                    first_col,
                    source: source.clone(),
                    target,
                })
            }
            &Node::Pointwise(function, ref arguments) => {
                let arguments = arguments.iter().map(|argument| self.evaluate(argument, rows, cols));
                let arguments = arguments.collect::<Result<Vec<_>>>()?;
                written(Dtype::Fp64, &|target| Work::Pointwise {
                    function,
                    arguments: arguments.clone(),
                    target,
                })
            }
            Node::Product { layout, a, b, k } => {
                let target = written(Dtype::Fp64, &Work::Zero)?;
                let at_once = (OPERAND_ELEMENTS / rows.count.max(cols.count)).max(64);
                for terms in Span::from(0..*k).chunks(at_once) {
                    progress::beat();
                    let [of_a, of_b] = layout.operands(rows, cols, terms);
                    let a = self.evaluate(a, of_a[0], of_a[1])?;
                    let b = self.evaluate(b, of_b[0], of_b[1])?;
                    device.run(&Work::Reference { layout: *layout, a, b, c: target.clone() })?;
                }
                Ok(target)
            }
        }
    }
}
