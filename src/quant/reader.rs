//! Reads the weights of any format as f32, a channel at a time.

use super::{FloatBuffer, Format, Projection, zeroed};
use crate::error::Result;

pub struct WeightReader<'a> {
    projection: &'a Projection<'a>,
    floats: FloatBuffer,
    codes: Vec<u8>,
    scales: Vec<f32>,
    zeros: Vec<u8>,
    weights: Vec<f32>,
}

impl<'a> WeightReader<'a> {
    pub fn new(projection: &'a Projection<'a>) -> Result<Self> {
        let depth = projection.depth();
        let groups = if let Format::Int(int) = projection.format() { int.groups(depth) } else { 0 };
        let (floats, scales, zeros) = (FloatBuffer::new(projection)?, zeroed(groups)?, zeroed(groups)?);
        Ok(Self { projection, floats, codes: zeroed(depth)?, scales, zeros, weights: zeroed(depth)? })
    }

    pub fn read(&mut self, expert: usize, channel: usize) -> &[f32] {
        let channel = self.projection.channel(expert, channel);
        let Format::Int(int) = self.projection.format() else {
            channel.floats(&mut self.floats).read(0, &mut self.weights);
            return &self.weights;
        };
        channel.read_scales(&mut self.scales);
        channel.read_zeros(&mut self.zeros);
        let codes = channel.codes(&mut self.codes);
        for (k, weight) in self.weights.iter_mut().enumerate() {
            let group = int.block.map_or(0, |block| k / block);
            *weight = (f32::from(int.code.unpack(codes, k)) - f32::from(self.zeros[group])) * self.scales[group];
        }
        &self.weights
    }
}
