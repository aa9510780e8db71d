//! A node, as its kernel sees it when the session loads.

use std::ffi::c_char;
use std::ptr;

use super::value::{declared, weight};
use super::{Api, Logger, Owned, Pairs, c_string, call, fetch, function, sys};
use crate::error::Result;
use crate::ops::{Attribute, Attributes, Input, Node, Op};

/// How the runtime names the f32 copies that it makes, for its CPU provider, of f16 values and initializers.
const WIDENED_PREFIXES: [&str; 2] = ["InsertedPrecisionFreeCast_", "FusedBack_"];

pub struct KernelInfo {
    api: Api,
    info: *const sys::OrtKernelInfo,
}

impl KernelInfo {
    /// # Safety
    /// `info` outlives this value.
    pub unsafe fn new(api: Api, info: *const sys::OrtKernelInfo) -> Self {
        Self { api, info }
    }

    pub fn config_entries(&self) -> Result<Vec<(String, String)>> {
        // SAFETY: `info` is live, and the map is a copy that is ours.
        unsafe { Ok(Pairs::adopt(self.api, fetch!(self.api, KernelInfo_GetConfigEntries(self.info))?).entries()) }
    }

    pub fn logger(&self) -> Result<Logger> {
        // SAFETY: `info` is live, and its logger is the session's.
        unsafe { Ok(Logger::new(self.api, fetch!(self.api, KernelInfo_GetLogger(self.info))?)) }
    }

    /// The node, with the bytes of its constant weights.
    ///
    /// # Safety
    /// The kernel has not yet told the runtime that it may drop any of them.
    pub unsafe fn node(&self, op: Op) -> Result<Node<'_>> {
        let Self { api, info } = *self;
        let names = Op::QUANTIZED.into_iter().flat_map(Op::attributes);
        let attributes = names.filter_map(|name| Some((name.to_owned(), self.attribute(name)?)));
        // SAFETY: `info` is live.
        unsafe {
            let count = fetch!(api, KernelInfo_GetInputCount(info))?;
            let is_widened = |name: String| WIDENED_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
            Ok(Node {
                op,
                name: string(|out, size| call!(api, KernelInfo_GetNodeName(info, out, size)))?,
                output: string(|out, size| call!(api, KernelInfo_GetOutputName(info, 0, out, size)))?,
                attributes: Attributes(attributes.collect()),
                inputs: (0..count).map(|index| self.input(op, index)).collect::<Result<_>>()?,
                outputs: vec![true],
                widened: (0..count).any(|index| self.input_name(index).is_ok_and(is_widened)),
            })
        }
    }

    fn input_name(&self, index: usize) -> Result<String> {
        // SAFETY: `info` is live, and the runtime checks the index.
        string(|out, size| unsafe { call!(self.api, KernelInfo_GetInputName(self.info, index, out, size)) })
    }

    fn input(&self, op: Op, index: usize) -> Result<Option<Input<'_>>> {
        let Self { api, info } = *self;
        if self.input_name(index)?.is_empty() {
            return Ok(None);
        }
        // SAFETY: `info` is live, and so are its constants by the promise made to `node`.
        unsafe {
            let mut is_constant = 0;
            let value = fetch!(api, KernelInfoGetConstantInput_tensor(info, index, &mut is_constant))?;
            if is_constant != 0 && op.is_weight(index) {
                return weight(api, value).map(Some);
            }
            let type_info = fetch!(api, KernelInfo_GetInputTypeInfo(info, index))?;
            declared(api, Owned::new(type_info, function!(api, ReleaseTypeInfo)).get()).map(Some)
        }
    }

    /// The API can only be asked for an attribute of a given name and type, and fails if there is none.
    fn attribute(&self, name: &str) -> Option<Attribute> {
        let Self { api, info } = *self;
        let name = c_string(name);
        let name = name.as_ptr();
        // SAFETY: `info` is live; given no buffer, a function only writes the length.
        unsafe {
            fetch!(api, KernelInfoGetAttribute_int64(info, name))
                .map(Attribute::Int)
                .or_else(|_| fetch!(api, KernelInfoGetAttribute_float(info, name)).map(Attribute::Float))
                .or_else(|_| {
                    string(|out, size| call!(api, KernelInfoGetAttribute_string(info, name, out, size)))
                        .map(Attribute::Text)
                })
                .or_else(|_| {
                    fetch!(api, KernelInfoGetAttributeArray_int64(info, name, ptr::null_mut()))
                        .or_else(|_| fetch!(api, KernelInfoGetAttributeArray_float(info, name, ptr::null_mut())))
                        .map(|_| Attribute::Other)
                })
                .ok()
        }
    }
}

/// Reads a string from a function that, given no buffer, says how long one must be with the final NUL.
fn string(read: impl Fn(*mut c_char, *mut usize) -> Result<()>) -> Result<String> {
    let mut size = 0;
    read(ptr::null_mut(), &mut size)?;
    let mut bytes = vec![0_u8; size];
    read(bytes.as_mut_ptr().cast(), &mut size)?;
    bytes.pop();
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
