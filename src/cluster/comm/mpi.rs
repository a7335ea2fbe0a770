//! Collectives through MPI, at any size, on memory that it can reach.

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
    ptr,
    rc::Rc,
    slice,
};

use anyhow::Result;
use half::{bf16, f16};
use mpi::{
    Count,
    collective::UnsafeUserOperation,
    ffi,
    traits::{AsRaw, Equivalence},
};

use super::{
    Communicator, Route,
    bytes::{Bytes, PIECE},
    elements,
    pair::Pair,
    ring_neighbours,
    shared_memory::note_given_to_mpi,
};
use crate::{
    cluster::world::{Group, waiting},
    device::{Launch, Matrix, Queue, clock, cpu::Background},
    error::skip,
    types::{Collective, Dtype},
};

thread_local! {
    pub static SECONDS_INSIDE: Cell<f64> = const { Cell::new(0.0) };
}

/// Each test moves a non-blocking collective on by one round at most.
const TESTS_A_POLL: usize = 8;
/// MPI aborts the job on any error, so no status is left to check.
pub struct Mpi {
    pub group: Rc<Group>,
    /// Where collectives go that are not on the main queue. They do not block.
    pub background: Option<Rc<Background>>,
}

impl Communicator for Mpi {
    fn prepare(&self, collective: Collective, [from, to]: [&Matrix; 2]) -> Result<Rc<dyn Launch>> {
        [from, to].iter().for_each(|matrix| note_given_to_mpi(&**matrix.allocation()));
        let exchange = Rc::new(Exchange::new(&self.group, collective, from, to)?);
        let background = self.background.clone();
        let bytes = from.extent().max(to.extent()) as f64;
        Ok(Rc::new(move |queue: Queue| {
            match background.as_ref().filter(|_| queue != Queue::MAIN) {
                Some(background) => {
                    timed(|| clock::count(bytes));
                    background.push(Exchange::task(Rc::clone(&exchange)));
                }
                None => timed(|| {
                    clock::count(bytes);
                    exchange.start(None);
                    exchange.finish();
                }),
            }
            Ok(())
        }))
    }

    fn messages(&self, route: Route) -> Result<Rc<dyn Launch>> {
        [&route.sent, &route.received].iter().for_each(|matrix| note_given_to_mpi(&**matrix.allocation()));
        Ok(Rc::new(Pair::new(&self.group, route, None)))
    }
}

fn timed<T>(call: impl FnOnce() -> T) -> T {
    let _waiting = waiting();
    let began = clock::now();
    let result = call();
    SECONDS_INSIDE.set(SECONDS_INSIDE.get() + clock::since(began).as_secs_f64());
    result
}

/// MPI has no 16-bit floats, so tpbench adds them itself.
unsafe extern "C" fn add<T: Copy + std::ops::AddAssign>(
    from: *mut c_void,
    to: *mut c_void,
    count: *mut c_int,
    _: *mut ffi::MPI_Datatype,
) {
    // SAFETY: MPI passes two separate runs of `count` elements.
    let (from, to) = unsafe {
        (
            slice::from_raw_parts(from.cast::<T>(), *count as usize),
            slice::from_raw_parts_mut(to.cast::<T>(), *count as usize),
        )
    };
    to.iter_mut().zip(from).for_each(|(to, &from)| *to += from);
}

/// One collective with its buffers.
struct Exchange {
    group: Rc<Group>,
    collective: Collective,
    from: Matrix,
    to: Matrix,
    in_place: bool,
    /// What a rank receives.
    elements: usize,
    /// One rank's block, or the whole buffer where it has no blocks.
    block: Bytes,
    element: ffi::MPI_Datatype,
    own_sum: Option<UnsafeUserOperation>,
}

impl Exchange {
    fn new(group: &Rc<Group>, collective: Collective, from: &Matrix, to: &Matrix) -> Result<Self> {
        let [read, written] = elements([from, to]);
        let blocks = if collective.has_blocks() { group.size() } else { 1 };
        if collective == Collective::ReduceScatter && Count::try_from(written).is_err() {
            skip!("MPI cannot scatter blocks of 2^31 elements: use a smaller size");
        }
        // SAFETY: addition commutes, and each function is given elements of its own type.
        let (element, own_sum) = unsafe {
            match to.dtype() {
                Dtype::Fp64 => (f64::equivalent_datatype(), None),
                Dtype::Fp32 | Dtype::Tf32 => (f32::equivalent_datatype(), None),
                Dtype::Fp16 => {
                    (u16::equivalent_datatype(), Some(UnsafeUserOperation::commutative(add::<f16>)))
                }
                Dtype::Bf16 => {
                    (u16::equivalent_datatype(), Some(UnsafeUserOperation::commutative(add::<bf16>)))
                }
                Dtype::Fp8 | Dtype::E5m2 if collective.sums() => skip!("collectives do not add in fp8"),
                Dtype::Fp8 | Dtype::E5m2 => (u8::equivalent_datatype(), None),
            }
        };
        let [source, target] = [from, to].map(|matrix| matrix.raw().address);
        Ok(Self {
            group: Rc::clone(group),
            collective,
            in_place: source < target + to.padded_bytes() && target < source + from.padded_bytes(),
            elements: written,
            block: Bytes::new(read.max(written) / blocks * to.dtype().bytes()),
            from: from.clone(),
            to: to.clone(),
            element: element.as_raw(),
            own_sum,
        })
    }

