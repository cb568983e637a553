//! What the freedoms allow: the other ways in which an expression of floats may be computed.
//!
//! A chain of `+` or of `*` counts as a reduction here, for that is what an unrolled one becomes.

use super::Freedom;
use super::guard::is_lossless;
use crate::uop::{Graph, Id, Op, Scalar, Sources};

/// How many readings are listed, and how many of them the solver is given.
const MOST_READINGS: usize = 256;
const MOST_FOR_THE_SOLVER: usize = 8;

/// The readings of an expression, the plain one first. A rule is right if its result always equals one of them.
pub(super) struct Readings {
    pub forms: Vec<Id>,
    /// If not, there are others, which differ from these by the rounding of a sum.
    pub are_all: bool,
}

impl Readings {
    pub fn new(graph: &mut Graph, root: Id, freedoms: &[Freedom]) -> Self {
        if freedoms.is_empty() || freedoms.contains(&Freedom::FastMath) {
            return Self { forms: vec![root], are_all: true };
        }
        let (mut forms, mut are_all, mut next) = (vec![normal_form(graph, root)], true, 0);
        while let Some(&form) = forms.get(next) {
            next += 1;
            let order = graph.postorder(form);
            for (&id, &freedom) in order.iter().flat_map(|id| freedoms.iter().map(move |freedom| (id, freedom))) {
                are_all &= !rounds_freely(graph, id, freedom);
                for other in steps(graph, &order, id, freedom) {
                    let other = graph.replace(form, &[(id, other)]);
                    let other = normal_form(graph, other);
                    if forms.contains(&other) {
                        continue;
                    }
                    if forms.len() == MOST_READINGS {
                        return Self { forms, are_all: false };
                    }
                    forms.push(other);
                }
            }
        }
        Self { forms, are_all }
    }

    /// What a solver should be asked: whether the node that comes second always equals one of the first.
    pub fn claim(&self, graph: &mut Graph, result: Id) -> (Vec<Id>, Id) {
        let normal = if self.forms.len() > 1 { normal_form(graph, result) } else { result };
        if self.forms.contains(&normal) {
            return (vec![normal], normal);
        }
        (self.forms.iter().copied().take(MOST_FOR_THE_SOLVER).collect(), normal)
    }
}

/// Whether the freedoms allow anything but the plain reading of the node.
pub(super) fn are_of_use(freedoms: &[Freedom], from: &Graph, root: Id) -> bool {
    let mut graph = Graph::new();
    let root = graph.import(from, root);
    let root = normal_form(&mut graph, root);
    let order = graph.postorder(root);
    let mut sites = order.iter().flat_map(|&id| freedoms.iter().map(move |&freedom| (id, freedom)));
    sites.any(|(id, freedom)| rounds_freely(&graph, id, freedom) || !steps(&mut graph, &order, id, freedom).is_empty())
}

/// The same values with no `-` between floats, no `* 1.0`, signs outside products, and operands in one order.
fn normal_form(graph: &mut Graph, root: Id) -> Id {
    graph.transform(
        root,
        |_, _| true,
        |graph, id, sources| match (graph.op(id), sources) {
            _ if !graph.dtype(id).is_float() => graph.with_sources(id, sources),
            (Op::Neg, &[a]) => negated(graph, a),
            (op @ (Op::Add | Op::Sub), &[a, b]) => {
                let b = if op == Op::Sub { negated(graph, b) } else { b };
                graph.apply(Op::Add, &[a.min(b), a.max(b)])
            }
            (op @ (Op::Mul | Op::Div | Op::Fma), &[a, b, ref rest @ ..]) => {
                let [(a, is_a_negated), (b, is_b_negated)] = [a, b].map(|factor| without_sign(graph, factor));
                let (a, b) = if op == Op::Div { (a, b) } else { (a.min(b), a.max(b)) };
                let signed = |graph: &mut Graph, id| if is_a_negated == is_b_negated { id } else { negated(graph, id) };
                let magnitude = match (rest, [a, b].map(|factor| graph.const_float(factor) == Some(1.0))) {
                    (&[term], _) => {
                        let a = signed(graph, a);
                        return graph.apply(op, &[a, b, term]);
                    }
                    (_, [_, true]) => a,
                    (_, [true, _]) if op == Op::Mul => b,
                    _ => graph.apply(op, &[a, b]),
                };
                signed(graph, magnitude)
            }
            _ => graph.with_sources(id, sources),
        },
    )
}

