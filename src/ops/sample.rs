//! `NibbleSample`, our own operator, which draws tokens. Its byte tensors hold the structures of `nibble_sampling.h`.

use super::planner::Planner;
use super::schema::{Checked, Schema};
use super::shape::{expect_dims, int32};
use super::{Element, Node, Operator, Output, Setup, Shape, Tensor, at_most, product};
use crate::backend::{Kernel, Pointer, Transfer, Work, abi, type_code};
use crate::error::{Error, Result};

pub const SCHEMA: Schema = Schema::own(&INPUTS, &[Output::Of(Element::U8); 3], check);

const INPUTS: [&str; 4] = ["logits", "settings", "cursors", "adjustments"];
const LOGITS: usize = 0;
const SETTINGS: usize = 1;
const CURSORS: usize = 2;
const ADJUSTMENTS: usize = 3;
/// The other outputs are the new cursors and adjustments, which may lie on the old ones.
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
    for place in [SETTINGS, CURSORS, ADJUSTMENTS] {
        node.input(place)?.expect_element(Element::U8)?;
    }
    if node.outputs != [true; 3] {
        return Err(Error::Invalid("expected three outputs: draws, cursors and adjustments".into()));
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
        let adjusted_rows = if planner.tensor(ADJUSTMENTS)?.bytes > 0 { rows } else { 0 };
        let settings = records(planner, SETTINGS, [rows, size_of::<abi::Settings>()])?;
        let cursors = records(planner, CURSORS, [rows, size_of::<abi::Cursor>()])?;
        let adjustments = records(planner, ADJUSTMENTS, [adjusted_rows, vocabulary * size_of::<abi::Adjustment>()])?;
        let chunks = vocabulary.div_ceil(abi::SAMPLE_CHUNK as usize);
        let draws = planner.byte_output(DRAWS, &[rows, size_of::<abi::Draw>()], None)?;
        let sample = abi::Sample {
            logits: logits.address,
            settings: aligned(settings.address)?,
            cursors: updated(planner, CURSORS, &cursors)?,
            adjustments: updated(planner, ADJUSTMENTS, &adjustments)?,
            draws: aligned(draws)?,
            summaries: planner.scratch(product("the logits", &[rows, chunks, abi::SUMMARY_BYTES as usize])?)?,
            rows: int32("the number of rows", rows)?,
            vocabulary: vocabulary as i32,
            type_: type_code(logits.float()),
        };
        planner.launch(sample);
        planner.publish(draws);
        Ok(())
    }
}

fn records(planner: &Planner, place: usize, dims: [usize; 2]) -> Result<Tensor> {
    let tensor = planner.tensor(place)?;
    expect_dims(INPUTS[place], &tensor.dims, &dims).map(|()| tensor)
}

/// The output that goes with the input at `place`, and holds a copy of it. Null if that is empty.
fn updated(planner: &mut Planner, place: usize, input: &Tensor) -> Result<Pointer> {
    let output = planner.byte_output(place - 1, &input.dims, Some(place))?;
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
