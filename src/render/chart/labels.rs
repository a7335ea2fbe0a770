//! Where labels go, so that none covers another label or a mark.

use std::f64::consts::TAU;

use itertools::Itertools;

pub const FONT_SIZE: f64 = 12.0;
pub const LINE_HEIGHT: f64 = 15.0;
/// How far from its mark a label may go. Beyond the first distance, a line joins the two.
const DISTANCES: [f64; 7] = [8.0, 20.0, 34.0, 52.0, 74.0, 100.0, 135.0];
const DIRECTIONS: u32 = 16;
/// A label moves up to this many pixels rather than cross a line.
const CROSSING_COST: f64 = 45.0;
/// The line to a label passes through another label only where the mark would otherwise have no name.
const BLOCKED_COST: f64 = 1000.0;
/// Lines and slanted text are checked at points this far apart.
const STRIDE: f64 = 5.0;

/// The most that `text` can measure. The reader's font is unknown, so these are the widths of a wide one, DejaVu Sans.
pub fn text_width(text: &str) -> f64 {
    let ems = |letter: char| match letter {
        'i' | 'j' | 'l' | ' ' | '.' | ',' | ':' | '/' | 'I' => 0.34,
        'f' | 'r' | 't' | '-' | '(' | ')' | '[' | ']' => 0.42,
        'm' | 'w' | 'M' | 'W' | '%' | '@' => 1.0,
        'a'..='z' | '0'..='9' | '_' => 0.64,
        'A'..='Z' => 0.76,
        _ if letter.is_ascii() => 0.84,
        _ => 1.05,
    };
    FONT_SIZE * text.chars().map(ems).sum::<f64>()
}

/// A place in the picture, from its top left corner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pixel {
    pub x: f64,
    pub y: f64,
}

impl Pixel {
    fn distance(self, other: Self) -> f64 {
        (other.x - self.x).hypot(other.y - self.y)
    }

    fn moved(self, angle: f64, distance: f64) -> Self {
        Self { x: self.x + distance * angle.cos(), y: self.y + distance * angle.sin() }
    }

    fn angle_to(self, other: Self) -> f64 {
        (other.y - self.y).atan2(other.x - self.x)
    }

