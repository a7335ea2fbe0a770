//! A layer on one rank before it is ordered: its buffers, its stages, and where its tensors are stored.

use super::{
    Buffer, Compute, Location, Slice, StepConfig,
    config::Members,
    messages::CopyPhase,
    sharding::{Shard, Sharding, Tensor},
};
use crate::types::{Collective, Dtype, Layer, Phase};

/// One kernel, with the collectives around it.
///
/// An overlap may run a stage that has `before` or `after` in blocks of tokens, so its rows must be independent.
pub struct Stage {
    pub name: String,
    pub phase: Phase,
    pub compute: Compute,
    /// Gathers the rows that it reads.
    pub before: Option<TensorCollective>,
    /// Gathers what only a later stage reads.
    pub prefetch: Option<TensorCollective>,
    /// Gathers or reduces what it writes.
    pub after: Option<TensorCollective>,
    /// Sums gradients of parameters that several ranks hold, or gathers the maxima that it finds. It is never split.
    pub shared: Option<TensorCollective>,
    /// With sequence parallelism it runs on the rank's own tokens only.
    pub on_own_tokens: bool,
    /// Too little work follows to hide `after`, so that should begin while the stage still runs.
    pub is_urgent: bool,
}

impl Stage {
    pub fn new(name: &str, phase: Phase, compute: Compute) -> Self {
        Self {
            name: name.to_owned(),
            phase,
            compute,
            before: None,
            prefetch: None,
            after: None,
            shared: None,
            on_own_tokens: false,
            is_urgent: phase == Phase::Forward,
        }
    }
}

/// What the ranks' blocks of a collective's buffer differ in.
pub enum Split {
    Tokens,
    /// Each block has all tokens of its round, so the buffer holds shard after shard.
    Features,
    /// The rows of one or more gradients, which are stored as given. There is one round.
    Gradients(Vec<Shard>),
    /// Each block is one rank's maximum. There is one round.
    Maxima,
}

/// A collective on a whole buffer, whose rows are one block per rank for each round.
pub struct TensorCollective {
    pub op: Collective,
    pub tensor: Tensor,
    pub data: Slice,
    pub split: Split,
    pub members: Members,
    pub rounds: usize,
    /// Empty where a library runs it.
    pub copy_phases: Vec<CopyPhase>,
}

impl TensorCollective {
    pub fn name(&self) -> String {
        format!("{} {}", self.op, self.tensor)
    }

    /// The rows of one round.
    pub fn round(&self, round: usize) -> Slice {
        self.data.block(round, self.rounds)
    }

    /// The tensors that it moves.
    pub fn tensors(&self) -> Vec<Tensor> {
        match &self.split {
            Split::Gradients(gradients) => gradients.iter().map(|gradient| gradient.tensor).collect(),
            Split::Tokens | Split::Features | Split::Maxima => vec![self.tensor],
        }
    }

    /// A shard that lies in one of its blocks, at the same place in another `block`.
    pub fn moved(&self, shard: &Shard, block: &Slice) -> Shard {
        let Slice { rows, cols, .. } = &shard.slice;
        let top = (rows.start - self.data.rows.start) % block.rows.len();
        Shard { slice: block.rows(top..top + rows.len()).cols(cols.clone()), ..shard.clone() }
    }
}

/// A buffer of gradients, which is one all-reduce.
pub struct Bucket {
    pub name: Tensor,
    /// All its rows, the roll call's included.
    pub data: Slice,
    pub roll_call: Slice,
}

pub struct Graph {
    /// The layer with only this replica's tokens.
    pub layer: Layer,
    /// Where those start in the whole batch.
    pub first_token: usize,
    pub config: StepConfig,
    pub sharding: Sharding,
    pub buffers: Vec<Buffer>,
    pub stages: Vec<Stage>,
    /// Inputs that stay the same from step to step.
    pub weights: Vec<Shard>,
    /// Inputs that change from step to step.
    pub inputs: Vec<Shard>,
    /// The results to check, besides those of collectives.
    pub results: Vec<Shard>,
    /// The results that the formulas of later ones read back.
    pub stored: Vec<Shard>,
    /// The gradients that replicas all-reduce. A lone replica has none.
    pub buckets: Vec<Bucket>,
}

impl Graph {
    pub fn empty(layer: &Layer, config: StepConfig) -> Self {
        let own = layer.tokens_of(config.replica, config.replicas);
        Self {
            layer: Layer { tokens: own.len(), ..*layer },
            first_token: own.start,
            config,
            sharding: Sharding::new(layer, config),
            buffers: Vec::new(),
            stages: Vec::new(),
            weights: Vec::new(),
            inputs: Vec::new(),
            results: Vec::new(),
            stored: Vec::new(),
            buckets: Vec::new(),
        }
    }

    /// Adds a buffer of the layer's wide type on the device.
    pub fn matrix(&mut self, rows: usize, cols: usize) -> Slice {
        self.typed_matrix(rows, cols, self.config.wide)
    }

    /// Adds a buffer on the device, and returns all of it.
    pub fn typed_matrix(&mut self, rows: usize, cols: usize, dtype: Dtype) -> Slice {
        self.buffers.push(Buffer { rows, cols, dtype, location: Location::Device });
        Slice { buffer: self.buffers.len() - 1, dtype, rows: 0..rows, cols: 0..cols }
    }

