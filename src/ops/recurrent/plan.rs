//! A recurrence's sizes and its launch. That depends only on shapes and addresses, so one plan serves every step.

use std::ops::Range;

use super::packing::{self, CUMULATIVE};
use super::recurrence::{
    BIASES, CONVOLUTION_PAST, CONVOLUTION_PRESENT, DECAY, GAIN, GATE, RATE, Recurrence, SCALES, SKIPS, Source,
};
use super::{by_token, wrong_rank};
use crate::backend::{Pointer, abi, type_code};
use crate::error::{Error, Result};
use crate::ops::planner::{Id, Planner};
use crate::ops::shape::{expect_dims, int32};
use crate::ops::{Dims, Loader, Node, Operator, product, with_width};

struct Sizes {
    /// The axes of the batch and the tokens, or one for both.
    lead: Dims,
    batch: usize,
    /// Of each sequence, or of all if they are packed.
    tokens: usize,
    packing: abi::Packing,
    /// Of the query, the key and the value, in their rows.
    columns: [Range<usize>; 3],
    heads: usize,
    value_size: usize,
    state: [usize; 4],
}

impl Operator for Recurrence {
    fn load(&mut self, nodes: &[Node], loader: &Loader) -> Result<()> {
        self.convolution.as_mut().map_or(Ok(()), |convolution| convolution.load(&nodes[1..], loader))
    }

    fn arrange(&self, inputs: &mut Vec<Option<Id>>) {
        self.packing.iter().for_each(|packing| packing.arrange(inputs));
    }

    fn may_leave_on_device(&self, place: usize) -> bool {
        place >= CUMULATIVE
    }

    fn reads_rows(&self, place: usize) -> bool {
        [0, 1, 2, DECAY, RATE, GATE].contains(&place)
    }

    fn plan(&self, planner: &mut Planner) -> Result<()> {
        let (sizes, float) = (self.sizes(planner)?, planner.tensor(0)?.float());
        let Sizes { batch, tokens, heads, value_size, .. } = sizes;
        let mut launch = abi::Recurrence {
            packing: sizes.packing,
            past: planner.address(self.past()),
            present: packing::present(planner, self.packing, [self.past(), 1], self.state_type, &sizes.state)?,
            type_: type_code(float),
            state_type: type_code(self.state_type),
            batch: batch as i32,
            tokens: int32("the number of tokens", tokens)?,
            heads: heads as i32,
            query_heads: (sizes.columns[0].len() / self.key_size) as i32,
            key_heads: (sizes.columns[1].len() / self.key_size) as i32,
            key_size: self.key_size as i32,
            value_size: value_size as i32,
            key_major: self.is_key_major().into(),
            corrects: self.corrects.into(),
            past_is_older: self.past_is_given.into(),
            epsilon: self.epsilon,
            key_scale: self.key_scale,
            scale: self.scale,
            // The back end chooses its method and its scratch.
            ..self.gates(planner, &sizes)?
        };
        [launch.query, launch.key, launch.value] = self.sources(planner, &sizes, &mut launch.convolution)?;
        let width = heads * value_size;
        if let Some(norm) = self.norm {
            let gate = planner.tensor(GATE)?;
            let dims = [&sizes.lead[..], &[width]].concat();
            if gate.bytes / float.bytes() != product("the output", &dims)? {
                expect_dims("gate", &gate.dims, &dims)?;
            }
            launch.output = planner.scratch(gate.bytes)?;
            launch.norm = norm.describe(planner, launch.output, [GAIN, GATE], [width, value_size])?;
        } else {
            let last: &[usize] = if self.is_key_major() { &[width] } else { &[heads, value_size] };
            launch.output = planner.output(0, float, &[&sizes.lead, last].concat())?;
        }
        if batch > 0 {
            planner.launch(launch);
        }
        Ok(())
    }
}

impl Recurrence {
    fn sizes(&self, planner: &mut Planner) -> Result<Sizes> {
        let (query, past) = (planner.tensor(0)?.dims, planner.optional(self.past()).map(|past| past.dims));
        let is_key_major = self.is_key_major();
        let state_name = if is_key_major { "past_state" } else { "initial_state" };
        let row_axes = if self.source == Source::Separate && !is_key_major { 2 } else { 1 };
        let lead = match query.len().checked_sub(row_axes) {
            Some(axes @ 1..=2) if axes == 2 || !is_key_major || self.packing.is_some() => {
                Dims::from_slice(&query[..axes])
            }
            _ => return Err(wrong_rank("query", &(2 + row_axes).to_string(), &query)),
        };
        // The batch, the heads and the value size of a value-major state.
        let of_past = || match past.as_deref() {
            Some(&[batch, heads, value_size, _]) => Ok([batch, heads, value_size]),
            Some(dims) => Err(wrong_rank(state_name, "4", dims)),
            None => Err(Error::Invalid("input initial_state is missing, and nothing else gives the batch".into())),
        };
        let rows = product("the query", &lead)?;
        let ((batch, packing), tokens) = match (self.packing, &lead[..]) {
            (Some(packing), _) => (packing.describe(planner, &lead, self.past())?, rows),
            (None, &[batch, tokens]) => (packing::uniform(batch)?, tokens),
            (None, _) => {
                let batch = of_past()?[0];
                if !rows.is_multiple_of(batch) {
                    return Err(Error::Invalid(format!("{rows} tokens do not divide among {batch} sequences")));
                }
                (packing::uniform(batch)?, rows / batch.max(1))
            }
        };

        let width = query[query.len() - 1];
        let (columns, heads) = match &self.source {
            Source::Separate => self.separate_columns(planner, &lead)?,
            Source::Parts(columns) => (columns.clone(), of_past()?[1]),
            Source::Packed => {
                let [_, heads, value_size] = of_past()?;
                let keys = width.saturating_sub(product("the state", &[heads, value_size])?) / 2;
                ([0..keys, keys..2 * keys, 2 * keys..width], heads)
            }
        };
        let ([queries, keys, values], key_size) = (columns.clone().map(|range| range.len()), self.key_size);
        let [query_heads, heads] = self.stated_heads.unwrap_or([keys / key_size, heads]);
        let is_shared = |width: usize| width > 0 && width.is_multiple_of(key_size) && heads % (width / key_size) == 0;
        if !(values > 0
            && heads > 0
            && values % heads == 0
            && is_shared(keys)
            && is_shared(queries)
            && queries / key_size == query_heads)
        {
            return Err(Error::Invalid(format!(
                "a query, a key and a value of {queries}, {keys} and {values} channels do not suit {heads} heads with keys of {key_size}"
            )));
        }
        int32("a token's channels", queries.max(keys).max(values))?;
        let (value_size, slots) = (values / heads, packing.slots as usize);
        let state =
            if is_key_major { [slots, heads, key_size, value_size] } else { [slots, heads, value_size, key_size] };
        past.map_or(Ok(()), |past| expect_dims(state_name, &past, &state))?;
        Ok(Sizes { lead, batch, tokens, packing, columns, heads, value_size, state })
    }

