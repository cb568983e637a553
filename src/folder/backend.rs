//! A folder that has been read, as a backend.
#![allow(unsafe_code)]

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::manifest::{FILE, Hardware, Manifest};
use super::renderer::InstructionSet;
use super::target::{Rules, target};
use super::{evaluator, hardware};
use crate::encode::QueueModel;
use crate::error::{Result, ensure};
use crate::exec::{Backend, Compiler, Description, Driver, HostQueue, Registry};
use crate::frontend::files::read_text;
use crate::lower::Stage;
use crate::uop::text::source::Source;

pub(crate) struct Folder {
    name: String,
    path: PathBuf,
    description: Description,
    set: Arc<InstructionSet>,
    hardware: Option<Hardware>,
    is_trusted: bool,
    /// What `lint` has to say of its rules.
    pub warnings: Vec<String>,
}

impl Folder {
    pub fn read(path: &Path) -> Result<Self> {
        let file = path.join(FILE);
        ensure!(file.is_file(), Device, "{} is no backend folder: it has no {FILE}", path.display());
        let (file_name, text) = (file.to_string_lossy(), read_text(&file)?);
        let source = Source::new(&file_name, &text)?;
        let manifest = Manifest::parse(source)?;
        let rules = Rules::read(path, source, &manifest)?;
        let select = rules.joined(|stage| stage == Some(Stage::Select));
        let set = Arc::new(InstructionSet::new(source, &manifest, select, rules.joined(|stage| stage.is_some()))?);
        let target = target(source, &manifest, &rules, &set)?;
        let warnings = rules.lint(&target)?;

        let host_memory = manifest.hardware.as_ref().is_none_or(|hardware| hardware.memory.is_none());
        let of_host = HostQueue::rules()?.filter(|rule| host_memory || rule.name() != "host_transfer");
        let mut queues = QueueModel::on_host(rules.joined(|stage| stage.is_none()) + of_host);
        (queues.host_memory, queues.handles_are_addresses) = (host_memory, !host_memory);
        queues.largest_allocation = target.largest_buffer();
        let summary = manifest.summary.unwrap_or_else(|| format!("the backend in {}", path.display()));
        let (name, description) = (set.name.clone(), Description::new(summary, Some(target), queues));
        Ok(Self { name, path: path.into(), description, set, hardware: manifest.hardware, is_trusted: false, warnings })
    }

    /// # Safety
    ///
    /// As for [`Registry::load_trusted`].
    pub unsafe fn trusted(self) -> Self {
        Self { is_trusted: true, ..self }
    }

    /// The same under another name.
    #[cfg(feature = "cli")]
    pub fn named(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The library that it names.
    #[cfg(feature = "cli")]
    pub fn library(&self) -> Option<&str> {
        Some(&self.hardware.as_ref()?.library)
    }

    /// Returns its name.
    pub fn register(self, registry: &mut Registry) -> String {
        let name = self.name.clone();
        registry.register(self);
        name
    }
}

// SAFETY: its own queue rules and its library are used only once a caller has vouched for them. Until then the
// evaluator runs its kernels.
unsafe impl Backend for Folder {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        ensure!(variant.is_none_or(|variant| variant == "interp"), Device, "its only variant is `interp`");
        Ok(self.description.clone())
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        let description = self.describe(variant)?;
        match self.hardware.as_ref().filter(|_| self.is_trusted && variant.is_none()) {
            // SAFETY: the caller of `trusted` has vouched for it.
            Some(named) => unsafe { hardware::open(&self.path, named, description, self.set.clone()) },
            None => evaluator::open(description, self.set.clone()),
        }
    }

    fn image_compiler(&self, _: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        Ok(Some(self.set.clone()))
    }
}
