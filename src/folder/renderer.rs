//! A folder's instruction set: its selection rules, and how each op is spelled.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::manifest::{self, Format, Manifest};
use super::spelling::{Form, Piece, Scope, Spelling};
use super::{packets, printer};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::lower::Selection;
use crate::lower::render::{Kernel, Renderer};
use crate::rewrite::PatternMatcher;
use crate::uop::declared::Operand;
use crate::uop::text::source::Source;
use crate::uop::{DType, Op, OpDecl};

pub(super) struct InstructionSet {
    pub name: String,
    pub format: Format,
    pub registers: Option<usize>,
    pub local_alignment: u64,
    /// Empty if dtypes go by their own names.
    types: BTreeMap<String, String>,
    /// Those of `[spellings]`.
    pub built_in: BTreeMap<String, Arc<Spelling>>,
    select: PatternMatcher,
    /// Those of every stage, to name in errors.
    all: PatternMatcher,
}

/// What the spelling under a key of `[spellings]` can mention, and whether it must mention all of its values.
fn built_in_scope(key: &str) -> Option<(Scope, bool)> {
    let scope = |operands, has_result, words| Scope { operands, has_result, encloses: key == "async.start", words };
    Some(match key {
        "begin" | "finish" => (scope(0, false, &["name", "params", "variables", "registers", "local_bytes"]), false),
        "const" => (scope(0, true, &["value", "bits"]), true),
        "param" | "var" => (scope(0, true, &["number"]), true),
        "local" => (scope(0, true, &["offset", "bytes"]), true),
        "loop" | "end" | "thread" => (scope(1, true, &[]), false),
        "iota" => (scope(0, true, &[]), true),
        "move" | "bitcast" | "splat" => (scope(1, true, &[]), true),
        "pick" => (scope(1, true, &["lanes"]), true),
        "concat" => (scope(0, true, &[]), false),
        "load" => (scope(2, true, &[]), true),
        "gated_load" => (scope(3, true, &[]), true),
        "store" => (scope(3, false, &[]), true),
        "gated_store" => (scope(4, false, &[]), true),
        "async.start" | "async.wait" => (scope(1, false, &[]), false),
        _ => (scope(Op::from_name(key)?.lanewise_arity()?, true, &[]), true),
    })
}

impl InstructionSet {
    pub fn new(source: Source, manifest: &Manifest, select: PatternMatcher, all: PatternMatcher) -> Result<Self> {
        let mut this = Self {
            name: manifest.name.get_ref().clone(),
            format: manifest.format,
            registers: manifest.target.registers,
            local_alignment: manifest.target.local_alignment.as_ref().map_or(8, |bytes| *bytes.get_ref()),
            types: BTreeMap::new(),
            built_in: BTreeMap::new(),
            select,
            all,
        };
        for (dtype, spelled) in &manifest.types {
            dtype.get_ref().parse::<DType>().map_err(|error| manifest::blame(source, dtype, error))?;
            let spelled = match spelled.get_ref() {
                toml::Value::String(text) => text.clone(),
                toml::Value::Integer(number) => number.to_string(),
                _ => return Err(manifest::fault(source, spelled, "a dtype is spelled as a string or a whole number")),
            };
            this.types.insert(dtype.get_ref().clone(), spelled);
        }
        for (key, text) in &manifest.spellings {
            let Some((scope, is_whole)) = built_in_scope(key.get_ref()) else {
                return Err(manifest::fault(source, key, format!("`{key}` is no op or step that has a spelling")));
            };
            let spelling = this.parse(text.get_ref(), scope).and_then(|spelling| {
                let result = (scope.has_result && spelling.alias().is_none()).then_some(None);
                let mut values = (0..scope.operands).map(Some).chain(result).filter(|_| is_whole);
                let lost = values.find(|&value| !spelling.mentions(value, &[Form::Register, Form::Constant]));
                let lost = lost.map(|value| value.map_or("r".into(), |position| position.to_string()));
                ensure!(lost.is_none(), Parse, "it leaves out `{{{}}}`", lost.unwrap_or_default());
                Ok(spelling)
            });
            let blame = |error: Error| manifest::blame(source, text, error.context(format!("the spelling of `{key}`")));
            this.built_in.insert(key.get_ref().clone(), spelling.map_err(blame)?.into());
        }
        for op in this.all.declared_ops().iter().filter(|op| op.has_spelling()) {
            this.spelling_of(op).map_err(|error| this.blame(&op.name, error))?;
        }
        Ok(this)
    }

