//! Roofs and the kernels under them: tables, one plot of all kernels, and a plot of each kernel for a file.

use anyhow::Result;
use itertools::Itertools;

use crate::{
    figures::roofline::{Point, Summed, kernels, tightest_level},
    render::{
        View,
        block::{Block, Table, first_rows},
        chart::{Axis, Chart, Figure, Hue, Line, Mark, Marker, Name, Pen, Stroke, Width},
        words::{labelled, shorten},
    },
    report::{Kind, Record, Report, Roof, Roofs, Status, case::GemmCase},
    types::{
        Bound, Level, Precision, Role, kernel_name,
        units::{Quantity, byte_rate, digits, flop_rate, percent, seconds},
    },
};

/// The kernels that take the most time, in the combined plot and with plots of their own.
const MOST_COMBINED: usize = 20;
const MOST_PLOTS: usize = 100;
/// Up to this many kernels and ceilings fit a lower plot.
const FEW: usize = 8;
const ABOUT_RUNGS: &str = "The rungs of the GEMM ladder have the same DRAM traffic, so each is placed at the cache that it asks the most of.";

/// Kernels under roofs.
struct Roofline {
    title: String,
    roofs: Roofs,
    lines: Vec<Line>,
}

/// On a page, a run's tables are behind a click.
pub fn blocks(report: &Report, view: View) -> Vec<Block> {
    let kernels = own_kernels(report);
    let has_ladder = kernels.iter().any(|kernel| kernel.role == Some(Role::Ladder));
    let note = if has_ladder { ABOUT_RUNGS } else { "" };
    let plot = Roofline::of(report)
        .map(|plot| Figure::of_chart(plot.title.clone(), plot.chart()).note(note).width(Width::Whole));
    let mut blocks = vec![Block::Figures(Vec::from_iter(plot))];
    let tables = [roof_table(&report.roofs)].into_iter().chain(first_rows(
        &kernels,
        view.most_rows(),
        with_kernel_columns,
    ));
    if report.kind == Kind::Run {
        blocks.push(Block::folded("Tables of the roofs and the kernels", tables));
    } else {
        blocks.extend(tables);
    }
    blocks
}

/// The report's kernels, without those that only measure a roof.
pub fn own_kernels(report: &Report) -> Vec<Summed> {
    kernels(report).into_iter().filter(|kernel| kernel.role != Some(Role::Roof)).collect()
}

fn roof_table(Roofs { compute, memory }: &Roofs) -> Block {
    let compute = compute.iter().map(|(precision, roof)| (precision.to_string(), Quantity::FlopRate, roof));
    let memory = memory.iter().map(|(level, roof)| (level.to_string(), Quantity::ByteRate, roof));
    Table::of(&compute.chain(memory).collect_vec())
        .left("roof", |(name, ..)| Some(name))
        .right("rate", |(_, quantity, roof)| Some(quantity.format(roof.rate)))
        .right("derived peak", |(_, quantity, roof)| Some(quantity.format(roof.derived_peak?)))
        .right("of peak", |(.., roof)| Some(percent(roof.rate / roof.derived_peak?)))
        .right("ridge, FLOP/B", |(.., roof)| roof.ridge.map(digits))
        .block()
}

