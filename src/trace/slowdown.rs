//! How much longer a rank takes than the others for the same work, in one step.
//!
//! Two ranks' launches are the same work if they are the same kernel's, at the same place among equally many. So pipeline
//! stages are compared only in what they share. Each launch is set against the median rank's, and the kernels then vote,
//! since a slow GPU is slow in most of them.

use itertools::Itertools;

use super::{events::Event, job::Job, rank::Step};
use crate::statistics::sorted;

/// Attention's work depends on the lengths of the sequences, which neither its name nor its grid shows.
const ATTENTION: [&str; 5] = ["attention", "attn", "flash", "fmha", "sdpa"];
/// No kernel's vote weighs more than this share of the time, since its work may depend on its data too. A GEMM whose
/// shape was recorded has its full weight: a low clock slows it, and hardly slows the kernels that wait for memory.
const MOST_WEIGHT: f64 = 0.1;
/// The launches that are compared must make up this share of the rank's time outside attention.
const LEAST_COMPARED: f64 = 0.1;
/// Communication slows the kernels beside it, and a rank that waits has more of it. So a launch is left out if its
/// overlapped share is this much larger than the median launch's.
const MORE_OVERLAP: f32 = 0.25;

/// One kernel's launches on one rank, and the median launches that they are set against.
#[derive(Clone, Copy, Default)]
struct Vote {
    seconds: f64,
    usual_seconds: f64,
    blocks: f64,
    usual_blocks: f64,
    has_shape: bool,
}

impl Vote {
    /// How much larger its grids are, if at all.
    fn size(&self) -> f64 {
        (self.blocks / self.usual_blocks.max(1.0)).max(1.0)
    }
}

/// For each activity, whether its name and its grid fix its work.
pub fn comparable(job: &Job) -> Vec<bool> {
    let names = job.activities.iter().map(|activity| activity.name.to_lowercase());
    names.map(|name| !ATTENTION.iter().any(|word| name.contains(word))).collect()
}

/// A slowdown for each of a step's ranks. It is 1 where too little can be compared.
pub fn in_step(job: &Job, members: &[&Step], comparable: &[bool]) -> Vec<f64> {
    let mut kernels = Vec::new();
    let mut seconds = vec![0.0; members.len()];
    for (member, step) in members.iter().enumerate() {
        let events = job.compute(&step.events).filter(|event| comparable[event.activity as usize]);
        for (activity, launches) in events.into_group_map_by(|event| event.activity) {
            seconds[member] += launches.iter().map(|launch| launch.seconds()).sum::<f64>();
            kernels.push(((activity, launches.len()), (member, launches)));
        }
    }
    let mut votes = vec![Vec::new(); members.len()];
    for ((_, count), peers) in
        kernels.into_iter().into_group_map().into_iter().filter(|(_, peers)| peers.len() > 1)
    {
        let median_launch = |place: usize| {
            let mut launches: Vec<&Event> = peers.iter().map(|(_, launches)| launches[place]).collect();
            *launches
                .select_nth_unstable_by((peers.len() - 1) / 2, |a, b| a.seconds().total_cmp(&b.seconds()))
                .1
        };
        let usual = (0..count).map(median_launch).collect_vec();
        for (member, launches) in &peers {
            let mut vote =
                Vote { has_shape: launches.iter().all(|launch| launch.flop > 0.0), ..Vote::default() };
            for (own, usual) in launches.iter().zip(&usual) {
                vote.blocks += f64::from(own.blocks);
                vote.usual_blocks += f64::from(usual.blocks);
                if own.flop == usual.flop && own.overlapped <= usual.overlapped + MORE_OVERLAP {
                    vote.seconds += own.seconds();
                    vote.usual_seconds += usual.seconds();
                }
            }
            votes[*member].push(vote);
        }
    }
    votes.iter().zip(seconds).map(|(votes, seconds)| count(votes, seconds)).collect()
}

/// The weighted median of the kernels' slowdowns. `seconds` is the time of all that could have voted.
fn count(votes: &[Vote], seconds: f64) -> f64 {
    let timed = votes.iter().filter(|vote| vote.usual_seconds > 0.0).collect_vec();
    if timed.iter().map(|vote| vote.seconds).sum::<f64>() <= LEAST_COMPARED * seconds {
        return 1.0;
    }
    // A larger batch shows in the grids of many kernels, but not in a persistent GEMM's. It is discounted from them all.
    let sizes = sorted(&votes.iter().map(Vote::size).collect_vec());
    let batch = sizes[3 * (sizes.len() - 1) / 4];
    let total: f64 = timed.iter().map(|vote| vote.usual_seconds).sum();
    let weighed = timed.iter().map(|vote| {
        let slowdown = vote.seconds / vote.usual_seconds;
        let share = vote.usual_seconds / total;
        if vote.has_shape {
            (slowdown, share)
        } else {
            (slowdown / vote.size().max(batch), share.min(MOST_WEIGHT))
        }
    });
    let weighed = weighed.sorted_by(|a, b| a.0.total_cmp(&b.0)).collect_vec();
    let mut rest = weighed.iter().map(|(_, weight)| weight).sum::<f64>() / 2.0;
    for (slowdown, weight) in weighed {
        rest -= weight;
        if rest <= 0.0 {
            return slowdown;
        }
    }
    1.0
}