    fn parse(&self, text: &str, scope: Scope) -> Result<Spelling> {
        let spelling = Spelling::parse(text, scope)?;
        if self.format != Format::Text && spelling.alias().is_none() {
            for pieces in [&spelling.opening, &spelling.pieces] {
                let sample: String = pieces
                    .iter()
                    .map(|piece| if let Piece::Text(text) = piece { text.as_str() } else { "0" })
                    .collect();
                // A dtype may be spelled as whole fields, and then only a use can tell.
                let is_known = |line: &&str| line.split_whitespace().all(|word| word != "0");
                sample.split([';', '\n']).filter(is_known).try_for_each(packets::check)?;
            }
        }
        Ok(spelling)
    }

    pub fn spelling_of(&self, op: &OpDecl) -> Result<Spelling> {
        let own = Arc::new(op.clone()).in_language(&self.name);
        ensure!(!own.spelling.is_empty(), Unsupported, "it has no spelling on {}", self.name);
        let encloses = op.generic.as_ref().is_some_and(|generic| generic.operands.first() == Some(&Operand::Statement));
        let scope = Scope { operands: op.arity(), has_result: op.op() == Op::Custom, encloses, words: &[] };
        let spelling = self.parse(&own.spelling, scope)?;
        let has_result = spelling.alias().is_some() || spelling.mentions(None, &[Form::Register]);
        ensure!(has_result || !scope.has_result, Parse, "its spelling leaves out its result, `{{r}}`");
        Ok(spelling)
    }

    /// Adds the name of an op to an error, and the rule that gives it.
    pub fn blame(&self, name: &str, error: Error) -> Error {
        let mut given = self.all.rules().flat_map(|rule| rule.given_ops().map(move |op| (rule, op)));
        match given.find(|(_, op)| op.name == name) {
            Some((rule, op)) => rule.blame_op(op, error),
            None => error.context(format!("op `{name}`")),
        }
    }

    pub fn type_name(&self, dtype: DType) -> Result<String> {
        if self.types.is_empty() {
            return Ok(dtype.to_string());
        }
        let listed = [dtype, dtype.with_lanes(1)].into_iter().find_map(|dtype| self.types.get(&dtype.to_string()));
        listed
            .cloned()
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, format!("`[types]` has no {}", dtype.scalar())))
    }

    /// What the device gets of a kernel.
    pub fn binary(&self, source: &str) -> Result<Vec<u8>> {
        if self.format == Format::Text {
            return Ok(source.into());
        }
        let packets = packets::assemble(source, self.format, |name, error| self.blame(name, error))?;
        Ok(packets.into_iter().flat_map(|packet| packet.bytes).collect())
    }
}

impl Renderer for Arc<InstructionSet> {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        selection.expose_folds()?;
        selection.rewrite(&self.select, &mut ())
    }

    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        let source = kernel.selected_by(self, |kernel| printer::print(self, kernel))?;
        self.binary(&source).map(|_| source)
    }

    fn check_spelling(&self, op: &OpDecl) -> Result<()> {
        self.spelling_of(op).map(drop)
    }

    fn rules(&self) -> PatternMatcher {
        self.select.clone()
    }

    fn listing(&self, source: &str) -> Result<String> {
        if self.format == Format::Text {
            return Ok(source.into());
        }
        packets::assemble(source, self.format, |_, error| error).map(|packets| packets::listing(&packets))
    }
}
