//! Messages of any length for MPI.

use mpi::{
    Count,
    datatype::UserDatatype,
    ffi,
    traits::{AsRaw, Equivalence},
};

/// MPI counts in 32 bits, so longer runs go in pieces of this many elements.
pub const PIECE: usize = 1 << 30;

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
