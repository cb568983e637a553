//! Where and how to compile.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use uopc::frontend::HubFile;
use uopc::{CompileOptions, Device};

use crate::errors::Outcome;
use crate::interrupt::interruptibly;

#[pyclass(frozen)]
#[derive(Clone)]
pub struct Settings {
    pub device: Device,
    pub options: CompileOptions,
}

pub fn options(given: BTreeMap<String, u64>) -> uopc::Result<CompileOptions> {
    let mut options = CompileOptions::default();
    given.iter().try_for_each(|(name, &value)| options.set(name, value))?;
    Ok(options)
}

pub fn download(file: &HubFile) -> uopc::Result<PathBuf> {
    file.fetch(|_, _| ())
}

#[pymethods]
impl Settings {
    #[new]
    fn new(py: Python<'_>, device: String, given: BTreeMap<String, u64>) -> Outcome<Self> {
        Ok(Self { options: options(given)?, device: interruptibly(py, move || Device::open(&device))? })
    }
}
