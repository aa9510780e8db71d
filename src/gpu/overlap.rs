//! Tells kernels what their neighbours are, where that lets them overlap more.

use std::any::Any;

use crate::backend::{Launch, Work, abi};

pub fn kernel_as<T: Any>(launch: &mut Launch) -> Option<&mut T> {
    match &mut launch.work {
        Work::Kernel(kernel) => (&mut **kernel as &mut dyn Any).downcast_mut(),
        _ => None,
    }
}

/// An attention after a layer reads its cache while that layer ends. A layer after a norm starts while that norm waits.
pub fn mark(launches: &mut [Launch]) {
    for second in 1..launches.len() {
        let [before, after] = launches.get_disjoint_mut([second - 1, second]).expect("both exist, and differ");
        if let Work::Layer { output, .. } = before.work
            && let Some(attention) = kernel_as::<abi::Attention>(after)
        {
            attention.past_is_older = (output != attention.past_key && output != attention.past_value).into();
        }
        if let (Some(norm), Work::Layer { rows: 1.., .. }) = (kernel_as::<abi::Norm>(before), &after.work) {
            norm.precedes_layer = 1;
        }
    }
}