/// The rate is that of the dominant precision. A kernel with scalar and tensor FLOP also has both points of the plots.
fn with_kernel_columns(table: Table<&Summed>) -> Table<&Summed> {
    let bound = |kernel: &Summed| {
        let level = kernel.work.level.map(|level| format!(" ({level})")).unwrap_or_default();
        Some(format!("{}{level}", kernel.work.bound?))
    };
    let format_point = |Point { intensity, rate }| {
        let at = if intensity.is_finite() { format!(" at {}", digits(intensity)) } else { String::new() };
        flop_rate(rate) + &at
    };
    let intensity = |kernel: &Summed, level| kernel.work.intensity.get(&level).copied().map(digits);
    // Only tpbench's own GEMMs are told apart by their caches, and a profile's table has no room for them.
    let of_rung =
        |kernel: &Summed, level| intensity(kernel, level).filter(|_| kernel.role == Some(Role::Ladder));
    table
        .left("kernel", |kernel| Some(kernel_name(&kernel.name, 36)))
        .right("launches", |kernel| kernel.role.is_none().then_some(kernel.launches))
        .right("time", |kernel| Some(seconds(kernel.seconds)))
        .left("precision", |kernel| kernel.work.precision)
        .right("FLOP/B of DRAM", |kernel| intensity(kernel, Level::Dram))
        .right("of L2", |kernel| of_rung(kernel, Level::L2))
        .right("of L1 or shared", |kernel| of_rung(kernel, Level::L1).or(of_rung(kernel, Level::Shared)))
        .right("rate", |kernel| kernel.rate().map(flop_rate))
        .left("bound", bound)
        .right("of roof", |kernel| kernel.work.share_of_roof.map(percent))
        .right("scalar only, at FLOP/B", |kernel| kernel.scalar_point(Level::Dram).map(format_point))
        .right("with tensor, at FLOP/B", |kernel| {
            kernel.scalar_point(Level::Dram).and(kernel.point(Level::Dram)).map(format_point)
        })
}

pub fn has_roofline(report: &Report) -> bool {
    Roofline::of(report).is_some()
}

/// Each plot's file name and text. There are none if the report has no kernel to place.
pub fn plots(report: &Report) -> Result<Vec<(String, String)>> {
    let Some(combined) = Roofline::of(report) else { return Ok(Vec::new()) };
    let mut plots = vec![("roofline.svg".to_owned(), combined.file()?)];
    let caveat = labelled("", &report.results.iter().collect_vec());
    for (index, kernel) in
        kernels(report).iter().filter(|kernel| stands_alone(kernel)).take(MOST_PLOTS).enumerate()
    {
        let name = kernel_name(&kernel.name, 60);
        let mut roofs = report.roofs.clone();
        roofs
            .compute
            .retain(|precision, _| kernel.work.flops.get(precision).is_some_and(|&flops| flops > 0.0));
        let used =
            kernel.work.bytes.keys().filter_map(|&level| Some((level, *report.roofs.of_level(level)?)));
        roofs.memory = used.collect();
        let levels = kernel.work.bytes.keys();
        let lines = levels
            .flat_map(|&level| {
                marks_of(kernel, level, format!("{} ({})", kernel_name(&name, 24), capitals(level)))
            })
            .collect();
        let file: String = name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '_' }).collect();
        let plot = Roofline { title: format!("{name}{caveat}"), roofs, lines };
        plots.push((format!("{:02}-{file}.svg", index + 1), plot.file()?));
    }
    Ok(plots)
}

/// Whether a kernel is of interest by itself, rather than as a roof or a point of the sweep.
fn stands_alone(kernel: &Summed) -> bool {
    !matches!(kernel.role, Some(Role::Roof | Role::Sweep))
}

fn capitals(level: Level) -> String {
    if level == Level::Shared { level.to_string() } else { level.to_string().to_uppercase() }
}

/// Nothing if the kernel has no FLOP, or no traffic at that level.
fn mark(kernel: &Summed, point: Option<Point>) -> Option<Mark> {
    let Point { intensity, rate } =
        point.filter(|point| point.intensity.is_finite() && point.rate.is_finite())?;
    let share = kernel.work.share_of_roof.map(|share| format!(", {} of its roof", percent(share)));
    let figures =
        format!("{} at {} FLOP/byte{}", flop_rate(rate), digits(intensity), share.unwrap_or_default());
    Some(Mark::at(intensity, rate).hover(format!("{}\n{figures}", kernel_name(&kernel.name, 80))))
}

/// A kernel's labelled mark in the colour of what bounds it, joined to a ring that leaves out its tensor FLOP.
fn marks_of(kernel: &Summed, level: Level, label: String) -> Vec<Line> {
    let Some(whole) = mark(kernel, kernel.point(level)) else { return Vec::new() };
    let hue = if kernel.work.bound == Some(Bound::Memory) { Hue::Memory } else { Hue::Compute };
    let colour = hue.shade(0.85);
    let scalar = mark(kernel, kernel.scalar_point(level)).map(|scalar| {
        let link = Pen { stroke: Stroke::Dashed, ..Pen::line(hue.shade(0.0)) };
        [
            Line::unnamed(link, [scalar.clone(), whole.clone()]),
            Line::unnamed(Pen::marked(colour, Marker::Ring), [scalar]),
        ]
    });
    let own = Line::unnamed(Pen::marked(colour, Marker::Disc), [whole.label(label)]);
    scalar.into_iter().flatten().chain([own]).collect()
}

