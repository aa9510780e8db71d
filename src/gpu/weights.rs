//! A projection's weights on the device.

use super::device::Device;
use super::slabs::Share;
use super::{Pointer, abi, int};
use crate::error::Result;
use crate::quant::Projection;
use crate::quant::gpu::{Layout, Section};

pub struct Weights {
    pub view: abi::Weights,
    /// `None` if there are no experts.
    _memory: Option<Share>,
}

impl Weights {
    /// The weights have arrived when this returns, so any stream may read them. Multipliers and biases that change
    /// nothing are left out, unless other experts may take the places of these.
    pub fn upload(device: &'static Device, layout: &Layout, projection: &Projection, may_change: bool) -> Result<Self> {
        if layout.experts == 0 {
            return Ok(Self { view: view(layout, Pointer::NULL), _memory: None });
        }
        let memory = device.weight_slabs.take(device, layout.bytes())?;
        let needs = layout.pack(projection, &|offset, data| memory.upload(offset, data))?;
        let mut view = view(layout, memory.pointer());
        for (array, is_needed) in [(&mut view.multipliers, needs.multipliers), (&mut view.biases, needs.biases)] {
            if !(is_needed || may_change) {
                *array = Pointer::NULL;
            }
        }
        Ok(Self { view, _memory: Some(memory) })
    }
}

/// Of weights that begin at `start`.
pub fn view(layout: &Layout, start: Pointer) -> abi::Weights {
    let locate = |section| layout.offset(section).map_or(Pointer::NULL, |offset| start.at(offset));
    abi::Weights {
        values: locate(Section::Values),
        scales: locate(Section::Scales),
        zeros: locate(Section::Zeros),
        multipliers: locate(Section::Multipliers),
        biases: locate(Section::Biases),
        experts: int(layout.experts),
        channels: int(layout.channels),
        depth: int(layout.depth),
        group_shift: layout.group_shift.cast_signed(),
        groups: int(layout.groups),
        prescaled: layout.prescaled.into(),
    }
}
