//! Timing a layer: the candidates of `best` briefly, then one overlap beside its baselines.

use std::{collections::BTreeMap, rc::Rc};

use anyhow::Result;
use itertools::Itertools;

use super::{
    execute::{Arena, Connections, Footprint, Step, StepBuffers, StepContext},
    figures::{ScheduleTimes, StepTimes},
};
use crate::{
    bench::{
        Experiment,
        harness::{
            Measured, RankGroups, Session,
            check::{Checked, compounded_limit, gemm_limit},
            measure::{Measurable, Sampling, is_cache_resident, measure},
        },
    },
    cluster::comm::Peers,
    device::Queue,
    error::{Skip, Skipped, catch_skipped},
    layer::{LayerRun, Location, OverlapChoice, RankStep, Schedule, Team},
    profiling::span,
    reference::FAST_SUM_ERROR,
    report::{DroppedCandidate, Label, Resolved, Trial},
    statistics::median,
    types::{DeviceKind, Dtype, Layer, Overlap, Regime, Transport},
};

/// Times the overlaps of one case, all in one arena.
struct LayerTimer<'a> {
    run: &'a LayerRun,
    session: &'a Session<'a>,
    groups: &'a Rc<RankGroups>,
    context: StepContext<'a>,
    /// `None` where no candidate needs peers. An error is the reason why they cannot be reached.
    peers: &'a Result<Option<Peers>, Skipped>,
}

/// The overlap to measure, and what became of the candidates.
struct Selection {
    choice: OverlapChoice,
    trials: Vec<Trial>,
    dropped: Vec<DroppedCandidate>,
}

impl LayerRun {
    pub(super) fn measure<'a>(
        &self,
        session: &Session,
        groups: &'a Rc<RankGroups>,
    ) -> Result<Measured<'a, StepTimes>> {
        let device = session.device();
        let schedules = self.candidate_schedules();
        let footprint = Footprint::of(&schedules);
        groups.active.agree_to_run(session.require_memory(DeviceKind::Cpu, footprint.host))?;
        let arena = groups.active.agree_to_run(Arena::new(device, footprint))?;

        let messages = schedules.iter().map(Schedule::messages).max().filter(|&messages| messages > 0);
        let replica = groups.parts(Team::in_one_replica(self.width.min(groups.own.size())));
        let connect = |messages| {
            let memory = arena.memory(Location::Device);
            Peers::connect(&session.devices.measured, [&groups.active, &replica.own], memory, messages)
        };
        let peers = catch_skipped(messages.map(connect).transpose())?;
        let context = StepContext { device, arena: &arena, kernel: self.kernel, fault: session.fault() };
        let timer = LayerTimer { run: self, session, groups, context, peers: &peers };
        let measured = catch_skipped(timer.select().and_then(|selection| timer.measure(selection)))?;
        peers.into_iter().flatten().for_each(|peers| peers.close(&replica.own));
        let Measured { timing, checked, resolved, cache_resident, extra, .. } = measured?;
        Ok(Measured { group: Some(&groups.own), timing, checked, resolved, cache_resident, extra })
    }
}

impl<'a> LayerTimer<'a> {
    /// Fails with `Skipped` if the overlap needs peers that cannot be reached.
    fn rank_step(&self, choice: OverlapChoice) -> Result<RankStep> {
        let config = self.run.config(choice, self.groups.own.rank());
        let step = self.run.whole_layer().step(config, self.session.settings.seed);
        match self.peers {
            Err(skipped) if step.schedule.messages() > 0 => Err(skipped.clone().into()),
            _ => Ok(step),
        }
    }

