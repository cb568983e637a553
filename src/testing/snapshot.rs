//! What a snapshot can pin, as text that depends on nothing but the input.

use crate::encode::Encoding;
use crate::error::{Result, bail};
use crate::exec::{CompileOptions, Registry};
use crate::lower::{self, Options, Stage};
use crate::rewrite::{Checker, Observer, PatternMatcher, Trace};
use crate::uop::{Graph, Program};

/// What `cpu` means in a snapshot, where it must not depend on the host.
const FIXED_CPU: &str = "cpu:avx2";

/// How inputs are rewritten and lowered for [`crate::snapshot!`] and [`crate::file_tests!`]. No device is opened.
///
/// ```
/// use uopc::rewrite::PatternMatcher;
/// use uopc::testing::Setup;
///
/// let setup = Setup::new().with_rules(PatternMatcher::parse("example", "rule twice: x + x => x * 2")?);
/// uopc::snapshot!(setup.rewrite("var a: u8 \n a + a"), @r"
/// var a: u8
/// a * 2
/// ");
/// # Ok::<(), uopc::Error>(())
/// ```
#[derive(Clone)]
pub struct Setup {
    pub(super) registry: Registry,
    pub(super) device: String,
    pub(super) options: Options,
    rules: Option<PatternMatcher>,
    queue_rules: PatternMatcher,
    is_checked: bool,
    pub(super) profiles: bool,
}

impl Setup {
    /// The built-in rules and backends, for an x86-64 CPU with AVX2.
    pub fn new() -> Self {
        Self {
            registry: Registry::new(),
            device: FIXED_CPU.into(),
            options: Options::default(),
            rules: None,
            queue_rules: PatternMatcher::default(),
            is_checked: true,
            profiles: false,
        }
    }

    /// Rewrites with these rules instead of the built-in simplifier, and lowers with them ahead of it.
    #[must_use]
    pub fn with_rules(self, rules: PatternMatcher) -> Self {
        Self { rules: Some(self.rules.unwrap_or_default() + rules), ..self }
    }

    /// Encodes with these queue rules ahead of the device's own.
    #[must_use]
    pub fn with_queue_rules(self, rules: PatternMatcher) -> Self {
        Self { queue_rules: self.queue_rules + rules, ..self }
    }

    /// Finds devices here, so that a backend of your own can be named.
    #[must_use]
    pub fn with_registry(self, registry: Registry) -> Self {
        Self { registry, ..self }
    }

    /// Lowers for this device. `cpu` and `x86` stand for their variant `avx2`, whatever the host is.
    #[must_use]
    pub fn with_device(self, device: &str) -> Self {
        Self { device: if ["cpu", "x86"].contains(&device) { format!("{device}:avx2") } else { device.into() }, ..self }
    }

    /// Lowers and simplifies with these options.
    #[must_use]
    pub fn with_options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Whether a rewrite fails where a firing changes a result, as it does unless this is turned off.
    #[must_use]
    pub fn with_checking(self, is_checked: bool) -> Self {
        Self { is_checked, ..self }
    }

    /// A program, kernel or expression after rewriting.
    pub fn rewrite(&self, input: &str) -> Result<String> {
        self.rewrite_observed(input, &mut ())
    }

    /// Each firing, and then what [`Setup::rewrite`] gives.
    pub fn trace(&self, input: &str) -> Result<String> {
        let mut trace = Trace::new().without_places();
        let result = self.rewrite_observed(input, &mut trace)?;
        Ok(format!("{trace}\n{result}"))
    }

    fn rewrite_observed(&self, input: &str, observer: &mut dyn Observer) -> Result<String> {
        let (mut graph, root) = Graph::parse("input", input)?;
        let rules = self.rules.clone().map_or_else(|| lower::simplifier(&self.options), Ok)?;
        let mut checker = Checker::new();
        let mut observers: Vec<&mut dyn Observer> = vec![observer];
        observers.extend(self.is_checked.then_some(&mut checker as &mut dyn Observer));
        let result = rules.bottom_up(&mut graph, root, &mut (), &mut observers)?;
        Ok(graph.display(result).to_string())
    }

    /// A program after a stage of lowering.
    pub fn stage(&self, input: &str, stage: Stage) -> Result<String> {
        let Some(target) = self.registry.target(&self.device)? else {
            bail!(Unsupported, "device {} runs kernels as they are, and so has no stages", self.device)
        };
        lower::listing(&Program::parse("input", input)?, &target, &self.lowering(), stage)
    }

    /// The generated source of a program's kernels.
    pub fn source(&self, input: &str) -> Result<String> {
        self.stage(input, Stage::Source)
    }

    /// A program's annotated command buffer.
    pub fn commands(&self, input: &str) -> Result<String> {
        let encoding = self.encoding(input)?;
        let derivations =
            encoding.derivations.iter().map(|part| format!("# when weights are bound\n{}\n", part.command_buffer()));
        Ok(derivations.chain([encoding.replay.command_buffer().to_string()]).collect())
    }

    /// A replay's queue commands.
    pub fn queued(&self, input: &str) -> Result<String> {
        Ok(self.encoding(input)?.replay.queued().to_string())
    }

    /// The bytes and calls that the queue rules make of a replay's commands.
    pub fn rewritten(&self, input: &str) -> Result<String> {
        Ok(self.encoding(input)?.replay.rewritten().to_string())
    }

    fn encoding(&self, input: &str) -> Result<Encoding> {
        let (lower, queue_rules, profile) = (self.lowering(), self.queue_rules.clone(), self.profiles);
        let options = CompileOptions { lower, queue_rules, profile, allow_code: true, ..CompileOptions::default() };
        self.registry.encode(&Program::parse("input", input)?, &self.device, &options)
    }

    /// Snapshots are only printed, so they may hold any spelling.
    fn lowering(&self) -> Options {
        self.rules.iter().fold(self.options.clone().with_code(true), |options, rules| {
            options.with_rules(Stage::Simplify, rules.clone())
        })
    }
}

impl Default for Setup {
    fn default() -> Self {
        Self::new()
    }
}

/// Pins what a method of [`Setup`](crate::testing::Setup) gives, with insta. An error fails the test.
///
/// `snapshot!(text)` and `snapshot!("name", text)` keep it in a file, and `snapshot!(text, @"...")` in the test itself.
#[macro_export]
macro_rules! snapshot {
    ($text:expr, @$expected:literal $(,)?) => {
        $crate::testing::insta::assert_snapshot!($crate::snapshot!(@text $text), @$expected)
    };
    (@text $text:expr) => {
        match $text {
            ::std::result::Result::Ok(text) => text,
            ::std::result::Result::Err(error) => ::std::panic!("{error}"),
        }
    };
    ($name:expr, $text:expr $(,)?) => {
        $crate::testing::insta::with_settings!({ omit_expression => true }, {
            $crate::testing::insta::assert_snapshot!($name, $crate::snapshot!(@text $text))
        })
    };
    ($text:expr $(,)?) => {
        $crate::testing::insta::with_settings!({ omit_expression => true }, {
            $crate::testing::insta::assert_snapshot!($crate::snapshot!(@text $text))
        })
    };
}
