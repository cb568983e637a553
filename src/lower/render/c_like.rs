//! The renderer for C-like languages: its loops, accumulators and locals. Nothing that it writes is undefined in C,
//! whatever the values are.

use std::rc::Rc;
use std::sync::Arc;

use super::spelling::Site;
use super::values::padded;
use super::{Dialect, Kernel, Prelude, Renderer, select};
use crate::error::{Result, bail};
use crate::lower::analysis::kind;
use crate::lower::{Selection, spellings};
use crate::rewrite::PatternMatcher;
use crate::uop::{Arg, AxisKind, DType, Graph, Id, IdMap, NestStep, Op, OpDecl, Scalar, Space, StepKind, scalar};

/// A spelling that names its result is statements, and any other is an expression.
const RESULT: &str = "{r}";

/// Renders kernels in the language that a [`Dialect`] spells.
#[derive(Clone, Debug)]
pub struct CLike<D>(Arc<D>);

impl<D: Dialect> CLike<D> {
    /// The renderer for this dialect.
    pub fn new(dialect: D) -> Self {
        Self(dialect.into())
    }
}

impl<D: Dialect + 'static> Renderer for CLike<D> {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        select::select(self.0.clone(), selection)
    }

    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        kernel.selected_by(self, |kernel| print(&*self.0, kernel))
    }

    fn check_spelling(&self, op: &OpDecl) -> Result<()> {
        let is_plain = |hole: &&str| *hole == "r" || hole.parse::<usize>().is_ok();
        match spellings::holes(&op.spelling).find(|hole| !op.is_generic() && !is_plain(hole)) {
            Some(hole) => bail!(Compile, "{}", spellings::unknown_hole(op, hole)),
            None => spellings::check_holes(op, op.arity()),
        }
    }

    fn rules(&self) -> PatternMatcher {
        select::rules().map(|rules| rules.with_context(Default::default)).unwrap_or_default()
    }
}

fn print(dialect: &dyn Dialect, kernel: &Kernel<'_>) -> Result<String> {
    let (graph, steps) = (kernel.graph, kernel.nest.steps());
    let mask = steps
        .iter()
        .map(NestStep::node)
        .find(|&node| matches!(graph.name(node), Some("c.mask" | "c.flags")) && graph.op(node) == Op::Custom);
    let mut writer = Writer {
        dialect,
        kernel,
        graph,
        steps,
        prelude: Prelude::default(),
        mask_lane: mask.map_or(Scalar::I32, |mask| graph.dtype(graph.sources(mask)[0]).scalar()),
        names: Vec::with_capacity(steps.len()),
        totals: IdMap::default(),
        types: Vec::new(),
        shared: String::new(),
        body: String::with_capacity(48 * steps.len()),
        depth: 1,
        item_loop: None,
    };
    let signature = dialect.signature(&mut writer.prelude, kernel);
    for position in 0..steps.len() {
        let name = writer.step(position)?;
        writer.names.push((!name.is_empty()).then(|| name.into()));
    }
    let Writer { prelude, shared, body, .. } = writer;
    Ok(format!("{}{signature}\n{shared}{body}}}\n", prelude.text))
}

pub(super) struct Writer<'a> {
    pub dialect: &'a dyn Dialect,
    pub kernel: &'a Kernel<'a>,
    pub graph: &'a Graph,
    steps: &'a [NestStep],
    pub prelude: Prelude,
    /// The lane of the masks that selection has made.
    mask_lane: Scalar,
    /// How each step so far is written where it is used. A constant is written only then.
    names: Vec<Option<Rc<str>>>,
    /// The accumulator of each total.
    totals: IdMap<String>,
    types: Vec<(DType, String)>,
    /// Declarations that must stand at the top of the function.
    shared: String,
    body: String,
    depth: usize,
    /// The step that opened the item loop that is being written.
    item_loop: Option<usize>,
}

impl<'a> Writer<'a> {
    pub fn line(&mut self, parts: &[&str]) {
        self.body.extend(std::iter::repeat_n("  ", self.depth).chain(parts.iter().copied()).chain(["\n"]));
    }

    /// The dtype that holds a value: `bool` lanes are a mask, and lanes are padded to a power of two.
    pub fn held_as(&self, dtype: DType) -> DType {
        if dtype.is_bool() && dtype.is_vector() { padded(dtype).with_scalar(self.mask_lane) } else { padded(dtype) }
    }

