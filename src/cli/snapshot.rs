//! `uopc snapshot`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::{Context, Outcome};
use crate::error::{Result, bail};
use crate::frontend::files::{read_text, write_atomically};
use crate::testing::{Setup, file_tests};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A folder of .uop files that start with `# run:`, each with its .snap file beside it
    folder: PathBuf,
    /// Write each new or changed result to its .snap file
    #[arg(long)]
    bless: bool,
}

/// The text of a snapshot, if there is one.
fn stored(path: &Path) -> Result<Option<String>> {
    let read = || {
        let text = read_text(path)?.replace("\r\n", "\n");
        match text.strip_prefix("---").and_then(|rest| rest.split_once("\n---")) {
            Some((_, rest)) => Ok(rest.to_owned()),
            None => bail!(Parse, "{}: a snapshot starts with a header between two lines of `---`", path.display()),
        }
    };
    path.exists().then(read).transpose()
}

/// Whether the snapshot was written.
fn check(input: &Path, setup: &Setup, blesses: bool) -> Result<bool> {
    let (path, got) = (input.with_extension("snap"), file_tests::run(input, setup.clone())?);
    let whole_lines = |text: &str| format!("{}\n", text.replace("\r\n", "\n").trim_start_matches('\n').trim_end());
    let (wanted, got) = (stored(&path)?.map(|text| whole_lines(&text)), whole_lines(&got));
    match wanted {
        Some(wanted) if wanted == got => Ok(false),
        _ if blesses => {
            write_atomically(&path, |file| write!(file, "---\nsource: uopc snapshot\n---\n{got}")).map(|()| true)
        }
        Some(wanted) => {
            let lines = similar::TextDiff::from_lines(&wanted, &got);
            bail!(Invalid, "it differs from its snapshot; --bless accepts that\n{}", lines.unified_diff())
        }
        None => bail!(Invalid, "it has no snapshot; --bless writes this\n{got}"),
    }
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let (setup, mut counts) = (Setup::new().with_registry(context.registry.clone()), [0; 3]);
    for input in file_tests::inputs(&args.folder)? {
        let (kind, line) = match check(&input, &setup, args.bless) {
            Ok(false) => (0, format!("ok      {}", input.display())),
            Ok(true) => (1, format!("blessed {}", input.display())),
            Err(error) => (2, format!("FAILED  {}: {error}", input.display())),
        };
        counts[kind] += 1;
        writeln!(context.out, "{}", line.trim_end())?;
    }
    let [passed, blessed, failed] = counts;
    writeln!(context.out, "{passed} passed, {blessed} blessed, {failed} failed")?;
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
