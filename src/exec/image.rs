//! A compiled program as plain data.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::compile::{self, Describe, Devices};
use super::interface::Declarations;
use super::kernels::{self, FindCompiler};
use super::{CompileOptions, Compiled, Compiler, Device, Kernel};
use crate::encode::{CommandBuffer, Encoded, Encoding, check_bounds};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::uop::{Code, Program};

/// Version 1 differs only inside the binaries of `cuda`, which tell themselves apart.
const VERSION: u32 = 2;
/// That of the tables for other tools.
const TABLES_VERSION: u32 = 1;

/// Command buffers, kernel binaries and declarations, with no device behind them.
///
/// [`super::Registry::build`] makes one, and [`Device::load`] turns it into a [`Compiled`].
#[derive(Clone, Debug)]
pub struct Image {
    header: Header,
    binaries: Vec<Vec<u8>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Header {
    device: String,
    declarations: Declarations,
    /// The replay's, and then the derivations'; each with its kernels' positions.
    buffers: Vec<(CommandBuffer, Vec<usize>)>,
    kernels: Vec<SavedKernel>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SavedKernel {
    device: String,
    name: String,
    requirements: String,
    bytes: usize,
}

impl Image {
    pub(super) fn build(
        program: &Program,
        device: &str,
        describe: Describe,
        find: FindCompiler,
        options: &CompileOptions,
    ) -> Result<Self> {
        compile::check_allowed(program, options)?;
        let lowered = compile::lower(program, device, describe, options, None)?;
        let Encoding { replay, derivations, .. } = compile::encode(&lowered, device, describe, options, &mut ())?;
        let encoded: Vec<Encoded> = [replay].into_iter().chain(derivations).collect();
        let (jobs, uses) = kernels::gather(&encoded, find)?;
        let binaries = kernels::run_all(&jobs, options, |job| job.compile(options, |binary| Ok(binary.to_vec())))
            .map_err(|error| lowered.origins().locate(error))?;
        let mut sources: BTreeMap<&str, (&dyn Compiler, Vec<&Code>)> = BTreeMap::new();
        for (job, (code, compiler, _)) in jobs.iter().filter_map(|job| Some((job, job.source.as_ref()?))) {
            sources.entry(job.device).or_insert((&**compiler, Vec::new())).1.push(code);
        }
        let requirements: BTreeMap<&str, String> =
            sources.into_iter().map(|(device, (compiler, codes))| (device, compiler.requirements_of(&codes))).collect();
        let saved = |(job, binary): (&kernels::Job, &Vec<u8>)| SavedKernel {
            device: job.device.into(),
            name: job.name().into(),
            requirements: requirements.get(job.device).cloned().unwrap_or_default(),
            bytes: binary.len(),
        };
        let kernels = jobs.iter().zip(&binaries).map(saved).collect();
        let buffers = encoded.into_iter().map(|encoded| encoded.buffer).zip(uses).collect();
        let declarations = Declarations::new(program, &lowered);
        Ok(Self { header: Header { device: device.into(), declarations, buffers, kernels }, binaries })
    }

    /// The name of the device that it was built for.
    pub fn device(&self) -> &str {
        &self.header.device
    }

    /// What its kernels need of each device that runs some, by the device's name.
    pub fn requirements(&self) -> BTreeMap<&str, &str> {
        let stated = self.header.kernels.iter().filter(|kernel| !kernel.requirements.is_empty());
        stated.map(|kernel| (&*kernel.device, &*kernel.requirements)).collect()
    }

    /// A program that declares its inputs, outputs, weights, state and variables, and has no steps.
    pub fn declarations(&self) -> Result<Program> {
        self.header.declarations.to_program()
    }

    /// Its bytes, which start with the version of their layout. They have no checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        let header = serde_json::to_vec(&self.header).unwrap_or_default();
        let mut bytes = [&VERSION.to_le_bytes()[..], &(header.len() as u64).to_le_bytes(), &header].concat();
        self.binaries.iter().for_each(|binary| bytes.extend_from_slice(binary));
        bytes
    }

    /// Its parts for other tools, each with a name for its file; `docs/commands.md` describes them.
    pub fn files(&self) -> Vec<(String, Vec<u8>)> {
        let binary_name = |&position: &usize| format!("{position}-{}.bin", self.header.kernels[position].name);
        let mut files = Vec::new();
        for (position, (commands, uses)) in self.header.buffers.iter().enumerate() {
            let stem = if position == 0 { "replay".into() } else { format!("derivation{position}") };
            let binaries: Vec<String> = uses.iter().map(binary_name).collect();
            let tables = serde_json::json!({ "version": TABLES_VERSION, "binaries": binaries, "commands": commands });
            files.push((format!("{stem}.txt"), commands.to_string().into()));
            files.push((format!("{stem}.json"), tables.to_string().into()));
            files.push((format!("{stem}.stream"), commands.stream.clone()));
        }
        files.extend(
            self.binaries.iter().enumerate().map(|(position, binary)| (binary_name(&position), binary.clone())),
        );
        files
    }

    /// Reads what [`Image::to_bytes`] gave.
    pub fn from_bytes(mut bytes: &[u8]) -> Result<Self> {
        let mut take = |count: u64| {
            let part = usize::try_from(count).ok().and_then(|count| bytes.split_off(..count));
            part.ok_or_else(|| Error::new(ErrorKind::Parse, "the image is cut short"))
        };
        let number = |bytes: &[u8]| bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
        let version = number(take(4)?);
        ensure!(
            (1..=u64::from(VERSION)).contains(&version),
            Unsupported,
            "the image has version {version}, but this uopc reads up to {VERSION}"
        );
        let length = number(take(8)?);
        let header: Header = match serde_json::from_slice(take(length)?) {
            Ok(header) => header,
            Err(error) => bail!(Parse, "the image is damaged: {error}"),
        };
        let binaries: Vec<_> =
            header.kernels.iter().map(|kernel| Ok(take(kernel.bytes as u64)?.to_vec())).collect::<Result<_>>()?;
        ensure!(bytes.is_empty() && !header.buffers.is_empty(), Parse, "the image is damaged: its parts do not add up");
        for (buffer, uses) in &header.buffers {
            let complete = uses.len() == buffer.kernels.len() && uses.iter().all(|&position| position < binaries.len());
            ensure!(complete, Parse, "the image is damaged: a kernel is missing");
            check_bounds(buffer).map_err(|error| error.context("the image is damaged"))?;
        }
        Ok(Self { header, binaries })
    }

    /// # Safety
    ///
    /// As for [`Device::load`].
    pub(super) unsafe fn load(&self, device: &Device, options: &CompileOptions) -> Result<Compiled> {
        let (started, Header { device: own, declarations, buffers, kernels }) = (Instant::now(), &self.header);
        let same_backend = own.split(':').next() == device.name().split(':').next();
        ensure!(same_backend, Unsupported, "the image was built for {own}, not for {}", device.name());
        let held = buffers.iter().flat_map(|(commands, _)| &commands.buffers).map(|buffer| &buffer.device);
        let devices =
            Devices::open(own, device, held.chain(declarations.buffers.iter().flat_map(|buffer| &buffer.device)))?;
        let mut loaded: Vec<Arc<dyn Kernel>> = Vec::new();
        for (kernel, binary) in kernels.iter().zip(&self.binaries) {
            let driver = devices.get(&kernel.device)?.driver();
            driver.check_requirements(&kernel.requirements)?;
            // SAFETY: the caller vouches for the binary.
            let outcome = unsafe { driver.load(&kernel.name, binary) };
            loaded.push(outcome.map_err(|error| error.context(format!("kernel {:?}", kernel.name)))?.into());
        }
        let with_kernels = |(commands, uses): &(CommandBuffer, Vec<usize>)| {
            (commands.clone(), uses.iter().map(|&position| loaded[position].clone()).collect())
        };
        let times = [Duration::ZERO, Duration::ZERO, started.elapsed()];
        Compiled::from_parts(
            &devices,
            declarations,
            buffers.iter().map(with_kernels).collect(),
            Vec::new(),
            options,
            times,
        )
    }
}
