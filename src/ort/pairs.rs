//! String maps: options, metadata and statistics.

use std::ptr;

use super::{Api, Owned, array, c_string, function, sys, text};

pub struct Pairs {
    api: Api,
    pub map: Owned<sys::OrtKeyValuePairs>,
}

impl Pairs {
    pub fn new(api: Api, entries: &[(&str, &str)]) -> Self {
        // SAFETY: the map is new, and copies the strings.
        unsafe {
            let mut map = ptr::null_mut();
            function!(api, CreateKeyValuePairs)(&mut map);
            for (key, value) in entries {
                function!(api, AddKeyValuePair)(map, c_string(key).as_ptr(), c_string(value).as_ptr());
            }
            Self::adopt(api, map)
        }
    }

    /// # Safety
    /// `map` is valid and ours to release.
    pub unsafe fn adopt(api: Api, map: *mut sys::OrtKeyValuePairs) -> Self {
        // SAFETY: the caller's promise.
        Self { api, map: unsafe { Owned::new(map, function!(api, ReleaseKeyValuePairs)) } }
    }

    pub fn entries(&self) -> Vec<(String, String)> {
        let (mut keys, mut values, mut count) = (ptr::null(), ptr::null(), 0);
        // SAFETY: the arrays and their strings live as long as the map.
        unsafe {
            function!(self.api, GetKeyValuePairs)(self.map.get(), &mut keys, &mut values, &mut count);
            array(keys, count).iter().zip(array(values, count)).map(|(&key, &value)| (text(key), text(value))).collect()
        }
    }
}
