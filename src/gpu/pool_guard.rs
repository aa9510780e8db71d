//! Who is using a device's memory pool.

use std::sync::{Arc, Mutex, Weak};

use super::{Device, lock};

/// Shared by the sessions on one device. When the last has gone, the driver gets the pool's memory back.
pub struct PoolGuard(&'static Device);

impl PoolGuard {
    pub fn of(device: &'static Device) -> Arc<Self> {
        static ALL: Mutex<Vec<Weak<PoolGuard>>> = Mutex::new(Vec::new());
        let mut all = lock(&ALL);
        all.retain(|guard| guard.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).find(|guard| std::ptr::eq(guard.0, device)).unwrap_or_else(|| {
            let guard = Arc::new(Self(device));
            all.push(Arc::downgrade(&guard));
            guard
        })
    }
}

impl Drop for PoolGuard {
    fn drop(&mut self) {
        self.0.trim();
    }
}
