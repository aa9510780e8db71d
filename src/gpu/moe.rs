//! A prepared `QMoE` or `MoE` whose experts are all on the device.

use std::any::Any;
use std::sync::Arc;

use super::mixture::Mixture;
use super::pass::{Pass, Sorting};
use super::token::{Beside, Token};
use super::{Context, Dense, Device, Pointer};
use crate::backend::{Layer, LayerInputs};
use crate::error::Result;
use crate::gpu::plan::scratch::chunks;
use crate::problem;
use crate::quant::Projection;

pub struct Moe {
    pub(super) mixture: Mixture,
    token: Option<Box<Token>>,
}

impl Moe {
    /// The output is multiplied by `factor`.
    pub fn new(
        device: &'static Device,
        problem: problem::Moe,
        weights: [&Projection; 2],
        factor: f32,
        forced: &[String],
    ) -> Result<Self> {
        let mixture = Mixture::new(device, problem, Mixture::sources(&problem, weights, factor, 0), forced)?;
        Ok(Self { token: Token::new(device, &problem, &mixture.gemms)?.map(Box::new), mixture })
    }

    /// Forces other variants on the same weights, for the planner's sweep.
    pub fn force(&mut self, forced: &[String]) -> Result<()> {
        let Mixture { device, problem, gemms, .. } = &mut self.mixture;
        gemms.force(forced)?;
        self.token = Token::new(device, problem, gemms)?.map(Box::new);
        Ok(())
    }
}

impl Layer for Moe {
    fn weight_bytes(&self) -> usize {
        self.mixture.gemms.weight_bytes()
    }

    fn beside(self: Arc<Self>, mlp: [Arc<dyn Layer>; 2]) -> Option<Arc<dyn Layer>> {
        let [up, down] = mlp.each_ref().map(|layer| (&**layer as &dyn Any).downcast_ref::<Dense>());
        let token = self.token.as_ref()?.beside([up?, down?])?;
        Some(Arc::new(Beside { token, moe: self, _mlp: mlp }))
    }

    /// Enqueues the work, and neither allocates nor waits once it has run with as many tokens on this stream.
    unsafe fn launch(&self, context: &Context, tokens: usize, inputs: LayerInputs, output: Pointer) -> Result<()> {
        let mixture = &self.mixture;
        mixture.expect_inputs(tokens, &inputs)?;
        if let Some(token) = self.token.as_ref().filter(|_| tokens == 1 && inputs.x.0.is_multiple_of(16)) {
            // SAFETY: the caller's promise.
            return unsafe { token.run(context, mixture.choice(&inputs, &(0..1)), inputs, output) };
        }
        for range in chunks(tokens, mixture.chunk_tokens) {
            let pass = Pass::new(mixture, context, (&inputs, output), &range, Sorting::IfNeeded)?;
            // SAFETY: the caller's promise, for some of the tokens.
            unsafe {
                pass.multiply(&|| pass.sort(), &|_, gemm, input, grouping, to| {
                    gemm.launch(context, input, grouping, to)
                })?;
                pass.combine()?;
            }
        }
        Ok(())
    }
}
