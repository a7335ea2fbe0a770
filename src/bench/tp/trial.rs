//! Timing a layer: the candidates of `best` briefly, then one overlap beside its two baselines.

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
            measure::{Batch, Measurable, Sampling, is_cache_resident, measure},
        },
    },
    cluster::comm::Peers,
    device::Queue,
    error::{Skip, Skipped, catch_skipped},
    layer::{Communication, LayerRun, Location, OverlapChoice, RankStep, Schedule},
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
    groups: &'a RankGroups,
    /// The groups of ranks that hold the same KV head, where those are neither single ranks nor whole groups.
    replicas: Option<&'a RankGroups>,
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
        groups: &'a RankGroups,
        replicas: Option<&RankGroups>,
    ) -> Result<Measured<'a, StepTimes>> {
        let device = session.device();
        let schedules = self.candidate_schedules();
        let footprint = Footprint::of(&schedules);
        groups.active.agree_to_run(session.require_memory(DeviceKind::Cpu, footprint.host))?;
        let arena = groups.active.agree_to_run(Arena::new(device, footprint))?;

        let messages = schedules.iter().map(Schedule::messages).max().filter(|&messages| messages > 0);
        let connect = |messages| {
            let memory = arena.memory(Location::Device);
            Peers::connect(&session.devices.measured, [&groups.active, &groups.own], memory, messages)
        };
        let peers = catch_skipped(messages.map(connect).transpose())?;
        let context = StepContext { device, arena: &arena, kernel: self.kernel, fault: session.fault() };
        let timer = LayerTimer { run: self, session, groups, replicas, context, peers: &peers };
        let measured = catch_skipped(timer.select().and_then(|selection| timer.measure(selection)))?;
        peers.into_iter().flatten().for_each(|peers| peers.close(&groups.own));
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
        let reserved_sms = choice.comm_sms.unwrap_or(0);
        let is_used = |chosen: &dyn Fn(Queue, usize) -> bool| {
            schedule.operations.iter().any(|operation| match operation.action.communication() {
                Some(Communication::Collective { ranks, .. }) => chosen(Queue(operation.queue), *ranks),
                _ => false,
            })
        };
        let communicator = |on_main_queue: bool, sms: usize| {
            let needed =
                is_used(&|queue, ranks| ranks == run.width && (queue == Queue::MAIN) == on_main_queue);
            needed.then(|| groups.communicator(run.comm, sms)).transpose()
        };
        let replicas = self.replicas.filter(|_| is_used(&|_, ranks| ranks < run.width));
        let connections = Connections {
            rank: groups.own.rank(),
            ranks: run.width,
            blocking: communicator(true, 0)?,
            overlapped: communicator(false, reserved_sms)?,
            replicas: replicas.map(|replicas| replicas.communicator(run.comm, 0)).transpose()?,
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
            Regime::Sustained => {
                Sampling { heating: 0.3, batch: Batch::Seconds(0.1), samples: Some(3), warmup: 1, ..usual }
            }
            Regime::Burst => Sampling { samples: Some(usual.samples.unwrap_or(5).min(5)), ..usual },
        };
        let rank_step = self.rank_step(choice)?;
        let buffers = active.agree_to_run(StepBuffers::new(self.context, &rank_step))?;
        let mut step = self.prepare(&rank_step.schedule, &buffers, choice)?;
        buffers.load()?;
        Ok(median(&active.max_each(&measure(Some(active), &mut [&mut step], &sampling)?[0].samples)))
    }

    /// Times an overlap in turn with compute alone and with no overlap. All three use one set of buffers, and the
    /// overlap runs last, so its results are the ones that are checked.
    fn measure(
        &self,
        Selection { choice, trials, dropped }: Selection,
    ) -> Result<Measured<'static, StepTimes>> {
        let Self { run, session, groups, .. } = self;
        let setup = span!(Setup, "set-up");
        let layer = run.whole_layer();
        let rank_step = self.rank_step(choice)?;
        let buffers = groups.active.agree_to_run(StepBuffers::new(self.context, &rank_step))?;
        let serial = layer.schedule(run.config(choice, groups.own.rank()).serial());
        let compute_only = serial.clone().without_communication();
        let prepare = |schedule| self.prepare(schedule, &buffers, choice);
        let mut compute_only = (run.width > 1).then(|| prepare(&compute_only)).transpose()?;
        let mut serial = (choice.overlap != Overlap::None).then(|| prepare(&serial)).transpose()?;
        let mut case = prepare(&rank_step.schedule)?;
        case.is_reported = true;
        buffers.load()?;
        drop(setup);

        let steps = compute_only.iter_mut().chain(&mut serial).chain([&mut case]);
        let mut steps = steps.map(|step| step as &mut dyn Measurable).collect_vec();
        let sampling = Sampling { in_step: true, ..session.sampling(run.regime) };
        let mut timings = measure(Some(&groups.active), &mut steps, &sampling)?;
        let timing = timings.pop().unwrap_or_default();
        let mut baseline_times =
            |step: Step| ScheduleTimes::new(&groups.own, &step.samples, &timings.remove(0));
        let times = StepTimes {
            compute_only: compute_only.map(&mut baseline_times),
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
                comm: (run.width > 1).then_some(comm),
                overlap: Some(choice.overlap),
                chunks: choice.chunks,
                comm_sms: choice.comm_sms,
                trials,
                dropped,
                ..case.resolved()
            },
            cache_resident: is_cache_resident(self.context.device, run.bytes()),
        })
    }

    fn verify(&self, buffers: &StepBuffers) -> Result<Checked> {
        let layer = self.run.whole_layer();
        let limit = |dtype| limit(&layer, dtype, self.run.width);
        let mut sums = Vec::new();
        for groups in [self.groups].into_iter().chain(self.replicas) {
            // A group that has to skip its check takes the other groups with it.
            let outcome = catch_skipped(buffers.verify_sums(&groups.own, limit))?;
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
