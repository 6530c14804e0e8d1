//! Catches what wgpu reports, and keeps it until a caller asks.

use std::sync::{Mutex, OnceLock, PoisonError};

use wgpu::ErrorFilter;

use crate::Error;

#[derive(Default)]
pub(super) struct Faults {
    /// The first failure since the last [`Self::check`].
    first: Mutex<Option<Error>>,
    /// How the device was lost. That lasts, so every later check fails.
    loss: OnceLock<String>,
}

impl Faults {
    /// Makes calls on the device, and keeps their failure.
    pub(super) fn guard<T>(&self, device: &wgpu::Device, calls: impl FnOnce(&wgpu::Device) -> T) -> T {
        let (result, failure) = caught(device, calls);
        if let Some(error) = failure {
            self.record(error);
        }
        result
    }

    pub(super) fn record(&self, error: Error) {
        self.first.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
    }

    pub(super) fn lose(&self, how: String) {
        self.loss.get_or_init(|| how);
    }

    pub(super) fn is_lost(&self) -> bool {
        self.loss.get().is_some()
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let first = self.first.lock().unwrap_or_else(PoisonError::into_inner).take();
        match (first, self.loss.get()) {
            // Anything else that fails on a lost device is only a consequence.
            (_, Some(how)) => Err(Error::Device(how.clone())),
            (Some(error), None) => Err(error),
            (None, None) => Ok(()),
        }
    }
}

/// What some calls on the device give, and their failure if they have one. wgpu would otherwise hand that to the
/// device's owner, or panic.
pub(super) fn caught<T>(device: &wgpu::Device, calls: impl FnOnce(&wgpu::Device) -> T) -> (T, Option<Error>) {
    let scopes = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory]
        .map(|filter| device.push_error_scope(filter));
    let result = calls(device);
    let mut failure = None;
    for error in scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())) {
        failure.get_or_insert(match error {
            wgpu::Error::OutOfMemory { .. } => Error::out_of_memory("the device ran out of memory"),
            other => Error::Device(other.to_string().trim_end().to_owned()),
        });
    }
    (result, failure)
}
