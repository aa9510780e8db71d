//! Who is using a device's memory pool.

use std::sync::{Arc, Mutex, Weak};

use super::{Device, lock};

/// Shared by the sessions on one device. When the last has gone, the driver gets the pool's memory back.
pub struct Tenancy(&'static Device);

impl Tenancy {
    pub fn of(device: &'static Device) -> Arc<Self> {
        static ALL: Mutex<Vec<Weak<Tenancy>>> = Mutex::new(Vec::new());
        let mut all = lock(&ALL);
        all.retain(|tenancy| tenancy.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).find(|tenancy| std::ptr::eq(tenancy.0, device)).unwrap_or_else(|| {
            let tenancy = Arc::new(Self(device));
            all.push(Arc::downgrade(&tenancy));
            tenancy
        })
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        self.0.trim();
    }
}
