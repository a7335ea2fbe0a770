//! Attention as a pair of workloads with their data, timed together and each by itself.
//!
//! On plain random data the softmax is nearly uniform, so a late row hardly notices one key more or less. Here the
//! scores have a standard deviation of about 2, and each query also leans toward its own key and the next one. A mask
//! that is off by one therefore changes every row, and even the last keys have gradients of the usual size.

use anyhow::Result;
use itertools::Itertools;

use super::check::Reference;
use crate::{
    bench::harness::{
        BufferSet, Injector, Operands, Output, Workload,
        measure::{Measurable, Rotation},
    },
    device::{Attention, AttentionGradients, Device, Matrix, Sensors, Work},
    reference::{Pointwise, Random},
    report::Resolved,
    statistics::median,
    types::{AttentionKernel, AttentionShape, Dtype},
};

/// The RMS of the random part of Q. That of K, V and dO is 1.
const QUERY_RMS: f64 = 1.5;

/// Attention, whichever kernel computes it.
#[derive(Clone, Copy, Debug)]
pub struct AttentionProblem {
    pub dtype: Dtype,
    pub shape: AttentionShape,
}

/// What the passes read.
#[derive(Clone)]
pub struct InputSet {
    pub q: Matrix,
    pub k: Matrix,
    pub v: Matrix,
    pub d_o: Matrix,
}

/// Sets of inputs that several kernels can share. All hold the same values, so one reference serves them all.
pub struct Inputs {
    problem: AttentionProblem,
    sets: Vec<InputSet>,
    /// The reference's own set, which no fault is injected into.
    original: InputSet,
    reference: Reference,
}

/// One kernel's workloads. Each buffer set of `backward` reads what that set of `forward` wrote.
pub struct Passes {
    pub forward: Workload,
    pub backward: Workload,
}

impl InputSet {
    fn all(&self) -> [&Matrix; 4] {
        [&self.q, &self.k, &self.v, &self.d_o]
    }
}

impl AttentionProblem {
    /// The bytes of a set of inputs. O, dQ, dK and dV take as many.
    fn input_bytes(self, dtype: Dtype) -> usize {
        Matrix::footprint(
            [self.shape.tokens(), 2 * (self.shape.query_width() + self.shape.kv_width())],
            dtype,
        )
    }

    /// The bytes that both passes touch.
    pub fn set_bytes(self) -> usize {
        self.input_bytes(self.dtype).saturating_mul(2)
    }

    /// One set of inputs and the reference's, and for each of `kernels` its outputs with their references.
    pub fn bytes(self, kernels: usize) -> usize {
        let each = self.input_bytes(self.dtype).saturating_add(self.input_bytes(Dtype::Fp64));
        each.saturating_mul(kernels + 1).saturating_add(self.input_bytes(self.dtype))
    }

    pub fn new_set(self, device: &dyn Device) -> Result<InputSet> {
        let of_queries = || Matrix::new(device, [self.shape.tokens(), self.shape.query_width()], self.dtype);
        let of_keys = || Matrix::new(device, [self.shape.tokens(), self.shape.kv_width()], self.dtype);
        Ok(InputSet { q: of_queries()?, k: of_keys()?, v: of_keys()?, d_o: of_queries()? })
    }

    pub fn fill(self, operands: &Operands, set: &InputSet) -> Result<()> {
        let shape = self.shape;
        let device = operands.device;
        let fill = |matrix: &Matrix, stream: u64, rms: f64| {
            let data = operands.data(stream);
            device.run(&Work::fill(matrix, Random { amplitude: rms / data.rms(), ..data }, [0, 0]))
        };
        fill(&set.q, 0, QUERY_RMS)?;
        fill(&set.k, 1, 1.0)?;
        fill(&set.v, 2, 1.0)?;
        fill(&set.d_o, 3, 1.0)?;
        // This raises two scores of each query by ln(seq_len), so that they keep their weight in the longest row.
        let lean = Pointwise::AddScaled((shape.seq_len as f64).ln() * shape.scale());
        let cols = |head: usize| head * shape.head_dim..(head + 1) * shape.head_dim;
        for (head, ahead) in (0..shape.heads).cartesian_product([0, 1]) {
            let queries = set.q.part(0..shape.tokens() - ahead, cols(head));
            let keys = set.k.part(ahead..shape.tokens(), cols(head / shape.group()));
            device.run(&Work::Pointwise {
                function: lean,
                arguments: vec![queries.clone(), keys],
                target: queries,
            })?;
        }
        Ok(())
    }

