//! The JSON of PyTorch's profiler, Kineto.
//!
//! Every event gets one quick look, which keeps a few numbers. Only collectives and GEMM operators get a second.

use std::{
    collections::{BTreeMap, HashMap},
    io::Read,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    events::{Call, Catalogue, Event, GemmCall, Group, Process, Range, label},
    json::Stream,
};
use crate::types::{Dtype, Shape};

const MICROSECOND: f64 = 1e-6;
/// Later than any clock, in microseconds.
const LATEST: f64 = 1e17;

#[derive(Deserialize)]
struct Entry {
    #[serde(default)]
    cat: Category,
    #[serde(default)]
    name: String,
    ts: Option<f64>,
    /// Only an event that lasts has one.
    dur: Option<f64>,
    #[serde(default)]
    args: Arguments,
}

#[derive(Deserialize)]
struct Foreign {
    #[serde(default)]
    cat: Category,
}

/// The aliases are older versions' words.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
enum Category {
    #[serde(rename = "kernel", alias = "Kernel")]
    Kernel,
    #[serde(rename = "gpu_memcpy", alias = "gpu_memset", alias = "Memcpy", alias = "Memset")]
    Copy,
    #[serde(rename = "cuda_runtime", alias = "cuda_driver", alias = "Runtime")]
    Launch,
    #[serde(rename = "cpu_op", alias = "Operator")]
    Operator,
    #[serde(rename = "user_annotation")]
    Annotation,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Default, Deserialize)]
struct Arguments {
    /// Ties a GPU event to its launch.
    correlation: Option<i64>,
    /// Ties a GPU event to its operator.
    #[serde(rename = "External id", alias = "external id")]
    operator: Option<i64>,
    device: Option<i64>,
    stream: Option<i64>,
    grid: Option<[f32; 3]>,
}

/// The second look.
#[derive(Deserialize)]
struct Details {
    #[serde(default)]
    args: Value,
}

#[derive(Default, Deserialize)]
struct Distributed {
    rank: Option<i64>,
    world_size: Option<i64>,
}

#[derive(Deserialize)]
struct Device {
    id: Option<i64>,
    name: Option<String>,
}

/// A GPU event, with the numbers of its launch and its operator.
type Linked = (Event, Option<i64>, Option<i64>);

/// What has been read so far. Launches and operators may come before or after their GPU events.
#[derive(Default)]
struct Reading {
    /// The first event's `ts`. Counting from there keeps the digits of a time.
    zero: Option<f64>,
    by_device: BTreeMap<Option<i64>, Vec<Linked>>,
    launches: Vec<(i64, f64)>,
    gemms: HashMap<i64, (Shape, Dtype)>,
    ranges: Vec<Range>,
}

/// A process for each GPU in the file.
pub fn read(mut stream: Stream<impl Read>, catalogue: &Catalogue) -> Result<Vec<Process>> {
    let mut reading = Reading::default();
    let mut job = Distributed::default();
    let mut devices: Vec<Device> = Vec::new();
    let mut host: Option<String> = None;
    let mut base_nanoseconds = 0.0;
    let mut has_events = false;
    ensure!(stream.peek()?.is_some(), "it is empty");
    ensure!(stream.take(b'{')?, "it is neither PyTorch's JSON nor Nsight Systems' SQLite");
    stream.items(b'}', |stream| {
        let key: String = stream.value()?.0;
        stream.expect(b':')?;
        match key.as_str() {
            "traceEvents" => {
                has_events = true;
                stream.expect(b'[')?;
                stream.items(b']', |stream| match stream.value() {
                    Ok((entry, text)) => reading.add(entry, text, catalogue),
                    // Other tools' events may use the same keys for other things.
                    Err(error) => match stream.value() {
                        Ok((Foreign { cat: Category::Other }, _)) => Ok(()),
                        _ => Err(error),
                    },
                })?;
            }
            "distributedInfo" => job = stream.value::<Option<_>>()?.0.unwrap_or_default(),
            "deviceProperties" => devices = stream.value()?.0,
            "host_name" => host = stream.value()?.0,
            "baseTimeNanoseconds" => base_nanoseconds = stream.value::<u64>()?.0 as f64,
            _ => _ = stream.value::<IgnoredAny>()?,
        }
        Ok(())
    })?;
    // Reading to the end also checks a gzip file's checksum.
    ensure!(
        stream.peek()?.is_none(),
        "it goes on after the trace's end: keep each trace in a file of its own"
    );
    ensure!(has_events, "it has no traceEvents, so PyTorch's profiler did not write it");

    reading.launches.sort_unstable_by_key(|&(correlation, _)| correlation);
    let count = |number: Option<i64>| number.and_then(|number| number.try_into().ok());
    let process = |(device, linked): (&Option<i64>, &Vec<Linked>)| Process {
        rank: count(job.rank),
        world_size: count(job.world_size),
        host: host.as_deref().map(label),
        device: devices
            .iter()
            .find(|known| known.id == *device)
            .and_then(|known| known.name.as_deref())
            .map(label),
        origin: base_nanoseconds * 1e-9 + reading.zero.unwrap_or(0.0) * MICROSECOND,
        ..reading.join(linked)
    };
    Ok(reading.by_device.iter().map(process).collect())
}

