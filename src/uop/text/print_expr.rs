//! Writes one node over the texts of its sources.

use smallvec::SmallVec;

use super::args;
use super::build::shared_operands;
use super::expr::{ATOM, COMPARISON, OPERATORS, PREFIX, SHIFT};
use super::lexer::is_word;
use super::literal::Literal;
use crate::uop::{Arg, DType, Graph, Id, Op};

/// An expression, and the precedence of its outermost operator.
#[derive(Clone)]
pub(super) struct Text(pub String, pub u8);

impl Text {
    pub fn atom(text: impl Into<String>) -> Self {
        Self(text.into(), ATOM)
    }

    fn within(&self, least: u8) -> std::borrow::Cow<'_, str> {
        if self.1 >= least { self.0.as_str().into() } else { format!("({})", self.0).into() }
    }
}

pub(super) type Texts = SmallVec<[Text; 4]>;

/// A constant, with its dtype unless the reader would give it that one, as `expected` or by default.
pub(super) fn constant(graph: &Graph, id: Id, expected: Option<DType>) -> Text {
    let dtype = graph.dtype(id);
    match graph.const_bits(id).and_then(|bits| Literal::decode(dtype.scalar(), bits)) {
        Some(literal) if expected.unwrap_or(literal.default_dtype()) == dtype => Text(literal.to_string(), PREFIX),
        Some(literal) => Text::atom(format!("{dtype}({literal})")),
        None => node(graph, id, &[], "", false),
    }
}

/// The texts of a node's sources, of which `text_of` gives those that are no constants.
pub(super) fn sources(graph: &Graph, id: Id, mut text_of: impl FnMut(Id) -> Text) -> Texts {
    let (op, sources) = (graph.op(id), graph.sources(id));
    let shared = shared_operands(op);
    let has_typed_operand = sources[shared.clone()].iter().any(|&source| graph.op(source) != Op::Const);
    let text = |(position, &source): (usize, &Id)| {
        let own = graph.dtype(source);
        let expected = match op {
            _ if graph.op(source) != Op::Const => return text_of(source),
            _ if shared.contains(&position) && !has_typed_operand && position == shared.start => Some(DType::VOID),
            Op::Store if position == 2 => Some(own.with_lanes(1)),
            _ => ((op == Op::Custom && graph.generic(id).is_none()) || !shared.is_empty()).then_some(own),
        };
        constant(graph, source, expected)
    };
    sources.iter().enumerate().map(text).collect()
}

/// `buffer[index if gate]`.
pub(super) fn element(buffer: &Text, index: &Text, gate: Option<&Text>) -> String {
    match gate {
        Some(gate) => format!("{}[{} if {}]", buffer.within(ATOM), index.0, gate.0),
        None => format!("{}[{}]", buffer.within(ATOM), index.0),
    }
}

fn listed(texts: &[Text]) -> String {
    texts.iter().map(|text| text.0.as_str()).collect::<Vec<_>>().join(", ")
}

/// `callee` is the name of a declared op, and `unnumbered` leaves out the number of a range or a local.
pub(super) fn node(graph: &Graph, id: Id, sources: &[Text], callee: &str, unnumbered: bool) -> Text {
    let (op, dtype, arg) = (graph.op(id), graph.dtype(id), graph.arg(id));
    if let (Some(&(symbol, _, precedence)), [left, right]) = (OPERATORS.iter().find(|entry| entry.1 == op), sources) {
        // Few readers know how shifts and bitwise operators bind, so those get brackets that are not needed.
        let least = match precedence {
            COMPARISON => [SHIFT + 1; 2],
            ..=SHIFT => [if left.1 == precedence { precedence } else { PREFIX }, PREFIX],
            _ => [precedence, precedence + 1],
        };
        return Text([&left.within(least[0]), " ", symbol, " ", &right.within(least[1])].concat(), precedence);
    }
    let is_inferred = graph.infer_dtype(op, graph.sources(id), arg) == Some(dtype);
    Text::atom(match (op, arg, sources) {
        (Op::Neg, _, [value]) => return Text(format!("-{}", value.within(ATOM)), PREFIX),
        (Op::Load, _, [buffer, index, gate @ ..]) if is_inferred => element(buffer, index, gate.first()),
        (Op::Pick, Arg::Lanes(lanes), [vector]) if lanes.windows(2).all(|pair| pair[0] + 1 == pair[1]) => {
            format!("{}[{}..{}]", vector.within(ATOM), lanes[0], lanes[lanes.len() - 1] + 1)
        }
        (Op::Call, _, [kernel, buffers @ ..]) if is_word(&kernel.0) => format!("{}({})", kernel.0, listed(buffers)),
        (Op::Custom | Op::Effect, ..) if is_inferred => format!("{callee}({})", listed(sources)),
        // In angle brackets, a scalar dtype would get the lanes of the first source.
        (Op::Custom, ..) if !dtype.is_vector() && graph.sources(id).iter().any(|&id| graph.dtype(id).is_vector()) => {
            format!("{dtype}({callee}({}))", listed(sources))
        }
        (Op::Custom, ..) => format!("{callee}<{dtype}>({})", listed(sources)),
        _ => {
            let stated = (!is_inferred).then(|| dtype.to_string());
            match stated.into_iter().chain(args::show(arg, unnumbered)).collect::<Vec<_>>() {
                head if head.is_empty() => format!("{op}({})", listed(sources)),
                head => format!("{op}<{}>({})", head.join(", "), listed(sources)),
            }
        }
    })
}

/// The deepest cut of a node that fits a line.
pub(super) fn brief(graph: &Graph, id: Id) -> String {
    const WIDTH: usize = 110;
    let mut best = cut(graph, id, 1).0;
    for depth in 2..=8 {
        if !best.contains('…') || best.len() > WIDTH {
            break;
        }
        match cut(graph, id, depth).0 {
            text if text.len() <= WIDTH => best = text,
            _ => break,
        }
    }
    if best.len() > 2 * WIDTH { format!("{best:.WIDTH$}…") } else { best }
}

fn cut(graph: &Graph, id: Id, depth: usize) -> Text {
    let name = graph.name(id).unwrap_or_default();
    match (graph.op(id), graph.arg(id)) {
        (Op::Const, _) => constant(graph, id, None),
        (Op::Var | Op::Buffer | Op::Kernel | Op::Code, _) if is_word(name) => Text::atom(name),
        (Op::Var | Op::Buffer | Op::Kernel | Op::Code, _) => Text::atom(format!("{name:?}")),
        (Op::Range, Arg::Axis { id, .. }) => Text::atom(format!("r{id}")),
        (Op::Param, Arg::Memory { slot, .. }) => Text::atom(format!("p{slot}")),
        (Op::Local, Arg::Memory { slot, .. } | Arg::Placed { slot, .. }) => Text::atom(format!("l{slot}")),
        _ if depth == 0 => Text::atom("…"),
        (op, _) if graph.sources(id).len() > 16 => Text::atom(format!("{op}({} sources)", graph.sources(id).len())),
        _ => node(graph, id, &sources(graph, id, |source| cut(graph, source, depth - 1)), name, false),
    }
}
