//! What emulated peers send, and what this rank must then hold and have sent them.
//!
//! They send the true shards of an input. For anything that they would have computed, they send seeded noise of the
//! same magnitude, so every copy and every sum is still checked.
//!
//! Every emulated step computes the same values, so a copy at the wrong time would find the right ones from the step
//! before. Both ends of each copy are therefore overwritten with other noise before a step that is checked.

use super::{
    data::{Expected, Input, StepData},
    graph::{Graph, TensorCollective},
    messages::Mailboxes,
    reference::Reference,
    sharding::{Form, Shard, Tensor},
};
use crate::reference::{Formula, Fp8Format, Random};

const SENT: Tensor = Tensor::named("what a peer was sent");

/// Adds the peers' side of one of a collective's tensors to `data`, with the results that follow from it.
pub fn add_peers(
    data: &mut StepData,
    graph: &Graph,
    reference: &Reference,
    collective: &TensorCollective,
    tensor: Tensor,
) {
    let ranks = collective.members.ranks;
    let rounds = collective.rounds;
    let dtype = collective.data.dtype;
    let whole = reference.formula(tensor);
    let input = reference.random(tensor);
    let amplitude =
        Fp8Format::of(dtype).map_or(whole.rms() * 3_f64.sqrt(), |fp8| f64::from(fp8.largest()) / 3.0);
    let noise = |buffer: usize, peer: usize| Random { amplitude, ..Random::new(buffer as u64, peer as u64) };
    // An input that is gathered twice is the same both times, in fp8 too.
    let seeded = reference.random(tensor.in_form(Form::Values)).filter(|_| dtype.is_fp8());
    let gathered_input = input.or(seeded.map(|random| Random { amplitude, ..random }));
    for round in 0..rounds {
        let mut own =
            Expected { shard: graph.block_of(collective, tensor, round, 0), formula: whole.clone() };
        for phase in &collective.copy_phases {
            let Some(Mailboxes { outbox, inbox }) = phase.mailboxes else { continue };
            let mut summands = vec![own.formula.clone()];
            for peer in 1..ranks {
                let theirs = graph.block_of(collective, tensor, round, peer);
                let (sent, received) = if phase.is_scatter() {
                    let values = noise(inbox, peer);
                    summands.push(Formula::input(values, dtype));
                    (
                        Expected { shard: theirs, formula: whole.clone() },
                        Input { shard: own.shard.clone(), values },
                    )
                } else {
                    let values = gathered_input.unwrap_or(noise(inbox, peer));
                    data.results
                        .push(Expected { shard: theirs.clone(), formula: Formula::input(values, dtype) });
                    (own.clone(), Input { shard: theirs, values })
                };
                let block = collective.round(round).block(peer, ranks);
                let in_outbox =
                    Shard { tensor: SENT, ..collective.moved(&sent.shard, &block.inside(outbox)) };
                data.results.push(Expected { shard: in_outbox, formula: sent.formula });
                data.constant.push(Input {
                    shard: collective.moved(&received.shard, &block.inside(inbox)),
                    ..received
                });

                // Whatever reads the destination before the copy has arrived finds noise.
                let landing = block.inside(phase.landing.unwrap_or(block.buffer));
                data.fresh.push(Input {
                    shard: collective.moved(&received.shard, &landing),
                    values: noise(outbox, peer),
                });
                // A copy that leaves before its source is computed sends noise. A gather has one source for all peers.
                if input.is_none() && (phase.is_scatter() || peer == 1) {
                    data.fresh.push(Input { shard: sent.shard, values: noise(outbox, 0) });
                }
            }
            own.formula = Formula::sum(summands);
        }
        data.results.push(own);
    }
}
