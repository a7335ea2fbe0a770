//! One rank's end of an exchange: its buffers, its timed loop and its check.

use std::rc::Rc;

use anyhow::Result;
use memmap2::{MmapMut, MmapRaw};

use crate::{
    bench::harness::{
        Injector, Session,
        check::Checked,
        measure::{Measurable, accounting},
    },
    cluster::{
        comm,
        comm::{Communicator, Route, StreamWaiter},
        world::{Group, waiting},
    },
    device::{Device, Launch, Matrix, Queue, Work, clock},
    error::Skip,
    profiling::span,
    reference::mix,
    types::{Buffers, Dtype, PairTest, format_bytes},
};

const WORD: usize = size_of::<u64>();
/// A message is written and checked in pieces of this many bytes.
pub const PIECE: usize = 16 << 20;

/// Host memory as OSU and most programs have it. The CPU device asks for huge pages, which can double the rate
/// of a large message inside a node.
fn in_ordinary_pages(size: [usize; 2]) -> Result<Matrix> {
    let bytes = Matrix::footprint(size, Dtype::Fp64);
    let pages = MmapMut::map_anon(bytes)
        .map_err(|error| Skip(format!("cannot allocate {} of host memory: {error}", format_bytes(bytes))))?;
    Ok(Matrix::within(Rc::new(MmapRaw::from(pages)), 0, size, Dtype::Fp64))
}

/// What the two ends send each other.
#[derive(Clone, Copy)]
pub struct Messages {
    pub test: PairTest,
    pub buffers: Buffers,
    pub bytes: usize,
    pub window: usize,
}

/// An operation is one iteration, and its time that of one message.
pub struct End<'a> {
    session: &'a Session<'a>,
    messages: Messages,
    /// Whose memory the buffers are.
    device: &'a dyn Device,
    /// The other end's rank in the job.
    peer: usize,
    /// Left out where messages go only the other way.
    sent: Option<Matrix>,
    received: Option<Matrix>,
    iteration: Rc<dyn Launch>,
    waiter: Option<StreamWaiter<'a>>,
    injector: Injector,
}

impl<'a> End<'a> {
    /// `pair` holds this rank's position in `group`, which has all ranks node by node.
    pub fn new(
        session: &'a Session,
        messages: Messages,
        pair: [usize; 2],
        group: &Rc<Group>,
        nccl: Option<&Rc<dyn Communicator>>,
    ) -> Result<Self> {
        let Messages { test, buffers, bytes, window } = messages;
        let side = usize::from(pair[1] == group.rank());
        let leads = side == 0;
        let peer = pair[1 - side];
        let on_gpu = buffers.on_gpu()[side];
        let device = if on_gpu { session.device() } else { &*session.devices.host };
        let buffer = |used: bool| {
            let size = [1, if used { bytes.div_ceil(WORD).max(1) } else { 1 }];
            let matrix =
                if on_gpu { Matrix::new(device, size, Dtype::Fp64)? } else { in_ordinary_pages(size)? };
            device.run(&Work::Zero(matrix.clone())).map(|()| matrix)
        };
        let [sends, receives] = [leads, !leads].map(|used| used || !test.is_one_way());
        let sent = buffer(sends)?;
        let received = buffer(receives)?;
        device.synchronize()?;
        let route =
            Route { test, peer, leads, bytes, window, sent: sent.clone(), received: received.clone() };
        let mpi =
            comm::blocking_mpi(group, (on_gpu && !session.cuda_aware).then_some(&session.devices.measured));
        Ok(Self {
            session,
            messages,
            device,
            peer: session.nodes.rank_at(peer),
            sent: sends.then_some(sent),
            received: receives.then_some(received),
            injector: session.injector(),
            iteration: nccl.unwrap_or(&mpi).messages(route)?,
            waiter: nccl.map(|nccl| StreamWaiter::new(device, nccl, session.wait_timeout())).transpose()?,
        })
    }

    /// Each piece of a buffer, with what `sender` puts in it. No byte is 0 or 255, which faults leave.
    fn pieces(&self, buffer: &Matrix, sender: usize) -> impl Iterator<Item = (Matrix, Vec<u8>)> {
        let seed = mix(self.session.settings.seed, sender as u64);
        let bytes = self.messages.bytes;
        (0..bytes).step_by(PIECE).map(move |first| {
            let length = PIECE.min(bytes - first);
            let words = first / WORD..(first + length).div_ceil(WORD);
            let word = |index: usize| mix(seed, index as u64).to_le_bytes().map(|byte| byte.clamp(1, 254));
            let mut contents = words.clone().map(word).collect::<Vec<_>>().into_flattened();
            contents.truncate(length);
            (buffer.part(0..1, words), contents)
        })
    }

    /// Compares every byte that the timed iterations delivered. The error is the share that is wrong.
    pub fn verify(&self) -> Result<Checked> {
        let _span = span!(Check, "check message");
        let sender = self.peer;
        let mut wrong = 0;
        self.received.iter().try_for_each(|buffer| self.injector.restore_output(self.device, buffer))?;
        for (piece, expected) in self.received.iter().flat_map(|buffer| self.pieces(buffer, sender)) {
            let mut arrived = self.device.download(&piece)?;
            arrived.truncate(expected.len());
            self.injector.damage_message(&mut arrived);
            wrong += arrived.iter().zip(&expected).filter(|(arrived, expected)| arrived != expected).count();
        }
        let error = wrong as f64 / self.messages.bytes.max(1) as f64;
        Ok(Checked::new(error, 0.0, format!("the message from rank {sender}")))
    }
}

impl Measurable for End<'_> {
    fn run(&mut self, iterations: usize) -> Result<f64> {
        let Messages { test, bytes, window, .. } = self.messages;
        let _span = span!(Communication, size = bytes, "p2p {test}");
        let _waiting = waiting();
        let messages = if test == PairTest::Latency { 2 } else { window };
        let started = clock::now();
        for _ in 0..iterations {
            self.injector.delay_transfer(self.device, messages * bytes.max(1))?;
            clock::count((messages * bytes) as f64);
            self.iteration.run(Queue::MAIN)?;
            self.waiter.as_ref().map_or(Ok(()), StreamWaiter::wait)?;
        }
        let seconds = clock::since(started).as_secs_f64();
        accounting::spend(0.0, seconds);
        accounting::count("send-receive", iterations * messages, bytes, seconds);
        Ok(seconds / (iterations * messages) as f64)
    }

    /// The warm-up has sent zeros, so no buffer on the way holds the message yet.
    fn reset_outputs(&mut self) -> Result<()> {
        if let Some(sent) = &self.sent {
            self.pieces(sent, self.session.world.all.rank())
                .try_for_each(|(piece, contents)| self.device.upload(&piece, &contents))?;
            self.injector.damage_input(self.device, sent)?;
        }
        self.received.iter().try_for_each(|buffer| self.injector.note_output(self.device, buffer))?;
        self.device.synchronize()
    }
}
