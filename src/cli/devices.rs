//! `uopc devices`.

use std::io::Write;
use std::process::ExitCode;

use super::{Context, Outcome};

pub(super) fn run(context: &mut Context) -> Outcome {
    let devices = context.registry.devices();
    let width = devices.iter().map(|device| device.name.len()).max().unwrap_or(0);
    for device in devices {
        let summary = device.summary.unwrap_or_else(|error| format!("unavailable: {error}"));
        writeln!(context.out, "{:width$}  {summary}", device.name)?;
    }
    Ok(ExitCode::SUCCESS)
}
