//! All ranks' schedules in one process, in any order that their dependencies allow.

mod block;
mod fp8;
mod replicas;

use clap::ValueEnum;
use itertools::{Itertools, iproduct};
use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use self::block::Unsharded;
use super::*;
use crate::{
    device::{Device, Matrix, Work, cpu::Cpu},
    layer::{
        Action, Communication, GroupPosition, Message, Operation, OverlapChoice, RankStep, Schedule,
        StepConfig, Team,
    },
    reference::mix,
    report::DeviceInfo,
    types::{Activation, Collective, DeviceKind, Dtype, Kernel, Layer, LayerKind, Overlap},
};

/// The block has tests of its own.
const KINDS: [LayerKind; 3] = [LayerKind::Column, LayerKind::Row, LayerKind::Mlp];
const OVERLAPS: [Overlap; 4] = [Overlap::None, Overlap::Backward, Overlap::Chunked, Overlap::Fused];
/// Two, so that a rank that is ahead can disturb one that is not, and one step leaves its values for the next.
const STEPS: usize = 2;

#[derive(Clone, Copy, Debug)]
struct Job {
    layer: Layer,
    /// Of each replica.
    ranks: usize,
    replicas: usize,
    overlap: Overlap,
    chunks: usize,
    emulated: bool,
}

impl Job {
    fn steps(&self) -> Vec<RankStep> {
        self.steps_on(DeviceKind::Cpu)
    }

    fn steps_on(&self, device: DeviceKind) -> Vec<RankStep> {
        let Self { layer, ranks, replicas, overlap, chunks, emulated } = *self;
        let choice = OverlapChoice { overlap, chunks: Some(chunks), comm_sms: None };
        let step = |rank| {
            layer.step(
                StepConfig::new(
                    &layer,
                    device,
                    GroupPosition { rank, width: ranks, replicas, emulated },
                    choice,
                ),
                1,
            )
        };
        (0..if emulated { 1 } else { ranks * replicas }).map(step).collect()
    }
}

/// A rule that the ranks are to break.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sabotage {
    None,
    /// Rank 0's later operation does not wait for its earlier one. This happens only in the last step, since a real
    /// run checks a step that follows others.
    Dependency {
        earlier: usize,
        later: usize,
    },
    /// Puts do not wait for their clear-to-send.
    ClearToSend,
}

fn clears(action: &Action, sent: Message) -> bool {
    matches!(action, Action::Communication(Communication::ClearToSend { message, .. }) if *message == sent)
}

fn puts(action: &Action, sent: Message) -> bool {
    matches!(action, Action::Communication(Communication::Put { message, .. }) if *message == sent)
}

/// An operation of another rank that must come first.
struct Counterpart {
    rank: usize,
    index: usize,
}

/// The clear-to-send of a put, or the put of a wait.
fn counterpart(steps: &[RankStep], rank: usize, action: &Action) -> Option<Counterpart> {
    let find = |message: &Message, is_it: fn(&Action, Message) -> bool| {
        let theirs = Message { id: message.id, peer: steps[rank].rank };
        let peer = rank - steps[rank].rank + message.peer;
        let index = steps[peer].schedule.operations.iter().position(|op| is_it(&op.action, theirs));
        Some(Counterpart { rank: peer, index: index.unwrap() })
    };
    match action.communication()? {
        Communication::Put { message, .. } => find(message, clears),
        Communication::Wait { message, .. } => find(message, puts),
        _ => None,
    }
}

struct Rank<'a> {
    buffers: StepBuffers<'a>,
    operations: &'a [Operation],
    dependencies: Vec<Vec<usize>>,
    counterparts: Vec<Option<Counterpart>>,
    step: usize,
    done: Vec<bool>,
}

