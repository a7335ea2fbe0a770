//! A schedule's buffers on a device, and their data.

use std::{cell::Cell, rc::Rc};

use anyhow::Result;
use itertools::Itertools;

use super::{Arena, arena::Placement};
use crate::{
    bench::harness::Injector,
    device::{Allocation, Attention, AttentionGradients, Device, Gemm, Launch, Matrix, Queue, Work},
    layer::{
        AttentionOp, AttentionOpGradients, Buffer, Compute, GemmOp, Input, Location, RankStep, Shard, Slice,
        StepData,
    },
    reference::Random,
    types::{AttentionKernel, Fault, Kernel},
};

/// What all steps of one case run with.
#[derive(Clone, Copy)]
pub struct StepContext<'a> {
    pub device: &'a dyn Device,
    pub arena: &'a Arena,
    pub kernel: Kernel,
    pub fault: Option<Fault>,
}

/// The buffers of one step. Its baselines have the same buffers, or the first of them, and use these too.
pub struct StepBuffers<'a> {
    pub context: StepContext<'a>,
    pub injector: Injector,
    pub(super) step: &'a RankStep,
    offsets: Vec<usize>,
    /// For each generation, the launches that write its fresh inputs.
    refreshers: [Vec<Rc<dyn Launch>>; 2],
    generation: Cell<usize>,
}

impl<'a> StepBuffers<'a> {
    /// Fills the device's buffers with noise, to tune on. Work that the device cannot run is a `Skip`.
    pub fn new(context: StepContext<'a>, step: &'a RankStep) -> Result<Self> {
        let mut buffers = Self {
            context,
            injector: Injector::new(context.fault),
            step,
            offsets: Placement::of(&step.schedule.buffers).offsets,
            refreshers: Default::default(),
            generation: Cell::new(0),
        };
        for gemm in step.schedule.operations.iter().filter_map(|operation| operation.action.gemm()) {
            context.device.variants(&buffers.gemm(gemm, 0))?;
        }
        for index in step.schedule.buffers.iter().positions(|buffer| buffer.location == Location::Device) {
            context.device.run(&Work::fill(&buffers.whole(index), Random::new(0, index as u64), [0, 0]))?;
        }
        for (generation, data) in step.generations.iter().enumerate() {
            buffers.refreshers[generation] =
                data.fresh.iter().map(|input| buffers.filler(input)).try_collect()?;
        }
        Ok(buffers)
    }