fn without_sign(graph: &Graph, id: Id) -> (Id, bool) {
    if graph.op(id) == Op::Neg { (graph.sources(id)[0], true) } else { (id, false) }
}

fn negated(graph: &mut Graph, id: Id) -> Id {
    match without_sign(graph, id) {
        (magnitude, true) => magnitude,
        _ => graph.apply(Op::Neg, &[id]),
    }
}

/// The two sources of a node with this op, in both orders.
fn either_way(graph: &Graph, id: Id, op: Op) -> Vec<[Id; 2]> {
    match *graph.sources(id) {
        [a, b] if graph.op(id) == op => vec![[a, b], [b, a]],
        _ => Vec::new(),
    }
}

/// Whether the freedom gives the node more ways to round than [`steps`] lists.
fn rounds_freely(graph: &Graph, id: Id, freedom: Freedom) -> bool {
    let (op, fold) = (graph.op(id), graph.fold_op(id));
    let has = |wanted| graph.sources(id).iter().any(|&source| graph.op(without_sign(graph, source).0) == wanted);
    let is_long_sum = fold == Some(Op::Add);
    graph.dtype(id).is_float()
        && match freedom {
            Freedom::Reorder => is_long_sum || fold == Some(Op::Mul) || matches!(op, Op::Add | Op::Mul) && has(op),
            Freedom::Contract => is_long_sum && product_under(graph, graph.sources(id)[0]).is_some(),
            Freedom::Factor => is_long_sum,
            Freedom::Split => graph.dtype(id).scalar() == Scalar::F32 && (is_long_sum || op == Op::Add) && has(Op::Mul),
            _ => false,
        }
}

/// What the node may become by one use of the freedom. `order` has all nodes of its expression.
fn steps(graph: &mut Graph, order: &[Id], id: Id, freedom: Freedom) -> Vec<Id> {
    match freedom {
        _ if !graph.dtype(id).is_float() => Vec::new(),
        Freedom::Reorder => reordered(graph, id),
        Freedom::Contract => contracted(graph, order, id),
        Freedom::Divide => divided(graph, id),
        Freedom::Factor => factored(graph, id),
        Freedom::Mask => masked(graph, id),
        Freedom::Widen => widened(graph, id).into_iter().collect(),
        Freedom::Split | Freedom::FastMath => Vec::new(),
    }
}

fn reordered(graph: &mut Graph, id: Id) -> Vec<Id> {
    let mut others = Vec::new();
    for op in [Op::Add, Op::Mul] {
        for [inner, c] in either_way(graph, id, op) {
            for [a, b] in either_way(graph, inner, op) {
                let first = graph.apply(op, &[a, c]);
                others.push(graph.apply(op, &[first, b]));
            }
        }
    }
    others
}

/// The product that a term is, but for signs and widening casts.
fn product_under(graph: &Graph, mut term: Id) -> Option<Id> {
    loop {
        let &source = graph.sources(term).first()?;
        let (from, to) = (graph.dtype(source).scalar(), graph.dtype(term).scalar());
        match graph.op(term) {
            Op::Mul => return Some(term),
            Op::Neg | Op::Cast if from.is_float() && is_lossless(from, to) => term = source,
            _ => return None,
        }
    }
}

fn contracted(graph: &mut Graph, order: &[Id], id: Id) -> Vec<Id> {
    let mut others = Vec::new();
    for [term, rest] in either_way(graph, id, Op::Add) {
        let Some(product) = product_under(graph, term) else { continue };
        // A value is the same for all its readers.
        let compares_it = |&reader: &Id| {
            (graph.op(reader).is_comparison() || graph.op(reader) == Op::Max || graph.fold_op(reader) == Some(Op::Max))
                && graph.sources(reader).iter().any(|&source| product_under(graph, source) == Some(product))
        };
        if order.iter().any(compares_it) {
            continue;
        }
        let way = graph.postorder_where(term, |id| id >= product);
        let dtype = graph.dtype(id);
        let [a, b] = [0, 1].map(|position| graph.cast(graph.sources(product)[position], dtype));
        let signs = way.iter().filter(|&&id| graph.op(id) == Op::Neg).count();
        let a = if signs % 2 == 1 { negated(graph, a) } else { a };
        let wide_product = graph.apply(Op::Mul, &[a, b]);
        others.extend([graph.apply(Op::Fma, &[a, b, rest]), graph.apply(Op::Add, &[wide_product, rest])]);
    }
    others
}