    pub fn type_name(&mut self, dtype: DType) -> String {
        if !dtype.is_vector() {
            return self.dialect.scalar_type(dtype.scalar()).into();
        }
        let held = self.held_as(dtype);
        let known = self.types.iter().position(|(known, _)| *known == held).unwrap_or_else(|| {
            self.types.push((held, self.dialect.vector_type(&mut self.prelude, held)));
            self.types.len() - 1
        });
        self.types[known].1.clone()
    }

    pub fn node_of(&self, step: u32) -> Id {
        self.steps[step as usize].node()
    }

    pub fn dtype_of(&self, step: u32) -> DType {
        self.graph.dtype(self.node_of(step))
    }

    /// How an earlier step is written where it is used.
    pub fn mention(&mut self, step: u32) -> Rc<str> {
        self.names[step as usize].clone().unwrap_or_else(|| {
            let constant =
                self.graph.const_bits(self.node_of(step)).map(|bits| self.constant(self.dtype_of(step), bits));
            self.names[step as usize].insert(constant.unwrap_or_default().into()).clone()
        })
    }

    fn is_instruction(&self, node: Id, name: &str) -> bool {
        self.graph.declared(node).is_some_and(|decl| decl.is_generic() && decl.name == name)
    }

    /// Writes a step, and returns how it is mentioned.
    fn step(&mut self, position: usize) -> Result<String> {
        let (graph, step) = (self.graph, &self.steps[position]);
        let (node, dtype, inputs) = (step.node(), graph.dtype(step.node()), step.inputs());
        for header in graph.declared(node).iter().flat_map(|decl| &decl.includes) {
            self.prelude.declare(header, |_| format!("#include <{header}>"));
        }
        let value = match (step.kind(), graph.op(node), graph.arg(node)) {
            (StepKind::Open, ..) => return Ok(self.open(position)),
            (StepKind::Close, ..) => {
                self.depth -= 1;
                self.item_loop.take_if(|open| *open == inputs[0] as usize);
                return Ok(self.statement("}"));
            }
            (StepKind::Start, _, &Arg::Fold(fold)) => return Ok(self.start(position, fold)),
            (StepKind::Fold, ..) => {
                let [accumulator, value] = [0, 1].map(|input| self.mention(inputs[input]));
                self.line(&[&accumulator, " = ", &value, ";"]);
                return Ok(String::new());
            }
            (StepKind::Enter, ..) => bail!(Unsupported, "C has no statement that runs inside another"),
            (_, Op::Const | Op::Tile, _) => return Ok(String::new()),
            (_, Op::Param, _) => {
                return Ok(format!(
                    "p{}",
                    self.kernel.params.iter().position(|&(param, _)| param == node).unwrap_or(0)
                ));
            }
            (_, Op::Var, _) => {
                return Ok(format!("v{}", self.kernel.vars.iter().position(|&var| var == node).unwrap_or(0)));
            }
            (_, Op::Local, _) => return Ok(self.local(position)),
            (_, Op::Splat, _) => self.splat(dtype, inputs[0]),
            (_, Op::Iota, _) => self.iota(dtype),
            (_, Op::Concat, _) => self.pick(dtype, inputs, &(0..dtype.lanes()).collect::<Vec<_>>()),
            (_, _, Arg::Lanes(lanes)) => {
                let is_pair = self.is_instruction(graph.sources(node)[0], "c.pair");
                self.pick(dtype, if is_pair { &self.steps[inputs[0] as usize].inputs()[1..] } else { inputs }, lanes)
            }
            (_, _, Arg::Custom(decl)) if decl.is_generic() => return self.instruction(position, decl),
            (_, _, Arg::Custom(decl)) => {
                let fill = |text: String, (at, &input): (usize, &u32)| {
                    text.replace(&format!("{{{at}}}"), &self.mention(input))
                };
                let text = inputs.iter().enumerate().fold(decl.spelling.clone(), fill);
                if !text.contains(RESULT) {
                    return Ok(self.bind(position, &text));
                }
                return Ok(self.assign(position, &text));
            }
            (_, op, _) => bail!(Unsupported, "C has no {op} on {dtype}"),
        };
        Ok(self.bind(position, &value))
    }

