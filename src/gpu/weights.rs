//! A projection's weights on the device.

use super::device::Device;
use super::slabs::Share;
use super::{Pointer, abi, int};
use crate::error::Result;
use crate::quant::Projection;
use crate::quant::gpu::{Layout, Section};

pub struct Weights {
    pub view: abi::Weights,
    _memory: Share,
}

impl Weights {
    /// The weights have arrived when this returns, so any stream may read them.
    pub fn upload(device: &'static Device, layout: &Layout, projection: &Projection) -> Result<Self> {
        let memory = device.weight_slabs.take(device, layout.bytes())?;
        let needs = layout.pack(projection, &|offset, data| memory.upload(offset, data))?;
        let locate = |section, needed: bool| match layout.offset(section) {
            Some(offset) if needed => memory.pointer().at(offset),
            _ => Pointer::NULL,
        };
        let view = abi::Weights {
            values: locate(Section::Values, true),
            scales: locate(Section::Scales, true),
            zeros: locate(Section::Zeros, true),
            multipliers: locate(Section::Multipliers, needs.multipliers),
            biases: locate(Section::Biases, needs.biases),
            experts: int(layout.experts),
            channels: int(layout.channels),
            depth: int(layout.depth),
            group_shift: layout.group_shift.cast_signed(),
            groups: int(layout.groups),
            prescaled: layout.prescaled.into(),
        };
        Ok(Self { view, _memory: memory })
    }
}