    /// The backward pass on `set`, with newly allocated outputs.
    pub fn on_set(self, device: &dyn Device, kernel: AttentionKernel, set: &InputSet) -> Result<Attention> {
        let InputSet { q, k, v, d_o } = set.clone();
        let like = |input: &Matrix| Matrix::new(device, [input.rows(), input.cols()], self.dtype);
        let gradients = Some(AttentionGradients { d_o, dq: like(&q)?, dk: like(&k)?, dv: like(&v)? });
        let log_sum_exp =
            Matrix::new(device, Attention::log_sum_exp_size(self.shape), self.dtype.accumulator())?;
        Ok(Attention {
            kernel,
            shape: self.shape,
            o: like(&q)?,
            q,
            k,
            v,
            log_sum_exp,
            gradients,
            reserved_sms: 0,
        })
    }

    pub fn inputs(self, operands: &Operands, sets: usize) -> Result<Inputs> {
        let device = operands.device;
        let original = self.new_set(device)?;
        self.fill(operands, &original)?;
        let reference = Reference::compute(device, &self.on_set(device, AttentionKernel::Best, &original)?)?;
        reference.require_plausible(device)?;
        let copy = |_| {
            let set = self.new_set(device)?;
            for (from, to) in original.all().into_iter().zip(set.all()) {
                device.run(&Work::Copy { from: from.clone(), to: to.clone() })?;
                operands.injector.damage_input(device, to)?;
            }
            anyhow::Ok(set)
        };
        Ok(Inputs { problem: self, sets: (0..sets).map(copy).try_collect()?, original, reference })
    }
}

impl Inputs {
    /// The kernel on each set, with new outputs. It is a `Skip` if the device lacks the kernel.
    pub fn passes(&self, device: &dyn Device, kernel: AttentionKernel) -> Result<Passes> {
        let attentions: Vec<Attention> =
            self.sets.iter().map(|set| self.problem.on_set(device, kernel, set)).try_collect()?;
        // A kernel's O is the same in every launch, so the first serves the reference.
        device.run(&Work::Attention(attentions[0].forward()))?;
        let expected = self.reference.gradients(device, &attentions[0].o, &self.original.d_o)?;
        let forward = |attention: &Attention| {
            let launch = device.prepare(&Work::Attention(attention.forward()))?;
            anyhow::Ok(BufferSet { launch, outputs: self.reference.outputs(attention) })
        };
        let backward = |attention: &Attention| {
            let outputs =
                attention.gradients.iter().flat_map(|gradients| expected.outputs(gradients)).collect();
            anyhow::Ok(BufferSet { launch: device.prepare(&Work::Attention(attention.clone()))?, outputs })
        };
        let name = |pass: &str| format!("attention {kernel} {pass}");
        Ok(Passes {
            forward: Workload { name: name("forward"), sets: attentions.iter().map(forward).try_collect()? },
            backward: Workload {
                name: name("backward"),
                sets: attentions.iter().map(backward).try_collect()?,
            },
        })
    }
}

/// A sample runs its forward passes and then as many backward passes, which visit the same buffer sets.
pub struct TimedPasses<'a> {
    forward: Rotation<'a>,
    backward: Rotation<'a>,
    /// The forward pass's share of each sample's time.
    forward_shares: Vec<f64>,
}

impl<'a> TimedPasses<'a> {
    pub fn new(device: &'a dyn Device, passes: Passes, injector: &Injector) -> Self {
        Self {
            forward: Rotation::new(device, passes.forward, injector.clone()),
            backward: Rotation::new(device, passes.backward, injector.clone()),
            forward_shares: Vec::new(),
        }
    }

    pub fn written(&self) -> Result<Vec<Output>> {
        Ok([self.forward.written()?, self.backward.written()?].concat())
    }

    pub fn forward_share(&self) -> f64 {
        median(&self.forward_shares)
    }

    /// What was chosen for the forward pass.
    pub fn resolved(&self) -> Resolved {
        self.forward.resolved()
    }
}

impl Measurable for TimedPasses<'_> {
    fn run(&mut self, operations: usize) -> Result<f64> {
        let forward = self.forward.run(operations)?;
        let both = forward + self.backward.run(operations)?;
        self.forward_shares.push(forward / both);
        Ok(both)
    }

    fn reset_outputs(&mut self) -> Result<()> {
        self.forward_shares.clear();
        self.forward.reset_outputs()?;
        self.backward.reset_outputs()
    }

    fn sensors(&self) -> Option<&dyn Sensors> {
        self.forward.sensors()
    }
}