    /// And the heads, if the value has an axis for them.
    fn separate_columns(&self, planner: &Planner, lead: &[usize]) -> Result<([Range<usize>; 3], usize)> {
        let rank = planner.tensor(0)?.dims.len();
        let columns = |place: usize, name: &str| {
            let dims = planner.tensor(place)?.dims;
            if dims.len() != rank {
                return Err(wrong_rank(name, &rank.to_string(), &dims));
            }
            let expected = [lead, &dims[lead.len()..]].concat();
            let is_key = place < 2 && !self.is_key_major();
            expect_dims(name, &dims, &with_width(&expected, if is_key { self.key_size } else { dims[rank - 1] }))?;
            Ok(0..product(name, &dims[lead.len()..])?)
        };
        Ok(([columns(0, "query")?, columns(1, "key")?, columns(2, "value")?], planner.tensor(2)?.dims[lead.len()]))
    }

    /// The query, the key and the value. They may lie in the output of a `convolution`, which this then fills in.
    fn sources(
        &self,
        planner: &mut Planner,
        sizes: &Sizes,
        convolution: &mut abi::Convolution,
    ) -> Result<[abi::ByToken; 3]> {
        if self.source == Source::Separate {
            let mut own = |place: usize| by_token(planner, place, sizes.columns[place].len());
            return Ok([own(0)?, own(1)?, own(2)?]);
        }
        let input = planner.tensor(0)?;
        let width = input.dims[input.dims.len() - 1];
        let mut whole = by_token(planner, 0, width)?;
        if let Some(before) = &self.convolution {
            let output = planner.scratch(input.bytes)?;
            *convolution =
                abi::Convolution { output, ..before.describe(planner, CONVOLUTION_PAST, CONVOLUTION_PRESENT)? };
            whole = abi::ByToken { data: output, stride: width as i64 };
        }
        let part =
            |range: Range<usize>| abi::ByToken { data: whole.data.at(range.start * input.float().bytes()), ..whole };
        Ok(sizes.columns.clone().map(part))
    }

    /// A launch with only what makes the decays, the rates and the skips.
    fn gates(&self, planner: &mut Planner, sizes: &Sizes) -> Result<abi::Recurrence> {
        let (heads, [decay, rate]) = (sizes.heads, [DECAY, RATE].map(|place| planner.optional(place)));
        let shares_rate = self.is_key_major() && rate.as_ref().is_some_and(|rate| rate.dims.last() == Some(&1));
        let rates = if shares_rate { 1 } else { heads };
        for (name, tensor, width) in [("decay", &decay, heads), ("beta", &rate, rates)] {
            tensor
                .iter()
                .try_for_each(|tensor| expect_dims(name, &tensor.dims, &[&sizes.lead[..], &[width]].concat()))?;
        }
        if self.decay_form != abi::DECAY_GIVEN {
            expect_dims("a_log", &planner.tensor(SCALES)?.dims, &[heads])?;
            expect_dims("dt_bias", &planner.tensor(BIASES)?.dims, &[heads])?;
        }
        planner.optional(SKIPS).map_or(Ok(()), |skips| expect_dims("skip", &skips.dims, &[heads, 1]))?;
        let of_decay =
            |place: usize| if self.decay_form == abi::DECAY_GIVEN { Pointer::NULL } else { planner.address(place) };
        Ok(abi::Recurrence {
            scales: of_decay(SCALES),
            biases: of_decay(BIASES),
            skips: planner.address(SKIPS),
            decay: by_token(planner, DECAY, heads)?,
            rate: by_token(planner, RATE, rates)?,
            gate_type: decay.or(rate).map_or(abi::F32, |gate| type_code(gate.float())),
            decay_form: self.decay_form,
            rate_form: self.rate_form,
            shares_rate: shares_rate.into(),
            ..abi::Recurrence::default()
        })
    }
}