    fn prepare<'b>(
        &self,
        schedule: &Schedule,
        buffers: &'b StepBuffers<'b>,
        choice: OverlapChoice,
    ) -> Result<Step<'b>>
    where
        'a: 'b,
    {
        let Self { run, session, groups, .. } = self;
        let reserved_sms = run.comm_sms(choice).unwrap_or(0);
        // Every rank's list has the same collectives in the same order, so all connect in that order.
        let mut communicators = BTreeMap::new();
        for operation in &schedule.operations {
            let Some(team) = operation.action.team() else { continue };
            let sms = if Queue(operation.queue) == Queue::MAIN { 0 } else { reserved_sms };
            communicators.insert((team, operation.queue), groups.parts(team).communicator(run.comm, sms)?);
        }
        let connections = Connections {
            communicators,
            is_shared: run.ranks() > 1,
            reserved_sms,
            peers: self.peers.iter().flatten().next(),
            shares_gpu: session.labels.contains(&Label::SharedGpu),
            timeout: session.wait_timeout(),
        };
        // A layer has many GEMMs, and tuning each under sustained load would be slow and mostly noise.
        Step::new(schedule, buffers, connections, &session.tuner(groups, Regime::Burst))
    }

    /// The candidate whose slowest rank is fastest. The case is skipped only if none can run.
    fn select(&self) -> Result<Selection> {
        let candidates = self.run.candidates();
        let mut selection = Selection { choice: candidates[0], trials: Vec::new(), dropped: Vec::new() };
        if candidates.len() == 1 {
            return Ok(selection);
        }
        for &choice in candidates {
            match catch_skipped(self.try_out(choice))? {
                Ok(seconds) => {
                    tracing::debug!("  {:.3} ms: {choice:?}", 1e3 * seconds);
                    if selection.trials.iter().all(|trial| seconds < trial.seconds) {
                        selection.choice = choice;
                    }
                    let OverlapChoice { overlap, chunks, comm_sms } = choice;
                    selection.trials.push(Trial { overlap, chunks, comm_sms, seconds });
                }
                Err(skipped) => selection.dropped.push(choice.dropped(skipped.reason)),
            }
        }
        if selection.trials.is_empty() {
            return Err(Skipped::from(selection.dropped.swap_remove(0).reason).into());
        }
        Ok(selection)
    }

    /// The seconds of a step on the slowest rank, from a few samples.
    fn try_out(&self, choice: OverlapChoice) -> Result<f64> {
        let _span = span!(WarmUp, "try {}", choice.overlap);
        let active = &self.groups.active;
        let usual = Sampling { reported: false, ..self.session.sampling(self.run.regime) };
        let sampling = match self.run.regime {
            Regime::Sustained => usual.one_sample(),
            Regime::Burst => Sampling { samples: Some(usual.samples.unwrap_or(5).min(5)), ..usual },
        };
        let rank_step = self.rank_step(choice)?;
        let buffers = active.agree_to_run(StepBuffers::new(self.context, &rank_step))?;
        let mut step = self.prepare(&rank_step.schedule, &buffers, choice)?;
        buffers.load()?;
        Ok(median(&active.max_each(&measure(Some(active), &mut [&mut step], &sampling)?[0].samples)))
    }

    /// Times an overlap in turn with compute alone, with each replica by itself, and with no overlap. All use one set
    /// of buffers, and the overlap runs last, so its results are the ones that are checked.
    fn measure(
        &self,
        Selection { choice, trials, dropped }: Selection,
    ) -> Result<Measured<'static, StepTimes>> {
        let Self { run, session, groups, .. } = self;
        let setup = span!(Setup, "set-up");
        let layer = run.whole_layer();
        let rank_step = self.rank_step(choice)?;
        let buffers = groups.active.agree_to_run(StepBuffers::new(self.context, &rank_step))?;
        let config = run.config(choice, groups.own.rank());
        let serial = layer.schedule(config.serial());
        let unreduced = layer.schedule(config.unreduced());
        let compute_only = serial.clone().without_communication();
        let prepare = |schedule| self.prepare(schedule, &buffers, choice);
        let mut compute_only = (run.ranks() > 1).then(|| prepare(&compute_only)).transpose()?;
        let mut unreduced = (run.width > 1 && run.replicas > 1).then(|| prepare(&unreduced)).transpose()?;
        let mut serial = (choice.overlap != Overlap::None).then(|| prepare(&serial)).transpose()?;
        let mut case = prepare(&rank_step.schedule)?;
        case.is_reported = true;
        buffers.load()?;
        drop(setup);

        let steps = compute_only.iter_mut().chain(&mut unreduced).chain(&mut serial).chain([&mut case]);
        let mut steps = steps.map(|step| step as &mut dyn Measurable).collect_vec();
        let sampling = Sampling { in_step: true, ..session.sampling(run.regime) };
        let mut timings = measure(Some(&groups.active), &mut steps, &sampling)?;
        for (sample, alone) in
            case.samples.iter_mut().zip(compute_only.iter().flat_map(|step| &step.samples).cycle())
        {
            sample.find_waits(alone);
        }
        let timing = timings.pop().unwrap_or_default();
        let mut baseline_times =
            |step: Step| ScheduleTimes::new(&groups.own, &step.samples, &timings.remove(0));
        let times = StepTimes {
            compute_only: compute_only.map(&mut baseline_times),
            unreduced: unreduced.map(&mut baseline_times),
            serial: serial.map(&mut baseline_times),
            case: ScheduleTimes::new(&groups.own, &case.samples, &timing),
        };
        let comm = if rank_step.schedule.messages() > 0 { Transport::Ipc } else { run.comm };
        Ok(Measured {
            group: None,
            extra: times,
            timing,
            checked: self.verify(&buffers)?,
            resolved: Resolved {
                comm: (run.ranks() > 1).then_some(comm),
                overlap: Some(choice.overlap),
                chunks: choice.chunks,
                comm_sms: run.comm_sms(choice),
                trials,
                dropped,
                ..case.resolved()
            },
            cache_resident: is_cache_resident(self.context.device, run.bytes()),
        })
    }

    fn verify(&self, buffers: &StepBuffers) -> Result<Checked> {
        let whole = self.run.whole_layer();
        let layer = Layer { tokens: whole.tokens_of(0, self.run.replicas).len(), ..whole };
        let limit = |dtype| limit(&layer, dtype, self.run.width);
        let mut sums = Vec::new();
        for &team in buffers.teams() {
            let limit = |dtype| limit(dtype).hypot(rounding_of_replicas(dtype, team.replicas));
            // A group that has to skip its check takes the other groups with it.
            let outcome = catch_skipped(buffers.verify_sums(team, &self.groups.parts(team).own, limit))?;
            sums.extend(
                self.groups.active.agree_to_run(outcome.map_err(|skipped| Skip(skipped.reason).into()))?,
            );
        }
        let own = self.groups.active.agree_to_run(buffers.verify(limit))?;
        Ok(sums.into_iter().fold(own, Checked::worse))
    }
}

