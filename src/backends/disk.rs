//! Device `disk`: files, mapped read-only with [`crate::Device::map`], for other devices to copy from.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::encode::QueueModel;
use crate::error::{Result, bail, ensure};
use crate::exec::{Backend, Description, Driver, Queue, QueueRequest};

pub(super) struct Disk;

// SAFETY: it has no rules and no kernels.
unsafe impl Backend for Disk {
    fn name(&self) -> &str {
        "disk"
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        ensure!(variant.is_none(), Device, "there is only `disk`");
        Ok(self.description())
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        self.describe(variant)?;
        Ok(Arc::new(Disk))
    }
}

impl Driver for Disk {
    fn description(&self) -> Description {
        Description::new("files mapped read-only; it runs no kernels", None, QueueModel::storage())
    }

    fn open_queue(&self, _request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        bail!(Unsupported, "the disk has no queues")
    }
}
