//! Lanes of boxes over one axis of time.

use maud::{Markup, html};

use super::{Axis, Hue, css_percent, stretch, text_width};
use crate::types::units::{Quantity, seconds};

/// About how wide a timeline is, and how much of that an operation needs to show the start of a long name.
const TRACK_PIXELS: f64 = 950.0;
const NAME_PIXELS: f64 = 50.0;

/// One box, with its times in seconds.
pub struct Stretch<'a> {
    pub name: &'a str,
    /// What resting the pointer on it shows, above its times.
    pub hover: String,
    pub start: f64,
    pub end: f64,
    pub hue: Hue,
}

/// Each lane has a name. Without any box there is no picture.
pub fn lanes(lanes: &[(String, Vec<Stretch>)]) -> Option<Markup> {
    let end = lanes.iter().flat_map(|(_, boxes)| boxes).map(|one| one.end).reduce(f64::max)?;
    let axis = Axis::linear("time", Quantity::Seconds, 0.0..end);
    Some(html! {
        div.rows.timeline {
            @for (name, boxes) in lanes {
                span { (name) }
                span.track {
                    @for Stretch { name, hover, start, end, hue } in boxes {
                        @let share = axis.share(end - start);
                        i style=(stretch(axis.share(*start), share, *hue))
                            title={ (hover) "\n" (seconds(end - start)) " from " (seconds(*start)) } {
                                @if share * TRACK_PIXELS > NAME_PIXELS.min(text_width(name) + 6.0) { (name) }
                            }
                    }
                }
            }
            span { small { (axis.title) } }
            div.ruler {
                @for tick in &axis.ticks {
                    small style={ "left:" (css_percent(axis.share(tick.value))) } { (tick.label) }
                }
            }
        }
    })
}
