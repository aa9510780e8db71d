//! `NibbleSample`, our own operator, which draws tokens. Its byte tensors hold the structures of `nibble_sampling.h`.

use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::shape::{expect_dims, int32};
use super::{Element, Node, Operator, Output, Setup, Shape, Tensor, at_most, product};
use crate::backend::{Kernel, Pointer, Transfer, Work, abi, type_code};
use crate::error::{Error, Result};

pub const SCHEMA: Schema = Schema::own(&INPUTS, &[Output::Of(Element::U8); 3], check);

const INPUTS: [&str; 5] = ["logits", "asks", "masks", "adjustments", "tokens"];
const LOGITS: usize = 0;
const ASKS: usize = 1;
const MASKS: usize = 2;
const ADJUSTMENTS: usize = 3;
const TOKENS: usize = 4;
/// The other outputs are the new adjustments and tokens, which may lie on the old ones.
const DRAWS: usize = 0;

// SAFETY: the header declares it so.
#[allow(unsafe_code)]
unsafe impl Kernel for abi::Sample {
    fn name(&self) -> &'static str {
        "sample"
    }
}

struct Sample;

fn check(node: &Node, _: Setup) -> Checked {
    node.float(&[LOGITS])?;
    for place in [ASKS, MASKS, ADJUSTMENTS, TOKENS] {
        node.input(place)?.expect_element(Element::U8)?;
    }
    if node.outputs != [true; 3] {
        return Err(Error::Invalid("expected three outputs: draws, adjustments and tokens".into()));
    }
    Ok(Box::new(Sample))
}

impl Operator for Sample {
    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let logits = planner.tensor(LOGITS)?;
        let [rows @ (1..), vocabulary @ (1..)] = logits.dims[..] else {
            let found = Shape::of(&logits.dims);
            return Err(Error::Invalid(format!("input logits: expected at least one row of tokens, found {found}")));
        };
        at_most("the vocabulary", vocabulary, 1 << abi::TOKEN_BITS)?;
        let (asks, count) = records(planner, ASKS, size_of::<abi::Ask>())?;
        let (masks, mask_rows) = records(planner, MASKS, vocabulary.div_ceil(32) * size_of::<u32>())?;
        let (adjustments, adjustment_rows) = records(planner, ADJUSTMENTS, vocabulary * size_of::<abi::Adjustment>())?;
        let (tokens, destinations) = records(planner, TOKENS, size_of::<i32>())?;
        let chunks = vocabulary.div_ceil(abi::SAMPLE_CHUNK as usize);
        let draws = planner.byte_output(DRAWS, &[asks.dims[0], size_of::<abi::Draw>()], None)?;
        let sample = abi::Sample {
            logits: logits.address,
            asks: aligned(asks.address)?,
            masks: aligned(masks.address)?,
            adjustments: updated(planner, ADJUSTMENTS, &adjustments)?,
            tokens: updated(planner, TOKENS, &tokens)?,
            draws: aligned(draws)?,
            summaries: planner.scratch(product("the asks", &[asks.dims[0], chunks, abi::SUMMARY_BYTES as usize])?)?,
            count,
            rows: int32("the number of rows", rows)?,
            mask_rows,
            adjustment_rows,
            destinations,
            vocabulary: vocabulary as i32,
            type_: type_code(logits.float()),
        };
        if count > 0 {
            planner.launch(sample);
            planner.publish(draws);
        }
        Ok(())
    }
}

/// An input with rows of `bytes`, and their number.
fn records(planner: &Planner, place: usize, bytes: usize) -> Result<(Tensor, i32)> {
    let tensor = planner.tensor(place)?;
    let rows = tensor.dims.first().copied().unwrap_or(1);
    expect_dims(INPUTS[place], &tensor.dims, &[rows, bytes])?;
    Ok((tensor, int32("the number of records", rows)?))
}

/// The output that goes with the input at `place`, and holds a copy of it. Null if that is empty.
fn updated(planner: &mut Planner, place: usize, input: &Tensor) -> Result<Pointer> {
    let output = planner.byte_output(place - MASKS, &input.dims, Some(place))?;
    if input.bytes == 0 {
        return Ok(Pointer::NULL);
    }
    if output != input.address {
        planner.add_work(Work::Copy(Transfer { to: output, from: input.address, bytes: input.bytes }));
    }
    aligned(output)
}

fn aligned(address: Pointer) -> Result<Pointer> {
    if !address.0.is_multiple_of(align_of::<i32>()) {
        return Err(Error::Invalid("its tensors of bytes must be aligned to 4 bytes".into()));
    }
    Ok(address)
}