    fn instruction(&mut self, position: usize, decl: &OpDecl) -> Result<String> {
        let (node, inputs) = (self.steps[position].node(), self.steps[position].inputs());
        let site = Site { inputs, result: self.graph.dtype(node), lane: None };
        Ok(match (decl.name.as_str(), decl.spelling.as_bytes()) {
            ("total", []) => self.totals.get(&node).cloned().unwrap_or_default(),
            ("fold", []) => self.mention(inputs[0]).to_string(),
            ("c.pair", []) => String::new(),
            ("c.product", []) => self.product(position).map(|()| String::new())?,
            (name, []) => bail!(Unsupported, "instruction `{name}` has no spelling"),
            (_, [b'{', b'0'..=b'9', b'}']) => self.fill(site, &decl.spelling)?,
            _ if decl.spelling.contains(RESULT) => {
                let text = self.fill(site, &decl.spelling.replace(RESULT, &format!("t{position}")))?;
                self.assign(position, &text)
            }
            (_, spelling) if site.result == DType::VOID || spelling.ends_with(b";") => {
                let mut text = self.fill(site, &decl.spelling)?;
                text.extend((decl.has_effects() && !text.ends_with([';', '}'])).then_some(';'));
                // Outside an item loop every item would do the same store.
                if self.kernel.items > 1 && self.item_loop.is_none() && self.graph.written(node).next().is_some() {
                    return Ok(self.statement(&format!("if ({} == 0) {{ {text} }}", self.dialect.item_index())));
                }
                self.statement(&text)
            }
            _ => self.fill(site, &decl.spelling).map(|value| self.bind(position, &value))?,
        })
    }

    /// Writes a statement, which nothing mentions.
    fn statement(&mut self, text: &str) -> String {
        if !text.is_empty() {
            self.line(&[text]);
        }
        String::new()
    }

    /// Names a step's value.
    fn bind(&mut self, position: usize, value: &str) -> String {
        let (type_name, name) = (self.type_name(self.dtype_of(position as u32)), format!("t{position}"));
        self.line(&[&type_name, " ", &name, " = ", value, ";"]);
        name
    }

    /// Names a step's value, which statements write.
    fn assign(&mut self, position: usize, statements: &str) -> String {
        let (type_name, name) = (self.type_name(self.dtype_of(position as u32)), format!("t{position}"));
        let end = if statements.ends_with(';') { "" } else { ";" };
        self.line(&[&type_name, " ", &name, "; ", &statements.replace(RESULT, &name), end]);
        name
    }

    fn start(&mut self, position: usize, fold: Op) -> String {
        let (graph, reduce, name) = (self.graph, self.steps[position].node(), format!("acc{position}"));
        let (dtype, next) = (graph.dtype(reduce), graph.sources(graph.sources(reduce)[0]).first());
        let qualifier =
            if next.is_some_and(|&next| self.is_instruction(next, "c.volatile")) { "volatile " } else { "" };
        let (type_name, identity) =
            (self.type_name(dtype), self.constant(dtype, scalar::identity(fold, dtype.scalar())));
        self.line(&[qualifier, &type_name, " ", &name, " = ", &identity, ";"]);
        self.totals.extend(self.kernel.total(reduce).map(|total| (total, name.clone())));
        name
    }

    fn local(&mut self, position: usize) -> String {
        let (node, name) = (self.steps[position].node(), format!("local{position}"));
        let is_shared =
            self.kernel.items > 1 && self.item_loop.is_none() && self.graph.space(node) != Some(Space::Registers);
        let declaration =
            self.dialect.local(&name, self.graph.dtype(node).scalar(), self.graph.size(node).max(1), is_shared);
        if is_shared {
            self.shared.extend(["  ", &declaration, "\n"])
        } else {
            self.line(&[&declaration])
        }
        name
    }

    fn open(&mut self, position: usize) -> String {
        let (range, name) = (self.steps[position].node(), format!("r{position}"));
        let (count, index) = (self.mention(self.steps[position].inputs()[0]), self.dialect.scalar_type(Scalar::Index));
        match kind(self.graph, range) {
            AxisKind::Thread => self.line(&[&self.dialect.thread_block(&name, &count)]),
            AxisKind::Item if self.kernel.items > 1 && self.item_loop.is_none() => {
                self.item_loop = Some(position);
                let (first, items) = (self.dialect.item_index(), self.kernel.items);
                self.line(&[&format!("for ({index} {name} = {first}; {name} < {count}; {name} += {items}) {{")]);
            }
            _ => {
                if let Some((points, _)) = self.kernel.nest.short_loop(self.graph, position) {
                    self.line(&[&self.dialect.unroll_hint(points)]);
                }
                self.line(&[&format!("for ({index} {name} = 0; {name} < {count}; {name}++) {{")]);
            }
        }
        self.depth += 1;
        name
    }
}
