//! Devices that are paths to backend folders, and `uopc new backend`.
#![allow(unsafe_code)]

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::ArgMatches;

use super::{Context, Outcome, output};
use crate::error::{Result, ensure};
use crate::exec::{DeviceStatus, Registry};
use crate::folder::{Folder, MANIFEST, is_name};
use crate::frontend::files::{io_error, write_atomically};

const STARTER: [(&str, &str); 3] = [
    (MANIFEST, include_str!("../folder/starter/backend.toml")),
    ("select.rules", include_str!("../folder/starter/select.rules")),
    ("queue.rules", include_str!("../folder/starter/queue.rules")),
];

/// The subcommands that run kernels.
const RUNNERS: [&str; 6] = ["run", "check", "bench", "tune", "conform", "bisect"];

/// Registers each folder that a subcommand names as a device, under the path as it is written, and says which
/// device `gpu` is.
pub(super) fn load_named(line: &ArgMatches, registry: &mut Registry) -> Result<()> {
    let Some((command, args)) = line.subcommand() else { return Ok(()) };
    let is_trusted = matches!(args.try_get_one("trusted"), Ok(Some(true)));
    for device in ["device", "against"].into_iter().filter_map(|id| args.try_get_many::<String>(id).ok()?).flatten() {
        if !Path::new(device).join(MANIFEST).is_file()
            && let Some(DeviceStatus { name, summary: Ok(summary) }) = registry.chosen_for(device)?
        {
            output::note(format_args!("note: {device} is {name}: {summary}"));
            continue;
        }
        let path = device.strip_suffix(":interp").unwrap_or(device);
        ensure!(!path.ends_with(MANIFEST), Device, "{path}: name the folder that holds it");
        if registry.knows(path) || !(path.contains('/') || Path::new(path).is_dir()) {
            continue;
        }
        ensure!(!path.contains(':'), Device, "{path}: the path of a backend folder cannot hold `:`, but for `:interp`");
        let folder = Folder::read(path.as_ref())?.named(path);
        folder.warnings.iter().for_each(|warning| output::note(format_args!("warning: {warning}")));
        let reason = match (folder.library(), is_trusted) {
            (Some(library), false) => Some(format!("with --trusted it runs on {library}")),
            (None, true) => Some(format!("its {MANIFEST} has no [hardware]")),
            _ => None,
        };
        if let Some(reason) = reason.filter(|_| path == device && RUNNERS.contains(&command)) {
            output::note(format_args!("note: {path} runs on the evaluator; {reason}"));
        }
        // SAFETY: the user has passed --trusted.
        if is_trusted { unsafe { folder.trusted() } } else { folder }.register(registry);
    }
    Ok(())
}

#[derive(clap::Subcommand)]
pub(super) enum New {
    /// A backend folder that conforms, to change into your own
    Backend {
        /// The folder to make; its last part is the backend's name
        #[arg(value_name = "NAME")]
        folder: PathBuf,
    },
}

fn write_starter(folder: &Path) -> Result<()> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy().replace('-', "_");
    ensure!(
        is_name(&name),
        Invalid,
        "{name:?} cannot name a backend: use a letter, and then letters, digits, `_` and `-`"
    );
    let is_free = !folder.exists() || folder.read_dir().is_ok_and(|mut entries| entries.next().is_none());
    ensure!(is_free, Io, "{} exists, and is no empty folder", folder.display());
    std::fs::create_dir_all(folder)
        .map_err(|error| io_error(error).context(format!("cannot create {}", folder.display())))?;
    STARTER.iter().try_for_each(|(file, text)| {
        write_atomically(&folder.join(file), |file| file.write_all(text.replace("starter", &name).as_bytes()))
    })
}

pub(super) fn run(New::Backend { folder }: New, context: &mut Context) -> Outcome {
    write_starter(&folder)?;
    let path = Path::new(".").join(&folder);
    writeln!(context.out, "wrote {}; try `uopc conform --device {}`", folder.display(), path.display())?;
    Ok(ExitCode::SUCCESS)
}
