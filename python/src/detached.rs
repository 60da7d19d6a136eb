//! Values whose dropping waits for the device.

use std::{mem::ManuallyDrop, ops::Deref};

use pyo3::prelude::*;

/// Lets other threads run while it is dropped: the device may be waiting for a rank among them.
pub struct Detached<T: Send>(ManuallyDrop<T>);

impl<T: Send> From<T> for Detached<T> {
    fn from(value: T) -> Self {
        Self(ManuallyDrop::new(value))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        // SAFETY: nothing reads the field after this.
        let value = unsafe { ManuallyDrop::take(&mut self.0) };
        Python::try_attach(|py| py.detach(|| drop(value)));
    }
}
