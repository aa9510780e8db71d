//! The part of a plan that runs on the host in every run: integer arithmetic, range checks and uploads.

use super::{Ends, Id, Planner, missing};
use crate::backend::Pointer;
use crate::error::Result;
use crate::ops::{Element, Integers};

/// A task's integer inputs, by their places in the node.
#[derive(Clone, Copy)]
pub struct IntegerInputs<'a> {
    ids: &'a [Option<Id>],
    values: &'a [Option<Integers>],
}

impl<'a> IntegerInputs<'a> {
    pub fn optional(self, place: usize) -> Option<&'a Integers> {
        self.values[(*self.ids.get(place)?)?].as_ref()
    }

    pub fn required(self, place: usize) -> Result<&'a Integers> {
        self.optional(place).ok_or_else(|| missing(place))
    }
}

type Read<T> = Box<dyn Fn(IntegerInputs) -> Result<T> + Send>;

enum Step {
    Compute(Id, Read<Integers>),
    /// The launches are right only if it gives true.
    Condition(Read<bool>),
}

#[derive(Default)]
pub struct IntegerSteps {
    /// Each with its task's inputs.
    steps: Vec<(Vec<Option<Id>>, Step)>,
    /// The values that kernels read, as int32.
    uploads: Vec<(Id, Pointer)>,
    /// The values that leave the program, with their places.
    results: Vec<(Id, usize)>,
}

impl IntegerSteps {
    /// Computes this run's integers, and says whether the plan holds for them. It does not if one is out of range:
    /// planning anew then gives the error.
    pub fn rerun(&self, values: &mut [Option<Integers>]) -> bool {
        self.steps.iter().all(|(ids, step)| match step {
            Step::Compute(id, compute) => {
                values[*id] = compute(IntegerInputs { ids, values }).ok();
                values[*id].is_some()
            }
            Step::Condition(holds) => holds(IntegerInputs { ids, values }) == Ok(true),
        })
    }

    /// What must be copied to the back end's memory before the launches, and where to.
    pub fn uploads(&self, values: &[Option<Integers>], ends: &Ends) -> Result<Vec<(Pointer, Vec<u8>)>> {
        let value = |id: Id| values[id].as_ref().expect("the steps have computed it");
        let uploads = self.uploads.iter().map(|&(id, to)| Ok((to, value(id).encode(Element::I32)?)));
        let results = self.results.iter().map(|&(id, place)| {
            let Integers { element, dims, .. } = value(id);
            Ok((ends.result(place, *element, dims, &[])?.address, value(id).encode(*element)?))
        });
        uploads.chain(results).collect()
    }
}

/// For the current task's operator.
impl Planner<'_> {
    fn integer_inputs(&self) -> IntegerInputs<'_> {
        IntegerInputs { ids: &self.task().inputs, values: self.values.integers }
    }

    fn add_step(&mut self, step: Step) {
        self.plan.integer_steps.steps.push((self.task().inputs.clone(), step));
    }

    /// Makes the first output, now and in every later run.
    pub(in crate::ops) fn compute_integers(
        &mut self,
        compute: impl Fn(IntegerInputs) -> Result<Integers> + Send + 'static,
    ) -> Result<()> {
        let Some(id) = self.output_id(0) else { return Ok(()) };
        self.values.integers[id] = Some(compute(self.integer_inputs())?);
        self.add_step(Step::Compute(id, Box::new(compute)));
        self.plan.integer_steps.results.extend(self.ends.place_of(id).map(|place| (id, place)));
        Ok(())
    }

    /// Gives what `read` finds in the integer inputs. The plan holds in those runs in which it finds the same.
    pub(in crate::ops) fn depend_on<T: PartialEq + Clone + Send + 'static>(
        &mut self,
        read: impl Fn(IntegerInputs) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let found = read(self.integer_inputs())?;
        let expected = found.clone();
        self.add_step(Step::Condition(Box::new(move |inputs| Ok(read(inputs)? == expected))));
        Ok(found)
    }

    /// Where kernels find an integer input, as int32. A value that does not fit saturates.
    pub(in crate::ops) fn upload(&mut self, place: usize) -> Result<Pointer> {
        let id = self.input_id(place).ok_or_else(|| missing(place))?;
        if let Some(on_device) = self.optional(place) {
            return Ok(on_device.address);
        }
        if let Some(&(_, address)) = self.plan.integer_steps.uploads.iter().find(|&&(uploaded, _)| uploaded == id) {
            return Ok(address);
        }
        let count = self.depend_on(move |inputs| Ok(inputs.required(place)?.values.len()))?;
        let address = self.workspace.take_unused(count * size_of::<i32>())?;
        self.plan.integer_steps.uploads.push((id, address));
        Ok(address)
    }
}