    /// Adds a buffer of the layer's wide type with one row per token.
    pub fn per_token(&mut self, cols: usize) -> Slice {
        self.matrix(self.sharding.tokens, cols)
    }

    pub fn is_sequence_parallel(&self) -> bool {
        self.layer.sequence_parallel && self.config.ranks > 1
    }

    pub fn collective(&self, op: Collective, tensor: Tensor, data: &Slice, split: Split) -> TensorCollective {
        let members = self.config.everyone();
        TensorCollective {
            op,
            tensor,
            data: data.clone(),
            split,
            members,
            rounds: self.config.rounds,
            copy_phases: Vec::new(),
        }
    }

    /// Turns every collective into copies. Their buffers come last, so that all overlaps have the others in common.
    pub fn add_copy_phases(&mut self) {
        let buffers = &mut self.buffers;
        for stage in &mut self.stages {
            let all = [&mut stage.before, &mut stage.prefetch, &mut stage.after, &mut stage.shared];
            for collective in all.into_iter().flatten() {
                let data = buffers[collective.data.buffer];
                collective.copy_phases = CopyPhase::all_of(collective.op, self.config, data, |buffer| {
                    buffers.push(buffer);
                    buffers.len() - 1
                });
            }
        }
    }

    /// The all-reduce of `gradients`, which lie in `data`, over so many neighbouring `ranks`. One rank needs none.
    pub fn summed_gradients(
        &mut self,
        name: Tensor,
        data: &Slice,
        gradients: Vec<Shard>,
        ranks: usize,
    ) -> Option<TensorCollective> {
        if ranks == 1 {
            self.results.extend(gradients);
            return None;
        }
        let all_reduce = self.collective(Collective::AllReduce, name, data, Split::Gradients(gradients));
        Some(TensorCollective { members: self.config.neighbours(ranks), rounds: 1, ..all_reduce })
    }

    pub fn collectives(&self) -> impl Iterator<Item = &TensorCollective> {
        let all = self.stages.iter();
        all.flat_map(|stage| [&stage.before, &stage.prefetch, &stage.after, &stage.shared]).flatten()
    }

    /// What the block of `rank` in one `round` holds of `tensor` once the collective has ended.
    pub fn block_of(
        &self,
        collective: &TensorCollective,
        tensor: Tensor,
        round: usize,
        rank: usize,
    ) -> Shard {
        let TensorCollective { data, split, members, rounds, .. } = collective;
        let block = || collective.round(round).block(rank, members.ranks);
        match split {
            Split::Tokens => self.token_block(tensor, data, round, rank),
            Split::Features => {
                self.sharding.activations(tensor, &block(), round * self.sharding.tokens / rounds, rank)
            }
            Split::Gradients(gradients) => {
                let whole = gradients.iter().find(|gradient| gradient.tensor == tensor);
                whole.expect("one of the collective's tensors").within(&block())
            }
            Split::Maxima => Shard::at(tensor, &block(), rank, 0),
        }
    }

    /// Only a library's all-reduce can have blocks of unequal size, and there they serve only the check.
    fn token_block(&self, tensor: Tensor, data: &Slice, round: usize, rank: usize) -> Shard {
        let index = round * self.config.ranks + rank;
        let start = |index: usize| index * self.sharding.tokens / (self.config.rounds * self.config.ranks);
        self.sharding.token_rows(tensor, &data.rows(start(index)..start(index + 1)), start(index))
    }

    /// The tokens that this rank has outside the layer: all of them, or with sequence parallelism its blocks.
    pub fn own_tokens(&self, tensor: Tensor, data: &Slice) -> Vec<Shard> {
        if !self.is_sequence_parallel() {
            return vec![self.sharding.token_rows(tensor, data, 0)];
        }
        (0..self.config.rounds).map(|round| self.token_block(tensor, data, round, self.config.rank)).collect()
    }

    /// A slice with all tokens and this rank's features.
    pub fn own_features(&self, tensor: Tensor, data: &Slice) -> Shard {
        self.sharding.activations(tensor, data, 0, self.config.rank)
    }

    /// Declares an input of which every rank needs all tokens. Returns its all-gather, if the ranks divide them.
    pub fn replicated_input(&mut self, tensor: Tensor, data: &Slice) -> Option<TensorCollective> {
        self.inputs.extend(self.own_tokens(tensor, data));
        self.is_sequence_parallel()
            .then(|| self.collective(Collective::AllGather, tensor, data, Split::Tokens))
    }

    /// Declares the copy of an input that the backward pass reads. Returns its all-gather, if the ranks divide it.
    pub fn regathered_input(&mut self, tensor: Tensor, saved: &Slice) -> Option<TensorCollective> {
        if self.is_sequence_parallel() { self.replicated_input(tensor, saved) } else { None }
    }

    /// Declares a result that is a sum over the ranks. Returns its reduction, unless there is only one rank.
    pub fn reduced_result(&mut self, tensor: Tensor, data: &Slice) -> Option<TensorCollective> {
        if self.config.ranks == 1 {
            self.results.extend(self.own_tokens(tensor, data));
            return None;
        }
        let op = if self.is_sequence_parallel() { Collective::ReduceScatter } else { Collective::AllReduce };
        Some(self.collective(op, tensor, data, Split::Tokens))
    }
}