fn divided(graph: &mut Graph, id: Id) -> Vec<Id> {
    let mut pairs = either_way(graph, id, Op::Mul);
    pairs.retain(|&[_, factor]| graph.op(factor) == Op::Recip);
    pairs.into_iter().map(|[a, factor]| graph.apply(Op::Div, &[a, graph.sources(factor)[0]])).collect()
}

/// The ways to read a node as `op(rest, factor)`, where the op is `*` or `/`.
fn scalings(graph: &mut Graph, id: Id) -> Vec<(Op, Id, Id)> {
    let (magnitude, is_negated) = without_sign(graph, id);
    let quotient = either_way(graph, magnitude, Op::Div).into_iter().take(1).map(|pair| (Op::Div, pair));
    let products = either_way(graph, magnitude, Op::Mul).into_iter().map(|pair| (Op::Mul, pair));
    let itself = (Op::Mul, [graph.float(graph.dtype(id), 1.0), magnitude]);
    let signed =
        |(op, [rest, factor]): (Op, [Id; 2])| (op, if is_negated { negated(graph, rest) } else { rest }, factor);
    quotient.chain(products).chain([itself]).map(signed).collect()
}

fn factored(graph: &mut Graph, id: Id) -> Vec<Id> {
    let mut others = Vec::new();
    if let Some(&terms) = either_way(graph, id, Op::Add).first() {
        let [first, second] = terms.map(|term| scalings(graph, term));
        for (op, a, factor) in first {
            for &(_, b, _) in second.iter().filter(|other| (other.0, other.2) == (op, factor)) {
                let sum = graph.apply(Op::Add, &[a, b]);
                others.extend((graph.const_float(factor) != Some(1.0)).then(|| graph.apply(op, &[sum, factor])));
            }
        }
    }
    for (op, sum, factor) in scalings(graph, id) {
        if let Some(&terms) = either_way(graph, sum, Op::Add).first() {
            let terms = terms.map(|term| graph.apply(op, &[term, factor]));
            others.push(graph.apply(Op::Add, &terms));
        }
    }
    others
}

/// A term with a factor that is zero by a condition on integers alone, as a `where` with the product in its other arm.
/// The number is that arm's position among the sources.
fn skippable(graph: &mut Graph, term: Id) -> Vec<(Id, usize)> {
    let mut factors = either_way(graph, term, Op::Mul);
    factors.push([term, graph.float(graph.dtype(term), 1.0)]);
    let mut found = Vec::new();
    for [choice, other] in factors.into_iter().filter(|pair| graph.op(pair[0]) == Op::Where).collect::<Vec<_>>() {
        let sources = Sources::from_slice(graph.sources(choice));
        let is_on_indices = graph.postorder(sources[0]).into_iter().all(|id| !graph.dtype(id).is_float());
        for (zero, kept) in [(1, 2), (2, 1)] {
            if is_on_indices && graph.const_float(sources[zero]) == Some(0.0) {
                let product = graph.apply(Op::Mul, &[sources[kept], other]);
                found.push((graph.with_source(choice, kept, product), kept));
            }
        }
    }
    found
}

fn masked(graph: &mut Graph, id: Id) -> Vec<Id> {
    let mut others = Vec::new();
    if graph.fold_op(id) == Some(Op::Add) {
        let terms = skippable(graph, graph.sources(id)[0]);
        others.extend(terms.into_iter().map(|(term, _)| graph.with_source(id, 0, term)));
    }
    for [term, rest] in either_way(graph, id, Op::Add) {
        for (choice, kept) in skippable(graph, term) {
            let mut sources = [graph.sources(choice)[0], rest, rest];
            sources[kept] = graph.apply(Op::Add, &[graph.sources(choice)[kept], rest]);
            others.extend([graph.apply(Op::Add, &[choice, rest]), graph.apply(Op::Where, &sources)]);
        }
    }
    others
}

/// The `f32` that a half was rounded from, where it is widened again.
fn widened(graph: &mut Graph, id: Id) -> Option<Id> {
    let cast_from = |id: Id| (graph.op(id) == Op::Cast).then(|| graph.sources(id)[0]);
    let (half, single) = cast_from(id).and_then(|half| Some((half, cast_from(half)?)))?;
    let [to, via, from] = [id, half, single].map(|id| graph.dtype(id).scalar());
    let is_allowed = from == Scalar::F32 && matches!(via, Scalar::F16 | Scalar::BF16) && is_lossless(from, to);
    is_allowed.then(|| graph.cast(single, graph.dtype(id)))
}