impl Rank<'_> {
    fn has_run(&self, step: usize, index: usize) -> bool {
        self.step > step || (self.step == step && self.done[index])
    }

    /// The blocks of a joined GEMM may end in any order.
    fn may_start(&self, index: usize) -> bool {
        let own = &self.operations[index];
        let launch = self.operations[..=index].iter().rposition(|op| !op.joined).unwrap();
        let ordered = |op: &Operation| op.queue == own.queue || op.phase < own.phase;
        // From the back, an operation that holds this one up is found soonest.
        let mut earlier = self.operations[..launch].iter().zip(&self.done[..launch]).rev();
        self.step < STEPS
            && !self.done[index]
            && self.dependencies[index].iter().all(|&earlier| self.done[earlier])
            && earlier.all(|(op, &done)| done || !ordered(op))
    }
}

/// The ranks of a collective, among `all` of a group.
fn members(Team { neighbours, replicas }: Team, rank: usize, all: usize) -> Vec<usize> {
    let width = all / replicas;
    let first = rank % width / neighbours * neighbours;
    iproduct!(0..replicas, first..first + neighbours).map(|(replica, own)| replica * width + own).collect()
}

fn may_run(ranks: &[Rank], rank: usize, index: usize, sabotage: Sabotage) -> bool {
    let own = &ranks[rank];
    let action = &own.operations[index].action;
    own.may_start(index)
        && match &own.counterparts[index] {
            Some(_) if action.is_put() && sabotage == Sabotage::ClearToSend => true,
            Some(first) => ranks[first.rank].has_run(own.step, first.index),
            None => {
                let mut members = action.team().into_iter().flat_map(|team| members(team, rank, ranks.len()));
                members.all(|member| ranks[member].step == own.step && ranks[member].may_start(index))
            }
        }
}

fn run(device: &dyn Device, ranks: &mut [Rank], rank: usize, index: usize) {
    let copy = |from: Matrix, to: Matrix| device.run(&Work::Copy { from, to }).unwrap();
    let view = |rank: usize, slice: &_| ranks[rank].buffers.view(slice);
    match &ranks[rank].operations[index].action {
        Action::Compute(compute) | Action::Communication(Communication::Reduce(compute)) => {
            device.run(&ranks[rank].buffers.work(compute, 0)).unwrap();
        }
        Action::Communication(Communication::Put { message, copy: put }) => {
            copy(view(rank, &put.from), view(rank - ranks[rank].buffers.step.rank + message.peer, &put.to));
        }
        Action::Communication(Communication::Emulated { outgoing, incoming }) => {
            [outgoing, incoming].iter().for_each(|one| copy(view(rank, &one.from), view(rank, &one.to)));
        }
        Action::Communication(Communication::ClearToSend { .. } | Communication::Wait { .. }) => {}
        Action::Communication(Communication::Collective { op, data, among }) => {
            let members = members(*among, rank, ranks.len());
            let count = members.len();
            let blocks = if *op == Collective::AllReduce { 1 } else { count };
            for owner in 0..blocks {
                let block = |member: usize| view(members[member], &data.block(owner, blocks));
                let others = || (0..count).filter(|&other| other != owner).map(block);
                if op.sums() {
                    device.run(&Work::Sum { parts: others().collect(), target: block(owner) }).unwrap();
                }
                if *op != Collective::ReduceScatter {
                    others().for_each(|theirs| copy(block(owner), theirs));
                }
            }
            return members.iter().for_each(|&member| ranks[member].done[index] = true);
        }
    }
    ranks[rank].done[index] = true;
}

fn one_core() -> Cpu {
    Cpu::new(DeviceInfo::named(DeviceKind::Cpu, "test".into()), 1, &|_| {}).unwrap()
}

