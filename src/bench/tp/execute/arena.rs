//! The memory that schedules take turns in.

use std::{mem, rc::Rc};

use anyhow::Result;

use crate::{
    cluster::comm::allocate_for_peers,
    device::{Allocation, Device, Matrix},
    error::skip,
    layer::{Buffer, Location, Schedule},
};

/// Buffers start on multiples of this, where copies and cuBLAS are at their fastest.
const ALIGNMENT: usize = 1024;

/// Bytes of memory. A count that overflows is `usize::MAX`.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    pub device: usize,
    pub host: usize,
}

impl Footprint {
    /// Enough for any one of these schedules.
    pub fn of<'a>(schedules: impl IntoIterator<Item = &'a Schedule>) -> Self {
        schedules.into_iter().map(|schedule| Placement::of(&schedule.buffers).footprint).fold(
            Self::default(),
            |most, own| Self { device: most.device.max(own.device), host: most.host.max(own.host) },
        )
    }
}

/// Where a schedule's buffers lie in an arena.
pub struct Placement {
    /// Each buffer's offset in the allocation of its location.
    pub offsets: Vec<usize>,
    footprint: Footprint,
}

impl Placement {
    pub fn of(buffers: &[Buffer]) -> Self {
        let mut footprint = Footprint::default();
        let place = |buffer: &Buffer| {
            let end = match buffer.location {
                Location::Device => &mut footprint.device,
                Location::PinnedHost => &mut footprint.host,
            };
            let bytes = Matrix::footprint([buffer.rows, buffer.cols], buffer.dtype);
            mem::replace(
                end,
                end.saturating_add(bytes.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX)),
            )
        };
        Self { offsets: buffers.iter().map(place).collect(), footprint }
    }
}

/// Memory for one schedule at a time. Peers map the device's part as a whole.
pub struct Arena {
    device: Rc<dyn Allocation>,
    host: Rc<dyn Allocation>,
}

impl Arena {
    pub fn new(device: &dyn Device, bytes: Footprint) -> Result<Self> {
        if bytes.device.max(bytes.host) > isize::MAX as usize {
            skip!("the layer exceeds the address space");
        }
        Ok(Self {
            device: allocate_for_peers(device, bytes.device)?,
            host: device.allocate_pinned(bytes.host.max(1))?,
        })
    }

    pub fn memory(&self, location: Location) -> &Rc<dyn Allocation> {
        match location {
            Location::Device => &self.device,
            Location::PinnedHost => &self.host,
        }
    }
}
