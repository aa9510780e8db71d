//! The check that a GPU gives the experts of a split layer the CPU's very bits.

use super::weights::{Random, Storage, Weights};
use crate::backend::{OneThread, Pointer, Transfer, abi};
use crate::cpu::Experts;
use crate::error::{Error, Result};
use crate::float::Float;
use crate::gpu::mixture::Mixture;
use crate::gpu::offload::Twin;
use crate::gpu::rows::Rows;
use crate::gpu::{Allocation, Device, Kind, int, weights};
use crate::problem::{self, Shared};
use crate::quant::Format;
use crate::quant::gpu::Layout;
use crate::quant::native::ScaleType;

const TOKENS: usize = 3;
/// Both are padded, and the first takes the kernel more than one round.
const HIDDEN: usize = 800;
const INTER: usize = 96;

/// A small layer with one expert, which takes the same ways through the kernels as another layer.
#[derive(Debug)]
pub struct Sample {
    problem: problem::Moe,
    storages: [Storage; 2],
}

impl Sample {
    pub fn like(problem: &problem::Moe, layouts: &[Layout; 2]) -> Self {
        let storage = |layout: &Layout| match (layout.format, if layout.group_shift == 4 { 16 } else { 32 }) {
            (Format::Float(_), _) => Storage::Floats,
            (_, block) if layout.is_fp4 => Storage::Fp4 { scale_type: ScaleType::E4m3, block },
            (Format::Int(int), block) => Storage::Int { code: int.code, block, has_zeros: int.has_zeros },
        };
        Self {
            problem: problem::Moe {
                experts: 1,
                hidden: HIDDEN,
                inter: INTER,
                top_k: 1,
                shared: Shared::NONE,
                ..*problem
            },
            storages: layouts.each_ref().map(storage),
        }
    }

    pub fn check(&self, device: &'static Device) -> Result<()> {
        let (problem, random) = (self.problem, &mut Random::new(self.problem.float));
        let fc1 = Weights::new(random, self.storages[0], [1, INTER * problem.activation.inputs_per_value(), HIDDEN]);
        let fc2 = Weights::new(random, self.storages[1], [1, HIDDEN, INTER]);
        let (fc1, fc2, x) = (&fc1.view(), &fc2.view(), random.floats(TOKENS * HIDDEN, |_, value| value));
        let layouts = Mixture::sources(&problem, [fc1, fc2], 1.0, 1).map(|each| each.layout(Kind::Cuda, problem.float));

        let mut expected = vec![0.0; TOKENS * HIDDEN];
        let experts = Experts::new(problem, [(&layouts[0].on_host(), fc1), (&layouts[1].on_host(), fc2)], &[])?;
        experts.run(&OneThread, &x, &[0; TOKENS], &mut expected)?;

        let upload = |layout, projection| weights::Weights::upload(device, layout, projection, true);
        let uploaded = [upload(&layouts[0], fc1)?, upload(&layouts[1], fc2)?];
        let Some(twin) = Twin::new(device, problem, &layouts, uploaded.each_ref().map(|each| each.view))? else {
            return Ok(());
        };
        let found = self.run(device, &twin, &x)?;
        match found.iter().zip(&expected).find(|(found, expected)| found.to_bits() != expected.to_bits()) {
            Some((found, expected)) => {
                Err(Error::Runtime(format!("it gives {found:e} where the CPU gives {expected:e}")))
            }
            None => Ok(()),
        }
    }

    fn run(&self, device: &'static Device, twin: &Twin, x: &[u8]) -> Result<Vec<f32>> {
        let upload = |bytes: &[u8]| {
            let memory = Allocation::new(device, bytes.len())?;
            memory.upload(0, bytes).map(|()| memory)
        };
        let mut found = vec![f32::NAN; TOKENS * HIDDEN];
        let (input, output) = (upload(x)?, upload(bytemuck::cast_slice(&found))?);
        // Its first field serves as the expert's place, too.
        let tile = upload(bytemuck::cast_slice(&[0, 0, int(TOKENS), 0]))?;
        let tiles = abi::PlacedTiles { tiles: tile.pointer(), places: tile.pointer(), tile_slots: 1, host_places: 0 };
        let rows = |memory: &Allocation, float| Rows::of_tensor(memory.pointer(), float, HIDDEN, &(0..TOKENS));
        let back = Transfer { to: Pointer::of(&raw mut found[..]), from: output.pointer(), bytes: output.bytes() };
        let stream = device.stream()?;
        // SAFETY: the stream is the device's, and every array has the sizes that are stated.
        unsafe {
            twin.launch(
                stream,
                (tiles, Pointer::NULL),
                [rows(&input, self.problem.float), rows(&output, Float::F32)],
                |_| Ok(None),
            )?;
            device.copy_and_wait(stream, &[back])?;
        }
        Ok(found)
    }
}