    /// Points along the way to `end`.
    fn path_to(self, end: Self) -> impl Iterator<Item = Self> {
        let strides = (self.distance(end) / STRIDE).ceil().max(1.0);
        let stride = self.distance(end) / strides;
        (0..=strides as u32).map(move |count| self.moved(self.angle_to(end), f64::from(count) * stride))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Area {
    pub centre: Pixel,
    pub width: f64,
    pub height: f64,
}

impl Area {
    fn square(centre: Pixel, side: f64) -> Self {
        Self { centre, width: side, height: side }
    }

    fn overlaps(&self, other: &Self) -> bool {
        2.0 * (self.centre.x - other.centre.x).abs() < self.width + other.width
            && 2.0 * (self.centre.y - other.centre.y).abs() < self.height + other.height
    }

    fn contains(&self, other: &Self) -> bool {
        2.0 * (self.centre.x - other.centre.x).abs() <= self.width - other.width
            && 2.0 * (self.centre.y - other.centre.y).abs() <= self.height - other.height
    }

    fn covers(&self, point: Pixel) -> bool {
        self.contains(&Self::square(point, 0.0))
    }
}

/// Where a label went. It is anchored at the end that is nearest to what it names, since its real width is unknown.
pub struct Placed {
    pub anchor: Pixel,
    /// SVG's `text-anchor`.
    pub alignment: &'static str,
    pub degrees: f64,
    /// The far end of a line from the mark, if the label is not right beside it.
    pub leader: Option<Pixel>,
}

/// Places labels one at a time, each in the best place that is still free.
pub struct Placer {
    bounds: Area,
    marks: Vec<Area>,
    labels: Vec<Area>,
    lines: Vec<Pixel>,
}

impl Placer {
    pub fn new(bounds: Area) -> Self {
        Self { bounds, marks: Vec::new(), labels: Vec::new(), lines: Vec::new() }
    }

    pub fn avoid_mark(&mut self, centre: Pixel) {
        self.marks.push(Area::square(centre, 10.0));
    }

    pub fn avoid_line(&mut self, start: Pixel, end: Pixel) {
        self.lines.extend(start.path_to(end));
    }

    fn is_free(&self, area: &Area) -> bool {
        self.bounds.contains(area) && !self.labels.iter().chain(&self.marks).any(|taken| taken.overlaps(area))
    }

    fn crossing_cost(&self, areas: &[Area]) -> f64 {
        let crosses = areas.iter().any(|area| self.lines.iter().any(|&point| area.covers(point)));
        if crosses { CROSSING_COST } else { 0.0 }
    }

    /// A level label near `mark`, unless there is no room.
    pub fn beside(&mut self, mark: Pixel, text: &str) -> Option<Placed> {
        let width = text_width(text) + 2.0;
        let candidate = |(distance, direction): (f64, u32)| {
            let angle = TAU * f64::from(direction) / f64::from(DIRECTIONS);
            let tip = mark.moved(angle, distance);
            let side = |part: f64| if part.abs() < 0.1 { 0.0 } else { part.signum() };
            let across = side(angle.cos());
            let anchor = Pixel { x: tip.x, y: tip.y + side(angle.sin()) * LINE_HEIGHT / 2.0 };
            let area = Area {
                centre: Pixel { x: anchor.x + across * width / 2.0, ..anchor },
                width,
                height: LINE_HEIGHT,
            };
            let leader = (distance > DISTANCES[0]).then_some(tip);
            let is_blocked =
                |tip| mark.path_to(tip).any(|point| self.labels.iter().any(|label| label.covers(point)));
            if !self.is_free(&area) {
                return None;
            }
            let alignment = if across > 0.0 {
                "start"
            } else if across < 0.0 {
                "end"
            } else {
                "middle"
            };
            // Another mark beside the label, or on the way to it, would seem to be the one that it names.
            let misleads = |other: &Area| {
                other.centre.distance(mark) > 3.0
                    && (other.centre.distance(tip) < 14.0
                        || mark.path_to(tip).skip(2).any(|point| other.covers(point)))
            };
            let doubt = if self.marks.iter().any(misleads) { CROSSING_COST / 2.0 } else { 0.0 };
            let blocked = if leader.is_some_and(is_blocked) { BLOCKED_COST } else { 0.0 };
            let cost = distance + doubt + blocked + self.crossing_cost(&[area]) + 3.0 * angle.sin().abs();
            Some((cost, area, Placed { anchor, alignment, degrees: 0.0, leader }))
        };
        let candidates = DISTANCES.into_iter().cartesian_product(0..DIRECTIONS).filter_map(candidate);
        let (_, area, placed) = candidates.min_by(|a, b| a.0.total_cmp(&b.0))?;
        self.labels.push(area);
        if let Some(tip) = placed.leader {
            self.avoid_line(mark, tip);
        }
        Some(placed)
    }

    /// A label that runs beside a line, as near to its `start` as there is room.
    pub fn along(&mut self, start: Pixel, end: Pixel, text: &str) -> Option<Placed> {
        let angle = start.angle_to(end);
        let width = text_width(text);
        let room = start.distance(end) - width;
        let offsets = (1..).map(|count| 12.0 * f64::from(count)).take_while(|&offset| offset < room);
        let candidate = |(offset, side): (f64, f64)| {
            let beside = |distance: f64| start.moved(angle, offset).moved(angle + side * TAU / 4.0, distance);
            let chain_from = |first: Pixel| {
                first.path_to(first.moved(angle, width)).map(|point| Area::square(point, 14.0)).collect_vec()
            };
            let anchor = beside(10.5);
            let chain = chain_from(anchor);
            // Between two close lines, a label could belong to either.
            let doubt = self.crossing_cost(&chain_from(beside(24.0))) / 3.0;
            let is_free = chain.iter().all(|area| self.is_free(area));
            is_free.then(|| (offset / 20.0 + side + doubt + self.crossing_cost(&chain), chain, anchor))
        };
        let candidates = offsets.cartesian_product([-1.0, 1.0]).filter_map(candidate);
        let (_, chain, anchor) = candidates.min_by(|a, b| a.0.total_cmp(&b.0))?;
        self.labels.extend(chain);
        Some(Placed { anchor, alignment: "start", degrees: angle.to_degrees(), leader: None })
    }
}

/// Heights for a column of labels: near the `wanted` ones, which ascend, a line apart, and from `top` to `bottom`.
pub fn stack(wanted: &[f64], top: f64, bottom: f64) -> Vec<f64> {
    /// Labels that touch, and so move together.
    struct Block {
        count: usize,
        sum_wanted: f64,
    }
    let start = |block: &Block| {
        let length = LINE_HEIGHT * (block.count - 1) as f64;
        (block.sum_wanted / block.count as f64 - length / 2.0).min(bottom - length).max(top)
    };
    let mut blocks: Vec<Block> = Vec::new();
    for &height in wanted {
        let mut block = Block { count: 1, sum_wanted: height };
        while let Some(above) =
            blocks.pop_if(|above| start(above) + LINE_HEIGHT * above.count as f64 > start(&block))
        {
            block =
                Block { count: above.count + block.count, sum_wanted: above.sum_wanted + block.sum_wanted };
        }
        blocks.push(block);
    }
    blocks
        .iter()
        .flat_map(|block| (0..block.count).map(|row| start(block) + LINE_HEIGHT * row as f64))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_of_marks_in_one_spot_stay_apart_until_there_is_no_room() {
        let centre = Pixel { x: 300.0, y: 200.0 };
        let mut placer = Placer::new(Area { centre, width: 600.0, height: 400.0 });
        placer.avoid_mark(centre);
        let placed = (0..200).filter_map(|_| placer.beside(centre, "a_kernel")).count();
        assert!((8..200).contains(&placed), "{placed}");
        assert!(placer.labels.iter().array_combinations().all(|[a, b]| !a.overlaps(b)));
    }

    #[test]
    fn a_stack_spreads_only_the_labels_that_touch() {
        assert_eq!(stack(&[0.0, 1.0, 100.0, 200.0, 200.0], 10.0, 400.0), [10.0, 25.0, 100.0, 192.5, 207.5]);
    }
}