impl Roofline {
    /// The report's counted kernels under its roofs, or else its GEMMs under the device's peaks.
    fn of(report: &Report) -> Option<Self> {
        let counted = report.results.iter().filter(|record| record.roofline.is_some()).collect_vec();
        if counted.is_empty() { Self::derived(report) } else { Some(Self::measured(report, &counted)) }
    }

    fn measured(report: &Report, counted: &[&Record]) -> Self {
        let all = kernels(report);
        let with_role = |role: Role| all.iter().filter(move |kernel| kernel.role == Some(role));
        let of_kernel = |kernel: &Summed| {
            let level = match kernel.role {
                Some(Role::Ladder) => tightest_level(&kernel.work, &report.roofs).map(|(level, _)| level),
                Some(_) => kernel.work.level,
                None => None,
            };
            let level = level.unwrap_or(Level::Dram);
            let note = if level == Level::Dram { String::new() } else { format!(" ({})", capitals(level)) };
            marks_of(kernel, level, kernel_name(&kernel.name, 28) + &note)
        };
        let single = all.iter().filter(|kernel| stands_alone(kernel)).map(of_kernel);
        let single = single.filter(|lines| !lines.is_empty()).take(MOST_COMBINED).flatten();
        let mut sweep =
            with_role(Role::Sweep).filter_map(|kernel| mark(kernel, kernel.point(Level::Dram))).collect_vec();
        let third = sweep.len() / 3;
        if let Some(mark) = sweep.get_mut(third) {
            mark.label = Some("fp32 sweep".to_owned());
        }
        let sweep = Line::unnamed(
            Pen { stroke: Stroke::Dashed, ..Pen::marked(Hue::Reference.colour(), Marker::Diamond) },
            sweep,
        );
        let device = report.ranks.first().map(|rank| format!(" of {}", shorten(&rank.device.name, 60)));
        Self {
            title: labelled(format!("Kernels under the roofs{}", device.unwrap_or_default()), counted),
            roofs: report.roofs.clone(),
            lines: std::iter::once(sweep).chain(single).collect(),
        }
    }

    /// Each kernel's fastest GEMM of each type, which moves at least its three matrices.
    fn derived(report: &Report) -> Option<Self> {
        let device = &report.ranks.first()?.device;
        let bandwidth = device.peak_bytes_per_second?;
        let gemms = report.measured_cases::<GemmCase>();
        let gemms =
            gemms.filter(|(record, _)| record.device == device.kind && record.status == Status::Passed);
        let fastest_first =
            gemms.sorted_by(|a, b| b.0.rate().unwrap_or(0.0).total_cmp(&a.0.rate().unwrap_or(0.0)));
        let shown =
            fastest_first.unique_by(|(_, case)| (case.kernel, case.dtype)).take(MOST_COMBINED).collect_vec();
        let line = |&(record, &GemmCase { kernel, shape, dtype, .. }): &(&Record, &GemmCase)| {
            let inputs = (shape.m + shape.n) as f64 * shape.k as f64 * dtype.bytes() as f64;
            let output = shape.m as f64 * shape.n as f64 * dtype.output().bytes() as f64;
            let rate = record.rate()?;
            let mark = Mark::at(shape.flops() / (inputs + output), rate);
            let mark = mark
                .hover(format!("{}\n{}", record.name, flop_rate(rate)))
                .label(format!("{kernel} {dtype}"));
            Some(Line::unnamed(Pen::of_kernel(kernel), [mark]))
        };
        let roof = |(_, case): &(&Record, &GemmCase)| {
            let peak = *device.peak_flops_per_second.get(&case.dtype)?;
            Some((Precision::fastest(case.dtype), Roof { ridge: Some(peak / bandwidth), ..peak.into() }))
        };
        let records = shown.iter().map(|(record, _)| *record).collect_vec();
        let name = shorten(&device.name, 40);
        (!shown.is_empty()).then(|| Self {
            title: labelled(
                format!("GEMMs at their least traffic, under the derived peaks of {name}"),
                &records,
            ),
            roofs: Roofs {
                compute: shown.iter().filter_map(roof).collect(),
                memory: [(Level::Dram, bandwidth.into())].into(),
            },
            lines: shown.iter().filter_map(line).collect(),
        })
    }