    /// Runs the collective, or with `requests` only begins it. A send-recv always runs to its end.
    fn start(&self, mut requests: Option<&mut Vec<ffi::MPI_Request>>) {
        let comm = self.group.raw();
        let element = self.element;
        let Bytes { count, datatype, .. } = &self.block;
        let at = |matrix: &Matrix, first: usize| {
            (matrix.raw().address + first * matrix.dtype().bytes()) as *mut c_void
        };
        let source =
            |first: usize| if self.in_place { in_place() } else { at(&self.from, first).cast_const() };
        let elements = self.elements;
        // SAFETY: MPI can reach the matrices, which cover the counts and live as long as any request.
        unsafe {
            let sum = self.own_sum.as_ref().map_or(ffi::RSMPI_SUM, AsRaw::as_raw);
            macro_rules! call {
                ($blocking:ident, $immediate:ident, $($argument:expr),+) => {
                    if let Some(requests) = &mut requests {
                        let mut request = ffi::RSMPI_REQUEST_NULL;
                        ffi::$immediate($($argument),+, comm, &mut request);
                        requests.push(request);
                    } else {
                        ffi::$blocking($($argument),+, comm);
                    }
                };
            }
            match self.collective {
                Collective::AllGather => call!(
                    MPI_Allgather,
                    MPI_Iallgather,
                    source(0),
                    *count,
                    *datatype,
                    at(&self.to, 0),
                    *count,
                    *datatype
                ),
                Collective::AllToAll => call!(
                    MPI_Alltoall,
                    MPI_Ialltoall,
                    source(0),
                    *count,
                    *datatype,
                    at(&self.to, 0),
                    *count,
                    *datatype
                ),
                Collective::Broadcast => {
                    let buffer = at(if self.group.is_root() { &self.from } else { &self.to }, 0);
                    call!(MPI_Bcast, MPI_Ibcast, buffer, *count, *datatype, 0);
                }
                Collective::AllReduce => {
                    for first in (0..elements).step_by(PIECE) {
                        let count = PIECE.min(elements - first) as Count;
                        call!(
                            MPI_Allreduce,
                            MPI_Iallreduce,
                            source(first),
                            at(&self.to, first),
                            count,
                            element,
                            sum
                        );
                    }
                }
                Collective::Reduce => {
                    for first in (0..elements).step_by(PIECE) {
                        let count = PIECE.min(elements - first) as Count;
                        // Only the root may pass `MPI_IN_PLACE`, and only its target is used.
                        let (source, target) = if self.group.is_root() {
                            (source(first), at(&self.to, first))
                        } else {
                            (at(&self.from, first).cast_const(), ptr::null_mut())
                        };
                        call!(MPI_Reduce, MPI_Ireduce, source, target, count, element, sum, 0);
                    }
                }
                Collective::SendRecv => self.send_recv(),
                Collective::ReduceScatter => {
                    let target = at(if self.in_place { &self.from } else { &self.to }, 0);
                    call!(
                        MPI_Reduce_scatter_block,
                        MPI_Ireduce_scatter_block,
                        source(0),
                        target,
                        elements as Count,
                        element,
                        sum
                    );
                }
            }
        }
    }

    fn send_recv(&self) {
        let Bytes { count, datatype, .. } = self.block;
        let [next, previous] =
            ring_neighbours(self.group.rank(), self.group.size()).map(|rank| rank as c_int);
        let [from, to] = [&self.from, &self.to].map(|matrix| matrix.raw().address as *mut c_void);
        let comm = self.group.raw();
        // SAFETY: MPI can reach the matrices, which cover the counts.
        unsafe {
            let status = ffi::RSMPI_STATUS_IGNORE;
            if self.in_place {
                ffi::MPI_Sendrecv_replace(to, count, datatype, next, 0, previous, 0, comm, status);
            } else {
                ffi::MPI_Sendrecv(
                    from, count, datatype, next, 0, to, count, datatype, previous, 0, comm, status,
                );
            }
        }
    }

    /// In place, MPI leaves a scattered block at the start of the buffer.
    fn finish(&self) {
        let is_elsewhere = self.to.raw().address != self.from.raw().address;
        if self.in_place && self.collective == Collective::ReduceScatter && is_elsewhere {
            // SAFETY: both blocks are host memory of `from`, and MPI is done with it.
            unsafe {
                ptr::copy(
                    self.from.raw().address as *const u8,
                    self.to.raw().address as *mut u8,
                    self.to.padded_bytes(),
                )
            };
        }
    }

    /// The collective as a task, which begins when it is first polled.
    fn task(exchange: Rc<Self>) -> impl FnMut() -> bool {
        let mut requests = Vec::new();
        move || {
            timed(|| {
                if requests.is_empty() {
                    exchange.start(Some(&mut requests));
                }
                let mut done = 0;
                for _ in 0..TESTS_A_POLL {
                    // SAFETY: the requests are live or null.
                    unsafe {
                        ffi::MPI_Testall(
                            requests.len() as c_int,
                            requests.as_mut_ptr(),
                            &mut done,
                            ffi::RSMPI_STATUSES_IGNORE,
                        )
                    };
                    if done != 0 {
                        exchange.finish();
                        break;
                    }
                }
                done != 0
            })
        }
    }
}

/// `MPI_IN_PLACE`, which rsmpi does not export: 1 in Open MPI, and -1 in the MPICH family.
fn in_place() -> *const c_void {
    // Handles are pointers in Open MPI and 32-bit integers in MPICH.
    let open_mpi = size_of::<ffi::MPI_Comm>() == size_of::<usize>();
    std::ptr::without_provenance(if open_mpi { 1 } else { usize::MAX })
}
