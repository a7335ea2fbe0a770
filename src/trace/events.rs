//! What is kept of a trace, whichever tool recorded it.

use std::{
    collections::HashMap,
    ops,
    sync::{
        PoisonError, RwLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::Result;
use glob::Pattern;
use itertools::Itertools;

use crate::{
    error::usage,
    report::Work,
    types::{Dtype, Shape},
};

/// Of all files together. They bound the memory.
const MOST_EVENTS: usize = 50_000_000;
const MOST_ACTIVITIES: usize = 250_000;
/// In characters.
const LONGEST_NAME: usize = 4096;
/// The name of a CUDA graph that was recorded without its kernels.
pub const GRAPH: &str = "CUDA graph";

/// A kernel, a copy or a memset. Times are in seconds from its process's `origin`.
#[derive(Clone, Copy, Default)]
pub struct Event {
    pub start: f64,
    pub end: f64,
    /// When the host asked for it, or else its start.
    pub launched: f64,
    /// Its place in the [`Catalogue`].
    pub activity: u32,
    pub stream: u32,
    /// The thread blocks of its grid.
    pub blocks: f32,
    /// Of its GEMM, if the shape was recorded, and otherwise 0.
    pub flop: f32,
    /// The share of a compute kernel that ran beside communication, or the reverse.
    pub overlapped: f32,
}

impl Event {
    pub fn seconds(&self) -> f64 {
        self.end - self.start
    }
}

/// What many events have in common.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Activity {
    pub name: String,
    pub work: Work,
    pub call: Call,
}

/// What a trace says of a collective beyond its kernel's name.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Call {
    pub op: Option<String>,
    pub group: Option<Group>,
    pub bytes: Option<usize>,
}

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Group {
    /// The same on all its ranks, and on no others.
    pub id: String,
    pub description: String,
    pub size: Option<usize>,
}

/// A named range on a host's timeline.
#[derive(Clone)]
pub struct Range {
    pub name: String,
    pub start: f64,
    pub end: f64,
}

/// One call of a GEMM, which may have several kernels.
pub struct GemmCall {
    pub launched: f64,
    pub seconds: f64,
}

/// All that one process ran on one GPU.
#[derive(Default)]
pub struct Process {
    pub file: String,
    pub rank: Option<usize>,
    pub world_size: Option<usize>,
    pub host: Option<String>,
    pub device: Option<String>,
    /// In seconds since 1970, by its host's clock.
    pub origin: f64,
    pub events: Vec<Event>,
    pub ranges: Vec<Range>,
    /// The GEMMs whose shapes were recorded.
    pub gemms: HashMap<(Shape, Dtype), Vec<GemmCall>>,
    /// The times that are left out, in order. No event runs in them.
    pub pauses: Vec<ops::Range<f64>>,
}

/// The activities of all files, each stored once.
#[derive(Default)]
pub struct Catalogue {
    /// Kernels that communicate, besides NCCL's.
    communication: Vec<Pattern>,
    places: RwLock<HashMap<Activity, u32>>,
    events: AtomicUsize,
}

impl Catalogue {
    pub fn new(communication: &[Pattern]) -> Self {
        Self { communication: communication.to_vec(), ..Self::default() }
    }

    pub fn kernel(&self, name: &str, call: Call) -> Result<u32> {
        let communicates =
            name.contains("nccl") || self.communication.iter().any(|pattern| pattern.matches(name));
        let (work, call) =
            if communicates { (Work::Communication, call) } else { (Work::Compute, Call::default()) };
        self.place(Activity { name: cut(name).to_owned(), work, call })
    }

    pub fn copy(&self, name: &str) -> Result<u32> {
        self.place(Activity { name: cut(name).to_owned(), work: Work::Copy, call: Call::default() })
    }

    fn place(&self, activity: Activity) -> Result<u32> {
        if let Some(&place) = self.places.read().unwrap_or_else(PoisonError::into_inner).get(&activity) {
            return Ok(place);
        }
        let mut places = self.places.write().unwrap_or_else(PoisonError::into_inner);
        let next = places.len();
        if next >= MOST_ACTIVITIES {
            usage!(
                "the traces pass the limit of {MOST_ACTIVITIES} different kernels and collectives: record fewer steps"
            );
        }
        Ok(*places.entry(activity).or_insert(next as u32))
    }

    /// Counts events that are about to be kept.
    pub fn admit(&self, events: usize) -> Result<()> {
        let total = self.events.fetch_add(events, Ordering::Relaxed) + events;
        if total > MOST_EVENTS {
            usage!(
                "the traces pass the limit of {MOST_EVENTS} GPU events and ranges: record fewer steps or ranks"
            );
        }
        Ok(())
    }

    /// The activities by their places.
    pub fn finish(self) -> Vec<Activity> {
        let places = self.places.into_inner().unwrap_or_else(PoisonError::into_inner);
        places.into_iter().sorted_by_key(|&(_, place)| place).map(|(activity, _)| activity).collect()
    }
}

fn cut(name: &str) -> &str {
    if name.len() <= LONGEST_NAME {
        return name;
    }
    name.char_indices().nth(LONGEST_NAME).map_or(name, |(end, _)| &name[..end])
}

/// A trace's label for a host, a GPU, a group or a range, made fit for a terminal.
pub fn label(text: &str) -> String {
    text.chars().filter(|letter| !letter.is_control()).take(200).collect()
}