    fn file(self) -> Result<String> {
        let is_empty = self.lines.iter().all(|line| line.marks.is_empty());
        let title =
            format!("{}{}", self.title, if is_empty { ": no FLOP, or no traffic, to place" } else { "" });
        Chart { title: Some(title), ..self.chart() }.svg()
    }

    fn chart(self) -> Chart {
        let Self { mut roofs, lines, .. } = self;
        roofs.compute.retain(|_, roof| roof.rate > 0.0);
        roofs.memory.retain(|_, roof| roof.rate > 0.0);
        let marks = || lines.iter().flat_map(|line| &line.marks);
        // The margins leave room for labels, and show each roof's corner.
        let ridges = roofs.compute.values().filter_map(|roof| roof.ridge);
        let intensities = marks().map(|mark| mark.x).chain(ridges).flat_map(|x| [x / 6.0, x * 2.0]);
        let has_rings = lines.iter().any(|line| {
            line.marks.iter().any(|mark| mark.label.is_none()) && line.pen.marker == Some(Marker::Ring)
        });
        let rings = if has_rings { "; a ring leaves out the tensor cores' FLOP" } else { "" };
        let title = format!("FLOP per byte of DRAM traffic (or of the level in brackets){rings}");
        let x = Axis::logarithmic(&title, Quantity::Number, intensities);
        let ceilings = roofs.compute.values().map(|roof| roof.rate);
        let slopes = roofs.memory.values().map(|roof| roof.rate * x.low * 1.2);
        let rates = marks().map(|mark| mark.y).chain(ceilings).chain(slopes);
        let y = Axis::logarithmic("rate", Quantity::FlopRate, rates);
        let height = if lines.len() + roofs.compute.len() > FEW { 580 } else { 420 };
        let lines = roof_lines(&roofs, &x, &y).into_iter().chain(lines).collect();
        Chart { width: 1100, height, ..Chart::new(x, y, lines) }
    }
}

/// The slopes of memory, the ceilings of arithmetic, and the ridge of the lowest ceiling.
fn roof_lines(roofs: &Roofs, x: &Axis, y: &Axis) -> Vec<Line> {
    let highest = roofs.compute.values().map(|roof| roof.rate).reduce(f64::max).unwrap_or(y.high);
    let widest = roofs.memory.values().map(|roof| roof.rate).reduce(f64::max);
    let slope = |(&level, &Roof { rate, .. }): (&Level, &Roof)| {
        let ends = [x.low.max(y.low / rate), x.high.min(highest / rate)].map(|x| Mark::at(x, x * rate));
        let also =
            if level == Level::Shared && !roofs.memory.contains_key(&Level::L1) { "L1 and " } else { "" };
        let name = Name::Along(format!("{also}{}: {}", capitals(level), byte_rate(rate)));
        Line { name, ..Line::unnamed(Pen::line(Hue::Memory.shade(0.2)), ends) }
    };
    let ceiling = |(precision, &Roof { rate, .. }): (&Precision, &Roof)| {
        let start = widest.map_or(x.low, |widest| (rate / widest).max(x.low));
        let name = format!("{}: {}", precision.to_string().replace('_', " "), flop_rate(rate));
        Line::named(name, Pen::line(Hue::Compute.shade(0.1)), [Mark::at(start, rate), Mark::at(x.high, rate)])
    };
    let lowest = roofs.compute.values().min_by(|a, b| a.rate.total_cmp(&b.rate));
    let ridge = lowest.and_then(|roof| {
        let ridge = roof.ridge?;
        let foot = Mark::at(ridge, y.low).label(format!("ridge {}", digits(ridge)));
        Some(Line::unnamed(Pen::guide(), [foot, Mark::at(ridge, roof.rate)]))
    });
    roofs.memory.iter().map(slope).chain(roofs.compute.iter().map(ceiling)).chain(ridge).collect()
}
