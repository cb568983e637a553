//! Ops that a backend or a user declares.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Access, Arg, DType, Graph, Id, IdMap, Op, Sources};
use crate::error::{Result, bail};

/// An op that a backend declares: an instruction or an intrinsic, say.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpDecl {
    /// The name in text.
    pub name: String,
    /// The dtypes of its sources, unless it is generic.
    pub operands: Vec<DType>,
    /// Its dtype, unless it is generic.
    pub result: DType,
    /// How a renderer writes it, with `{0}`, `{1}`, ... for the sources and `{r}` for the result. This is raw source.
    pub spelling: String,
    /// The headers that the spelling needs.
    pub includes: Vec<String>,
    /// What takes the place of those two in some languages.
    pub(crate) translations: Vec<Translation>,
    /// What it computes, for the evaluator and the prover, unless it is generic.
    pub meaning: Option<Meaning>,
    pub(crate) generic: Option<Generic>,
}

/// An op's spelling in one [language](crate::lower::Target::language).
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Translation {
    pub language: String,
    pub spelling: String,
    pub includes: Vec<String>,
}

/// The signature and the meaning of an op that serves many dtypes, takes memory, or has no result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Generic {
    /// Whether it is declared as an `op`, which lowering keeps from the schedule on, rather than as an `instruction`.
    pub is_op: bool,
    pub operands: Vec<Operand>,
    /// For each operand that is memory, what it must hold, if that is stated.
    pub elements: Vec<Option<DType>>,
    /// Whether more sources may follow, which only say what runs before it.
    pub has_rest: bool,
    pub returns: Returns,
    /// The names of its operands, then of the rest or of a dtype that each use states.
    pub names: Vec<String>,
    /// Its declaration from the operands on, and where in that its meaning starts: at the end, if it has none.
    pub text: String,
    pub meaning_at: usize,
    /// The declared ops that the meaning calls, each with its word there.
    pub calls: Vec<(String, Arc<OpDecl>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    Value,
    /// A scalar dtype stands for its vectors too.
    Of(DType),
    /// With the dtype of an earlier operand.
    Like(usize),
    /// Memory or a tile, and what the op does to it.
    Memory(Option<Access>),
    /// A statement that runs inside the op.
    Statement,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Returns {
    Nothing,
    /// A scalar dtype gets the lanes of the first operand.
    Of(DType),
    Like(usize),
    Stated,
}

impl OpDecl {
    /// An op with no stated meaning.
    pub fn new(name: impl Into<String>, operands: Vec<DType>, result: DType, spelling: impl Into<String>) -> Self {
        let (name, spelling, includes, translations) = (name.into(), spelling.into(), Vec::new(), Vec::new());
        Self { name, operands, result, spelling, includes, translations, meaning: None, generic: None }
    }

    /// Whether its dtypes follow from each use, as for an `instruction`, and an `op` that takes memory or has no result.
    pub fn is_generic(&self) -> bool {
        self.generic.is_some()
    }

    /// Whether [`Graph::meaning`] can say what it computes.
    pub fn has_meaning(&self) -> bool {
        self.generic.as_ref().map_or(self.meaning.is_some(), |generic| generic.meaning_at < generic.text.len())
    }

    /// Whether it has a spelling in any language.
    pub fn has_spelling(&self) -> bool {
        !self.spelling.is_empty() || !self.translations.is_empty()
    }

    /// Whether it is an `op` that takes memory or has no result.
    pub(crate) fn has_effects(&self) -> bool {
        self.generic.as_ref().is_some_and(|generic| generic.is_op)
    }

    /// The number of its operands.
    pub(crate) fn arity(&self) -> usize {
        self.generic.as_ref().map_or(self.operands.len(), |generic| generic.operands.len())
    }

    /// The op with only the spelling that it has in this language.
    pub(crate) fn in_language(self: &Arc<Self>, language: &str) -> Arc<Self> {
        if self.translations.is_empty() {
            return self.clone();
        }
        let mut own = Self { translations: Vec::new(), ..Self::clone(self) };
        if let Some(found) = self.translations.iter().find(|translation| translation.language == language) {
            (own.spelling, own.includes) = (found.spelling.clone(), found.includes.clone());
        }
        Arc::new(own)
    }

    /// The op of its nodes: `custom`, or `group.effect` if it has no result.
    pub fn op(&self) -> Op {
        if self.generic.as_ref().is_some_and(|generic| generic.returns == Returns::Nothing) {
            Op::Effect
        } else {
            Op::Custom
        }
    }

    /// Its dtype over these sources; `None` where each use states it.
    pub(crate) fn dtype(&self, graph: &Graph, sources: &[Id]) -> Option<DType> {
        let of = |position: usize| sources.get(position).map(|&source| graph.dtype(source));
        match self.generic.as_ref().map_or(Returns::Of(self.result), |generic| generic.returns) {
            Returns::Nothing => Some(DType::VOID),
            Returns::Of(dtype) if dtype.is_vector() || !self.is_generic() => Some(dtype),
            Returns::Of(dtype) => Some(dtype.with_lanes(of(0).map_or(1, DType::lanes))),
            Returns::Like(position) => of(position),
            Returns::Stated => None,
        }
    }

    fn key(&self) -> impl Eq {
        let meaning = self.meaning.as_ref().map(|meaning| meaning.graph.fingerprint(meaning.result));
        (
            &self.name,
            &self.operands,
            self.result,
            (&self.spelling, &self.includes, &self.translations),
            meaning,
            &self.generic,
        )
    }
}

impl PartialEq for OpDecl {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for OpDecl {}

impl Hash for OpDecl {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// A pure expression over variables that stand for an op's sources.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Meaning {
    /// Owns the nodes.
    pub graph: Graph,
    /// One `var` for each source.
    pub operands: Vec<Id>,
    /// The value.
    pub result: Id,
}

impl Meaning {
    /// The expression `result` over `operands`.
    pub fn new(graph: Graph, operands: Vec<Id>, result: Id) -> Self {
        Self { graph, operands, result }
    }
}

impl Graph {
    /// The declaration of a declared op.
    pub fn declared(&self, id: Id) -> Option<&Arc<OpDecl>> {
        if let Arg::Custom(decl) = self.arg(id) { Some(decl) } else { None }
    }

    pub(crate) fn generic(&self, id: Id) -> Option<&Generic> {
        self.declared(id)?.generic.as_ref()
    }

    /// What a declared op computes, over its own sources. That may hold other declared ops.
    pub fn meaning(&mut self, id: Id) -> Result<Id> {
        let Some(decl) = self.declared(id).cloned() else { return Ok(id) };
        if let Some(generic) = decl.generic.as_ref().filter(|_| decl.has_meaning()) {
            let meaning = super::text::read_meaning(self, id, generic);
            return meaning.map_err(|error| error.context(format!("the meaning of `{}`", decl.name)));
        }
        let Some(Meaning { graph, operands, result }) = &decl.meaning else {
            bail!(Unsupported, "op `{}` is declared without a meaning", decl.name)
        };
        let mut new: IdMap<Id> = operands.iter().copied().zip(self.sources(id).iter().copied()).collect();
        for part in graph.postorder(*result) {
            if !new.contains_key(&part) {
                let sources: Sources = graph.sources(part).iter().map(|source| new[source]).collect();
                new.insert(part, self.try_node(graph.op(part), graph.dtype(part), &sources, graph.arg(part).clone())?);
            }
        }
        Ok(new[result])
    }

    /// Whether there is a generic op under a node.
    pub(crate) fn has_generic_ops(&self, root: Id) -> bool {
        self.may_have(&[Op::Custom, Op::Effect]) && self.postorder(root).iter().any(|&id| self.generic(id).is_some())
    }

    /// `root` with every generic op replaced by its meaning.
    pub fn without_generic_ops(&mut self, root: Id) -> Result<Id> {
        self.with_generic_ops(root, |_| false)
    }

    /// The same, but for those that `keep` accepts.
    pub(crate) fn with_generic_ops(&mut self, mut root: Id, keep: impl Fn(&Arc<OpDecl>) -> bool) -> Result<Id> {
        let goes = |graph: &Graph, id: Id| graph.declared(id).is_some_and(|decl| decl.is_generic() && !keep(decl));
        while self.may_have(&[Op::Custom, Op::Effect]) && self.postorder(root).iter().any(|&id| goes(self, id)) {
            root = self.transform(
                root,
                |_, _| true,
                |graph, id, sources| match graph.with_sources(id, sources) {
                    node if goes(graph, node) => graph.meaning(node).unwrap_or_else(|error| graph.fail(error)),
                    node => node,
                },
            );
            self.take_error()?;
        }
        Ok(root)
    }
}
