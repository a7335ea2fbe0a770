//! A kernel with its operands, ready to be timed and checked.

use std::rc::Rc;

use anyhow::Result;

use crate::{
    bench::Session,
    device::{Launch, Matrix, Work},
    math::{Formula, Random},
    terms::Dtype,
};

/// A launch, and what each of its outputs must be within `limit`.
pub struct Prepared {
    pub launch: Rc<dyn Launch>,
    pub outputs: Vec<(Matrix, Formula)>,
    pub limit: f64,
}

/// A matrix of seeded data, and its formula.
pub fn input(session: &Session, size: [usize; 2], dtype: Dtype, random: Random) -> Result<(Matrix, Formula)> {
    let (device, matrix) = (&*session.device, Matrix::new(&*session.device, size, dtype)?);
    device.run(&Work::fill(&matrix, random, [0, 0]))?;
    session.fault().map_or(Ok(()), |fault| fault.spoil_input(device, &matrix))?;
    Ok((matrix, Formula::input(random, dtype)))
}