/// The error allowed in a result of type `dtype`. A reduction rounds once more for each rank, and the MLP's results
/// have been through three GEMMs and an activation.
pub(super) fn limit(layer: &Layer, dtype: Dtype, ranks: usize) -> f64 {
    // What is stored in fp8 is only ever copied.
    if dtype.is_fp8() {
        return 0.0;
    }
    let longest = layer.tokens.max(layer.hidden).max(layer.activation.fold() * layer.ffn);
    let longest = layer.block.map_or(longest, |block| longest.max(3 * block.heads * block.head_dim));
    let fast_sums = if layer.dtype.is_fp8() && dtype == Dtype::Bf16 { FAST_SUM_ERROR } else { 0.0 };
    compounded_limit(gemm_limit(dtype, longest) + fast_sums, ranks + if layer.kind.has_mlp() { 4 } else { 0 })
}

/// The error that summing over `replicas` may add. A ring rounds once for each, and has about a third of this.
fn rounding_of_replicas(dtype: Dtype, replicas: usize) -> f64 {
    dtype.roundoff() * ((replicas - 1) as f64).sqrt()
}

#[cfg(test)]
mod tests {
    use half::bf16;

    use super::*;
    use crate::{device::STRIP, reference::Random};

    #[test]
    fn a_ring_of_ten_thousand_replicas_in_bf16_stays_within_the_limit_and_a_zeroed_tile_does_not() {
        let replicas = 10_752;
        let limit = rounding_of_replicas(Dtype::Bf16, replicas);
        let random = Random::new(1, 0);
        let squared_error = |element: usize| {
            let terms = (0..replicas).map(random.row(element)).map(bf16::from_f64);
            let exact: f64 = terms.clone().map(f64::from).sum();
            (f64::from(terms.fold(bf16::ZERO, |sum, term| sum + term)) - exact).powi(2)
        };
        let typical = random.rms() * ((replicas * STRIP) as f64).sqrt();
        let error = (0..STRIP).map(squared_error).sum::<f64>().sqrt() / typical;
        assert!((limit / 6.0..limit / 2.0).contains(&error), "{error} against {limit}");
        // Half of a strip.
        assert!(limit < 0.5_f64.sqrt());
    }
}