/// Runs whichever possible operation has the highest priority, until all are done. Says whether each
/// rank's results were right after each step.
fn is_right(job: Job, sabotage: Sabotage, mut priority: impl FnMut(usize, usize) -> u64) -> bool {
    let device = &one_core();
    // Ranks can check the sums of a block or of replicas only together, and here they are not in step.
    // In fp8 the ranks' own shards have their own scales, so no run on one rank gives the same.
    let is_comparable = !job.emulated && !job.layer.dtype.is_fp8();
    let has_sums = job.layer.block.is_some() || job.replicas > 1;
    let unsharded = (is_comparable && has_sums).then(|| Unsharded::of(device, job.layer));
    let steps = job.steps();
    let arenas =
        steps.iter().map(|own| Arena::new(device, Footprint::of([&own.schedule])).unwrap()).collect_vec();
    let ranks = steps.iter().zip(&arenas).enumerate().map(|(rank, (own, arena))| {
        let buffers =
            StepBuffers::new(StepContext { device, arena, kernel: Kernel::Naive, fault: None }, own).unwrap();
        buffers.load().unwrap();
        let operations = &own.schedule.operations;
        Rank {
            buffers,
            operations,
            dependencies: own.schedule.dependencies(),
            counterparts: operations.iter().map(|op| counterpart(&steps, rank, &op.action)).collect(),
            step: 0,
            done: vec![false; operations.len()],
        }
    });
    let mut ranks = ranks.collect_vec();
    while ranks.iter().any(|rank| rank.step < STEPS) {
        if let Sabotage::Dependency { earlier, later } = sabotage
            && ranks[0].step == STEPS - 1
        {
            ranks[0].dependencies[later].retain(|&needed| needed != earlier);
        }
        let all = ranks.iter().enumerate().flat_map(|(rank, own)| iproduct!([rank], 0..own.done.len()));
        let possible = all.filter(|&(rank, index)| may_run(&ranks, rank, index, sabotage));
        let (rank, index) = possible.max_by_key(|&(rank, index)| priority(rank, index)).expect("a deadlock");
        run(device, &mut ranks, rank, index);
        for rank in ranks.iter_mut().filter(|rank| rank.done.iter().all(|&done| done)) {
            let limit = |dtype| match dtype {
                Dtype::Fp64 => 1e-12,
                _ if job.layer.dtype.is_fp8() => 1e-5,
                _ => 1e-6,
            };
            let differs = |unsharded: &Unsharded| !unsharded.matches(&rank.buffers, rank.step, job);
            if !rank.buffers.verify(limit).unwrap().passed() || unsharded.as_ref().is_some_and(differs) {
                return false;
            }
            rank.buffers.refresh().unwrap();
            rank.done.fill(false);
            rank.step += 1;
        }
    }
    true
}

fn layer(kind: LayerKind, sequence_parallel: bool) -> Layer {
    Layer {
        kind,
        tokens: 12,
        hidden: 5,
        ffn: 7,
        dtype: Dtype::Fp64,
        activation: Activation::Swiglu,
        sequence_parallel,
        block: None,
    }
}

fn jobs(ranks: usize, emulated: bool) -> impl Iterator<Item = Job> {
    iproduct!(&KINDS, [false, true], OVERLAPS).map(move |(&kind, sequence_parallel, overlap)| Job {
        layer: layer(kind, sequence_parallel),

        ranks,
        replicas: 1,
        overlap,
        chunks: 2,
        emulated,
    })
}

