//! Tests that are files: an input that says what to run, and beside it the expected text.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use libtest_mimic::{Arguments, Trial};

use super::Setup;
use crate::error::{Result, bail, ensure};
use crate::frontend::files::{io_error, read_text};
use crate::lower::Stage;
use crate::rewrite::{Helpers, PatternMatcher};
use crate::sort::Sort;

/// The `main` of a test with `harness = false`: runs each `.uop` file under a folder of the crate as a test of its own.
///
/// `NAME.uop` starts with lines such as `# run: rewrite`, and `NAME.snap` beside it holds what that must give.
/// A second argument is the [`Setup`](crate::testing::Setup) to start from.
///
/// ```no_run
/// fn main() -> std::process::ExitCode {
///     uopc::file_tests!("snapshots")
/// }
/// ```
#[macro_export]
macro_rules! file_tests {
    ($folder:expr $(,)?) => {
        $crate::file_tests!($folder, $crate::testing::Setup::new())
    };
    ($folder:expr, $setup:expr $(,)?) => {
        // insta finds the workspace from where its macro is expanded, and that must be the user's crate.
        $crate::testing::run_file_tests(
            &::std::path::Path::new(::std::env!("CARGO_MANIFEST_DIR")).join($folder),
            &$setup,
            |name, text| $crate::testing::insta::assert_snapshot!(name, text),
        )
    };
}

#[doc(hidden)]
pub fn run_file_tests(folder: &Path, setup: &Setup, assert: fn(&str, String)) -> ExitCode {
    let trial = |path: PathBuf| {
        let name = path.strip_prefix(folder).unwrap_or(&path).with_extension("").to_string_lossy().replace('\\', "/");
        let setup = setup.clone();
        Trial::test(name, move || {
            let text = run(&path, setup).map_err(|error| error.context(path.display()))?;
            let mut settings = insta::Settings::clone_current();
            settings.set_snapshot_path(path.parent().unwrap_or(&path));
            settings.set_prepend_module_to_snapshot(false);
            settings.set_omit_expression(true);
            settings.set_input_file(&path);
            settings.bind(|| assert(&path.file_stem().unwrap_or_default().to_string_lossy(), text));
            Ok(())
        })
    };
    let trials = match inputs(folder) {
        Ok(paths) => paths.into_iter().map(trial).collect(),
        Err(error) => vec![Trial::test("finding the files", move || Err(error.into()))],
    };
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// The `.uop` files under a folder, in order.
pub(crate) fn inputs(root: &Path) -> Result<Vec<PathBuf>> {
    let (mut folders, mut files) = (vec![root.to_path_buf()], Vec::new());
    while let Some(folder) = folders.pop() {
        let located = |error| io_error(error).context(folder.display());
        for entry in std::fs::read_dir(&folder).map_err(located)? {
            let entry = entry.map_err(located)?;
            if entry.file_type().map_err(located)?.is_dir() {
                folders.push(entry.path());
            } else if entry.path().extension().is_some_and(|extension| extension == "uop") {
                files.push(entry.path());
            }
        }
    }
    ensure!(!files.is_empty(), Io, "{}: there is no .uop file in this folder", root.display());
    files.order();
    Ok(files)
}

/// The text that a file asks for.
pub(crate) fn run(path: &Path, mut setup: Setup) -> Result<String> {
    let input = read_text(path)?;
    let header = input.lines().map_while(|line| line.trim().strip_prefix('#'));
    let beside = |name: &str| path.parent().unwrap_or(path).join(name);
    let (mut action, mut must_fail, mut rules) = (None, false, Vec::new());
    for (key, value) in header.filter_map(|line| line.split_once(':')) {
        match (key.trim(), value.trim()) {
            ("run", value) => action = Some(value.split_whitespace().collect::<Vec<_>>()),
            ("device", folder) if folder.contains('/') || !setup.registry.knows(folder) && beside(folder).is_dir() => {
                setup.device = setup.registry.load(beside(folder))?;
            }
            ("device", device) => setup = setup.with_device(device),
            ("rules", value) => {
                let (stage, file) = Stage::of_rules(value, |file| path.with_file_name(file).exists())?;
                rules.push((stage, file, read_text(&path.with_file_name(file))?));
            }
            ("schedule", value) => {
                let (kernel, steps) =
                    value.split_once('=').map_or((None, value), |(name, steps)| (Some(name.trim()), steps));
                setup.options = setup.options.with_schedule(kernel, steps.parse()?);
            }
            ("expect", "error") => must_fail = true,
            ("with", "fast-math") => setup.options = setup.options.with_fast_math(true),
            ("with", "tf32") => setup.options = setup.options.with_tf32(true),
            ("with", "no-fuse") => setup.options = setup.options.with_fuse(false),
            ("with", "profile") => setup.profiles = true,
            ("with", "no-check") => setup = setup.with_checking(false),
            (key @ ("with" | "expect"), value) => bail!(Parse, "unknown setting `{key}: {value}`"),
            (key, _)
                if !key.is_empty()
                    && key.chars().all(|letter| letter.is_ascii_alphabetic() || letter == '-')
                    && !key.starts_with(char::is_uppercase) =>
            {
                bail!(Parse, "unknown header `{key}:`; there are run, rules, device, schedule, with and expect")
            }
            _ => {}
        }
    }
    let mut declared = Vec::new();
    let setup = rules.iter().try_fold(setup, |mut setup, (stage, file, text)| {
        let own = setup.registry.target(&setup.device).ok().flatten().map(|target| target.ops_called_in(text));
        let helpers = Helpers::new().with_ops(own.into_iter().flatten().chain(declared.iter().cloned()));
        let rules = PatternMatcher::parse_with(file, text, helpers)?;
        declared = rules.declared_ops().to_vec();
        rules.lint()?;
        let stage = match *stage {
            Some(Stage::Simplify) => return Ok::<_, crate::Error>(setup.with_rules(rules)),
            Some(stage) => stage,
            None => {
                let encodes = matches!(action.as_deref(), Some(["commands"] | ["stage", "rewritten"]));
                ensure!(encodes, Parse, "only `commands` and `stage rewritten` show what queue rules do");
                return Ok(setup.with_queue_rules(rules));
            }
        };
        ensure!(!matches!(action.as_deref(), Some(["rewrite" | "trace"])), Parse, "a rewrite has no stage {stage}");
        setup.options = setup.options.with_rules(stage, rules);
        Ok(setup)
    });
    let result = match action.as_deref() {
        Some(["rewrite"]) => setup.and_then(|setup| setup.rewrite(&input)),
        Some(["trace"]) => setup.and_then(|setup| setup.trace(&input)),
        Some(["source"]) => setup.and_then(|setup| setup.source(&input)),
        Some(["commands"]) => setup.and_then(|setup| setup.commands(&input)),
        Some(["stage", "queued"]) => setup.and_then(|setup| setup.queued(&input)),
        Some(["stage", "rewritten"]) => setup.and_then(|setup| setup.rewritten(&input)),
        Some(["stage", stage]) => stage.parse().map(|stage| setup?.stage(&input, stage))?,
        _ => bail!(Parse, "the file must start with `# run: rewrite`, `trace`, `stage NAME`, `source` or `commands`"),
    };
    match (result, must_fail) {
        (Err(error), true) => Ok(format!("error: {error}")),
        (Ok(text), true) => bail!(Invalid, "expected an error, and got\n{text}"),
        (result, false) => result,
    }
}
