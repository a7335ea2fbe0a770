//! Collectives on host memory through MPI, at any size.

use std::{ffi::c_void, rc::Rc};

use anyhow::Result;
use mpi::{
    Count,
    datatype::UserDatatype,
    ffi,
    traits::{AsRaw, Equivalence},
};

use super::{Collective, Communicator, padded_elements};
use crate::{
    device::{Launch, Matrix, Queue},
    terms::{Dtype, Transport},
    world::Group,
};

/// MPI counts in 32 bits, so longer runs go in pieces of this many elements.
const PIECE: usize = 1 << 30;

/// A run of bytes as MPI describes it, even past 2 GiB.
pub struct Bytes {
    pub count: Count,
    pub datatype: ffi::MPI_Datatype,
    _derived: Option<UserDatatype>,
}

impl Bytes {
    pub fn new(bytes: usize) -> Self {
        let byte = u8::equivalent_datatype();
        if let Ok(count) = Count::try_from(bytes) {
            return Self { count, datatype: byte.as_raw(), _derived: None };
        }
        let piece = UserDatatype::contiguous(PIECE as Count, &byte);
        let counts = [bytes / PIECE, bytes % PIECE].map(|count| count as Count);
        let starts = [0, (bytes - bytes % PIECE) as mpi::Address];
        let parts: [mpi::datatype::UncommittedDatatypeRef; 2] = [piece.as_ref().into(), byte.into()];
        let whole = UserDatatype::structured(&counts, &starts, &parts);
        Self { count: 1, datatype: whole.as_raw(), _derived: Some(whole) }
    }
}

/// MPI aborts the job on any error, so no status is left to check.
pub struct Mpi(pub Rc<Group>);

impl Communicator for Mpi {
    fn transport(&self) -> Transport {
        Transport::Mpi
    }

    fn prepare(&self, collective: Collective, data: &Matrix) -> Result<Rc<dyn Launch>> {
        let (group, data) = (Rc::clone(&self.0), data.clone());
        let (elements, element) = (padded_elements(&data), data.dtype().bytes());
        let share = Bytes::new(elements / group.size() * element);
        let float =
            if data.dtype() == Dtype::Fp64 { f64::equivalent_datatype() } else { f32::equivalent_datatype() };
        Ok(Rc::new(move |_: Queue| {
            let (at, share) = (|first: usize| (data.raw().address + first * element) as *mut c_void, &share);
            // SAFETY: the matrix is in host memory, is kept alive here, and covers the counts.
            unsafe {
                match collective {
                    Collective::AllGather => {
                        ffi::MPI_Allgather(
                            in_place(),
                            0,
                            share.datatype,
                            at(0),
                            share.count,
                            share.datatype,
                            group.raw(),
                        );
                    }
                    Collective::AllReduce => (0..elements).step_by(PIECE).for_each(|first| {
                        let count = PIECE.min(elements - first) as Count;
                        ffi::MPI_Allreduce(
                            in_place(),
                            at(first),
                            count,
                            float.as_raw(),
                            ffi::RSMPI_SUM,
                            group.raw(),
                        );
                    }),
                }
            }
            Ok(())
        }))
    }
}

/// `MPI_IN_PLACE`, which rsmpi does not export: 1 in Open MPI, and -1 in the MPICH family.
fn in_place() -> *const c_void {
    // Handles are pointers in Open MPI and 32-bit integers in MPICH.
    let open_mpi = size_of::<ffi::MPI_Comm>() == size_of::<usize>();
    std::ptr::without_provenance(if open_mpi { 1 } else { usize::MAX })
}