    pub(super) fn data(&self) -> &'a StepData {
        &self.step.generations[self.generation.get()]
    }

    fn whole_in(&self, buffer: usize, memory: &Rc<dyn Allocation>) -> Matrix {
        let Buffer { rows, cols, dtype, .. } = self.step.schedule.buffers[buffer];
        Matrix::within(Rc::clone(memory), self.offsets[buffer], [rows, cols], dtype)
    }

    fn whole(&self, buffer: usize) -> Matrix {
        self.whole_in(buffer, self.context.arena.memory(self.step.schedule.buffers[buffer].location))
    }

    pub fn view(&self, slice: &Slice) -> Matrix {
        self.whole(slice.buffer).part(slice.rows.clone(), slice.cols.clone())
    }

    /// A slice of a peer's arena. All ranks lay theirs out alike.
    pub fn view_in(&self, slice: &Slice, memory: &Rc<dyn Allocation>) -> Matrix {
        self.whole_in(slice.buffer, memory).part(slice.rows.clone(), slice.cols.clone())
    }

    pub(super) fn shard(&self, shard: &Shard) -> Matrix {
        self.whole(shard.slice.buffer).part(shard.rows(), shard.slice.cols.clone())
    }

    /// A share of the device's SMs, rounded up to whole pairs, and at most a third.
    fn sms(&self, share: f64) -> usize {
        let all = self.context.device.info().multiprocessors.unwrap_or(0);
        ((share * all as f64).ceil() as usize).next_multiple_of(2).min(all / 3)
    }

    /// The untuned GEMM. It leaves `reserved_sms` SMs free if it overlaps a collective.
    pub fn gemm(&self, gemm: &GemmOp, reserved_sms: usize) -> Gemm {
        let operands = [&gemm.a, &gemm.b, &gemm.c].map(|slice| self.view(slice));
        Gemm {
            epilogue: gemm.epilogue.as_ref().map(|epilogue| epilogue.map(|slice| self.view(slice))),
            scaling: gemm.scaling.as_ref().map(|scaling| scaling.map(|slice| self.view(slice))),
            reserved_sms: self.sms(gemm.share_for_casts) + if gemm.overlaps_comm { reserved_sms } else { 0 },
            ..Gemm::new(self.context.kernel, gemm.layout, operands.each_ref())
        }
    }

    /// Attention always runs on the device's top rung.
    pub(super) fn attention(&self, pass: &AttentionOp) -> Attention {
        let gradients =
            |AttentionOpGradients { d_o, dq, dk, dv }: &AttentionOpGradients| AttentionGradients {
                d_o: self.view(d_o),
                dq: self.view(dq),
                dk: self.view(dk),
                dv: self.view(dv),
            };
        Attention {
            kernel: AttentionKernel::Best,
            shape: pass.shape,
            q: self.view(&pass.q),
            k: self.view(&pass.k),
            v: self.view(&pass.v),
            o: self.view(&pass.o),
            log_sum_exp: self.view(&pass.log_sum_exp),
            gradients: pass.gradients.as_ref().map(gradients),
            reserved_sms: self.sms(pass.share_for_casts),
        }
    }

    /// The device's untuned work for a kernel of the schedule.
    pub fn work(&self, compute: &Compute, reserved_sms: usize) -> Work {
        match compute {
            Compute::Gemm(gemm) => Work::Gemm(self.gemm(gemm, reserved_sms)),
            Compute::Attention(pass) => Work::Attention(self.attention(pass)),
            Compute::PerToken(kernel) => {
                Work::PerToken(kernel.map(|slice| self.view(slice), |slice| self.view(slice)))
            }
            Compute::Fp8(pass) => Work::Fp8(pass.map(|slice| self.view(slice), |slice| self.view(slice))),
            Compute::Sum { parts, target } => Work::Sum {
                parts: parts.iter().map(|part| self.view(part)).collect(),
                target: self.view(target),
            },
        }
    }

    fn filler(&self, Input { shard, values }: &Input) -> Result<Rc<dyn Launch>> {
        let target = self.shard(shard);
        self.context.device.prepare(&if self.injector.drops_inputs() {
            Work::Zero(target)
        } else {
            Work::fill(&target, *values, [shard.first_row, shard.first_col])
        })
    }

    /// Replaces the noise with the layer's inputs.
    pub fn load(&self) -> Result<()> {
        (0..self.offsets.len())
            .try_for_each(|buffer| self.context.device.run(&Work::Zero(self.whole(buffer))))?;
        self.data().constant.iter().try_for_each(|input| self.filler(input)?.run(Queue::MAIN))?;
        self.refresh()
    }

    /// Changes to the other generation.
    pub fn refresh(&self) -> Result<()> {
        self.generation.update(|generation| 1 - generation);
        self.refreshers[self.generation.get()].iter().try_for_each(|launch| launch.run(Queue::MAIN))
    }

    /// Overwrites the results with NaN, except in buffers that compute reads: the baseline without communication
    /// would run on those.
    pub fn poison(&self) -> Result<()> {
        let device = self.context.device;
        let compute =
            self.step.schedule.operations.iter().filter(|operation| !operation.action.communicates());
        let read = compute
            .flat_map(|operation| operation.action.accesses().reads)
            .map(|slice| slice.buffer)
            .collect_vec();
        let mut results = self.data().delivered();
        for shard in results.clone().filter(|shard| !read.contains(&shard.slice.buffer)) {
            device.run(&Work::Poison(self.shard(shard)))?;
        }
        results.try_for_each(|shard| self.injector.note_output(device, &self.shard(shard)))
    }
}