impl Reading {
    fn add(
        &mut self,
        Entry { cat, name, ts, dur, args }: Entry,
        text: &[u8],
        catalogue: &Catalogue,
    ) -> Result<()> {
        let Some(dur) = dur.filter(|&dur| cat != Category::Other && dur >= 0.0) else { return Ok(()) };
        let ts = ts.context("an event has a duration, but no time")?;
        ensure!(ts.abs() + dur < LATEST, "an event has the impossible time {ts} us, or duration {dur} us");
        let start = (ts - *self.zero.get_or_insert(ts)) * MICROSECOND;
        let end = start + dur * MICROSECOND;
        let details = || serde_json::from_slice(text).map(|Details { args }| args);
        let activity = match cat {
            Category::Kernel if name.contains("nccl") => catalogue.kernel(&name, call(&details()?))?,
            Category::Kernel => catalogue.kernel(&name, Call::default())?,
            Category::Copy => catalogue.copy(&name)?,
            Category::Launch => {
                self.launches.extend(args.correlation.map(|correlation| (correlation, start)));
                return Ok(());
            }
            _ => {
                if matches!(name.as_str(), "aten::mm" | "aten::addmm" | "aten::_scaled_mm") {
                    self.gemms
                        .extend(args.operator.zip(gemm(&details()?, usize::from(name == "aten::addmm"))));
                } else if name.starts_with("ProfilerStep")
                    || (cat == Category::Annotation && !name.starts_with("nccl:"))
                {
                    catalogue.admit(1)?;
                    self.ranges.push(Range { name: label(&name), start, end });
                }
                return Ok(());
            }
        };
        catalogue.admit(1)?;
        let stream = args.stream.unwrap_or(0) as u32;
        let blocks = args.grid.map_or(0.0, |grid| grid.iter().product());
        let event = Event { start, end, launched: start, activity, stream, blocks, ..Event::default() };
        // Some versions repeat the launch's number in place of the operator's.
        let operator = args.operator.filter(|_| cat == Category::Kernel && args.operator != args.correlation);
        self.by_device.entry(args.device).or_default().push((event, args.correlation, operator));
        Ok(())
    }

    /// Gives each event its launch and its GEMM.
    fn join(&self, linked: &[Linked]) -> Process {
        let mut process = Process {
            ranges: self.ranges.clone(),
            events: Vec::with_capacity(linked.len()),
            ..Process::default()
        };
        let mut calls: BTreeMap<i64, GemmCall> = BTreeMap::new();
        for &(mut event, correlation, operator) in linked {
            if let Ok(place) = self.launches.binary_search_by_key(&correlation, |&(number, _)| Some(number)) {
                event.launched = self.launches[place].1;
            }
            if let Some((&operator, (shape, _))) =
                operator.and_then(|number| self.gemms.get_key_value(&number))
            {
                event.flop = shape.flops() as f32;
                let call =
                    calls.entry(operator).or_insert(GemmCall { launched: event.launched, seconds: 0.0 });
                call.seconds += event.seconds();
            }
            process.events.push(event);
        }
        for (operator, call) in calls {
            process.gemms.entry(self.gemms[&operator]).or_default().push(call);
        }
        process
    }
}

fn count(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}

fn call(args: &Value) -> Call {
    let text = |key: &str| args[key].as_str().filter(|text| !text.is_empty() && *text != "undefined");
    let group = text("Process Group Name").map(|name| Group {
        id: format!("{} {}", label(name), label(text("Process Group Ranks").unwrap_or_default())),
        description: label(text("Process Group Description").unwrap_or(name)),
        size: count(&args["Group size"]),
    });
    let element_bytes = match text("dtype").unwrap_or_default() {
        "Double" | "Long" => Some(8),
        "Float" | "Int" => Some(4),
        "BFloat16" | "Half" | "Short" => Some(2),
        "Byte" | "Char" | "Bool" => Some(1),
        other => other.starts_with("Float8").then_some(1),
    };
    let elements = count(&args["In msg nelems"]).max(count(&args["Out msg nelems"]));
    let bytes = elements.zip(element_bytes).and_then(|(elements, each)| elements.checked_mul(each));
    Call { op: text("Collective name").map(label), group, bytes }
}

/// The product of an operator's input number `first` and the next.
fn gemm(args: &Value, first: usize) -> Option<(Shape, Dtype)> {
    let side = |input: usize, dimension: usize| count(&args["Input Dims"][first + input][dimension]);
    let dtype = match args["Input type"][first].as_str()?.trim_start_matches("c10::") {
        "double" => Dtype::Fp64,
        "float" => Dtype::Fp32,
        "Half" => Dtype::Fp16,
        "BFloat16" => Dtype::Bf16,
        other if other.starts_with("Float8") => Dtype::Fp8,
        _ => return None,
    };
    Some((Shape::new(side(0, 0)?, side(1, 1)?, side(0, 1)?), dtype))
}