fn at_random(mut state: u64) -> impl FnMut(usize, usize) -> u64 {
    move |_, _| {
        state = mix(state, 0);
        state
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_legal_order_gives_the_unsharded_result(
        (kind, activation, sequence_parallel) in (select(&KINDS), select(Activation::value_variants()), any::<bool>()),
        (tokens, hidden, ffn) in (1..20_usize, 1..9_usize, 1..14_usize),
        (ranks, chunks, emulated) in (1..6_usize, 1..4_usize, prop::bool::weighted(0.25)),
        (overlap, seed) in (select(&OVERLAPS), any::<u64>()),
    ) {
        let layer = Layer { tokens, hidden, ffn, activation, ..layer(kind, sequence_parallel) };
        let job = Job { layer,  ranks, replicas: 1, overlap, chunks, emulated };
        prop_assert!(is_right(job, Sabotage::None, at_random(seed)));
    }
}

/// A device may merge all queues into one.
#[test]
fn the_lists_run_strictly_in_order() {
    jobs(3, false).chain(jobs(3, true)).for_each(assert_runs_in_order);
}

fn assert_runs_in_order(job: Job) {
    let steps = job.steps();
    for (rank, step) in steps.iter().enumerate() {
        for (index, operation) in step.schedule.operations.iter().enumerate() {
            let first = counterpart(&steps, rank, &operation.action);
            assert!(first.is_none_or(|first| first.index < index), "{job:?}: {operation:?}");
        }
    }
    assert!(is_right(job, Sabotage::None, |_, index| u64::MAX - index as u64), "{job:?}");
}

/// The operations that `later` follows, if it does not wait for `left_out` itself.
fn followed(schedule: &Schedule, later: usize, left_out: usize) -> Vec<usize> {
    let all = &schedule.operations;
    let dependencies = schedule.dependencies();
    let mut found = vec![later];
    for index in (0..=later).rev() {
        if found.contains(&index) {
            let launch = all[..=index].iter().rposition(|op| !op.joined).unwrap();
            found.extend((0..launch).filter(|&earlier| all[earlier].queue == all[index].queue));
            found
                .extend(dependencies[index].iter().filter(|&&earlier| index != later || earlier != left_out));
        }
    }
    found
}

/// The index of the wait with the same message id as the put at `put`.
fn matching_wait(schedule: &Schedule, put: usize) -> Option<usize> {
    let Communication::Put { message: sent, .. } = schedule.operations[put].action.communication()? else {
        return None;
    };
    schedule.operations.iter().position(
        |op| matches!(op.action.communication(), Some(Communication::Wait { message, .. }) if message.id == sent.id),
    )
}

/// Removes each dependency on data in turn, which must make a result wrong. Returns how many there were.
fn remove_each_dependency(job: Job) -> usize {
    let schedule = &job.steps()[0].schedule;
    let mut tried = 0;
    for (later, dependencies) in schedule.dependencies().into_iter().enumerate() {
        for earlier in dependencies {
            let reads = schedule.operations[later].action.accesses().reads;
            let writes = schedule.operations[earlier].action.accesses().writes;
            let feeds = iproduct!(reads, writes).any(|(read, written)| read.overlaps(written));
            let needed = followed(schedule, later, earlier);
            if !feeds || needed.contains(&earlier) {
                continue;
            }
            // `later` runs as soon as it can. `earlier` is put off, and so is the peer's put if it is a wait.
            let eager = |rank, index| match rank {
                _ if index == earlier => 0,
                0 => 1 + 2 * u64::from(needed.contains(&index)),
                _ => matching_wait(schedule, index).map_or(2, |wait| 1 + u64::from(needed.contains(&wait))),
            };
            assert!(
                !is_right(job, Sabotage::Dependency { earlier, later }, eager),
                "{job:?}: {later} after {earlier}"
            );
            tried += 1;
        }
    }
    tried
}

#[test]
fn every_removed_dependency_on_data_is_found() {
    let tried: usize = jobs(2, false).map(remove_each_dependency).sum();
    assert!(tried > 50, "{tried}");
}

#[test]
fn an_emulated_copy_that_leaves_or_is_read_too_early_is_found() {
    let tried: usize = jobs(2, true).chain(jobs(3, true)).map(remove_each_dependency).sum();
    assert!(tried > 100, "{tried}");
}

#[test]
fn a_put_without_its_clear_to_send_is_found() {
    let job = Job {
        layer: layer(LayerKind::Column, false),

        ranks: 2,
        replicas: 1,
        overlap: Overlap::Fused,
        chunks: 1,
        emulated: false,
    };
    let rank_one_first = |rank, _| rank as u64;
    assert!(is_right(job, Sabotage::None, rank_one_first));
    assert!(!is_right(job, Sabotage::ClearToSend, rank_one_first));
}
