//! Whether a declared op's meaning is a dot product. It follows every bit of the operands, so the answer is exact.

use std::sync::Arc;

use crate::uop::{Arg, Graph, Id, IdMap, Op, OpDecl, Scalar};

/// Terms in one lane, past which a meaning is no dot product.
const MOST_TERMS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Bit {
    Known(bool),
    /// Of this operand, at this position.
    Of(usize, usize),
}

/// Bits that only come from elsewhere, the lowest first.
type Word = Vec<Bit>;
/// A sum of products of words, which wraps at their width.
type Lane = Vec<Vec<Word>>;

fn word(lane: &Lane) -> Option<&Word> {
    let [term] = &lane[..] else { return None };
    if let [only] = &term[..] { Some(only) } else { None }
}

fn resized(word: &[Bit], from: Scalar, bits: usize) -> Word {
    let fill = word.last().copied().filter(|_| !from.is_unsigned()).unwrap_or(Bit::Known(false));
    word.iter().copied().chain(std::iter::repeat(fill)).take(bits).collect()
}

fn constant(word: &Word) -> Option<u64> {
    word.iter()
        .rev()
        .try_fold(0, |value, bit| if let Bit::Known(bit) = bit { Some(value << 1 | u64::from(*bit)) } else { None })
}

fn lanewise(op: Op, [from, to]: [Scalar; 2], a: &Lane, b: &Lane) -> Option<Lane> {
    let (bits, zero) = (8 * to.bytes(), Bit::Known(false));
    let count = || constant(word(b)?).filter(|&count| count < bits as u64).map(|count| count as usize);
    let wired = match op {
        _ if a.len() * b.len() > MOST_TERMS => return None,
        Op::Add => return Some([&a[..], b].concat()),
        Op::Mul => {
            let terms = a.iter().flat_map(|left| b.iter().map(move |right| [&left[..], right].concat()));
            return Some(terms.collect::<Lane>()).filter(|terms| terms.iter().all(|term| term.len() == 2));
        }
        Op::Cast if from.bytes() == to.bytes() => return Some(a.clone()),
        Op::Cast => resized(word(a)?, from, bits),
        Op::Shr => resized(&word(a)?[count()?..], from, bits),
        Op::Shl => std::iter::repeat_n(zero, count()?).chain(word(a)?.iter().copied()).take(bits).collect(),
        Op::And => {
            let both = |pair: (&Bit, &Bit)| match pair {
                (&Bit::Known(is_set), &other) | (&other, &Bit::Known(is_set)) => {
                    Some(if is_set { other } else { zero })
                }
                _ => None,
            };
            word(a)?.iter().zip(word(b)?).map(both).collect::<Option<_>>()?
        }
        _ => return None,
    };
    Some(vec![vec![wired]])
}

fn lanes_of(graph: &Graph, id: Id, operands: &[Id], known: &IdMap<Vec<Lane>>) -> Option<Vec<Lane>> {
    let (dtype, sources) = (Some(graph.dtype(id)).filter(|dtype| dtype.is_int())?, graph.sources(id));
    let (bits, lanes) = (8 * dtype.scalar().bytes(), usize::from(dtype.lanes()));
    let cut = |all: Word| all.chunks(bits).map(|word| vec![vec![word.to_vec()]]).collect();
    let all = || sources.iter().flat_map(|source| &known[source]);
    Some(match (graph.op(id), graph.arg(id)) {
        (Op::Var, _) => {
            let operand = operands.iter().position(|&own| own == id)?;
            cut((0..bits * lanes).map(|at| Bit::Of(operand, at)).collect())
        }
        (_, Arg::Bits(value)) => cut((0..bits * lanes).map(|at| Bit::Known(value >> (at % bits) & 1 == 1)).collect()),
        (Op::Bitcast, _) if graph.dtype(sources[0]).lanes() != dtype.lanes() => {
            cut(all().map(|lane| word(lane).cloned()).collect::<Option<Vec<Word>>>()?.concat())
        }
        (Op::Bitcast | Op::Concat | Op::Splat, _) => all().cycle().take(lanes).cloned().collect(),
        (_, Arg::Lanes(picked)) => picked.iter().map(|&lane| known[&sources[0]][usize::from(lane)].clone()).collect(),
        (Op::Across, Arg::Fold(Op::Add)) => vec![all().flatten().cloned().collect()],
        (op, _) => {
            let (first, last) = (*sources.first()?, *sources.last()?);
            let scalars = [graph.dtype(first).scalar(), dtype.scalar()];
            known[&first].iter().zip(&known[&last]).map(|(a, b)| lanewise(op, scalars, a, b)).collect::<Option<_>>()?
        }
    })
}

/// The lanes of an op, over the bits of its operands.
fn read(op: &Arc<OpDecl>) -> Option<Vec<Lane>> {
    let meaning = op.meaning.as_ref()?;
    let (mut graph, mut root) = (meaning.graph.clone(), meaning.result);
    while graph.postorder(root).iter().any(|&id| graph.declared(id).is_some()) {
        let expand = |graph: &mut Graph, id: Id, sources: &[Id]| {
            let node = graph.with_sources(id, sources);
            graph.meaning(node).unwrap_or_else(|error| graph.fail(error))
        };
        root = graph.transform(root, |_, _| true, expand);
        graph.take_error().ok()?;
    }
    let mut known = IdMap::default();
    for id in graph.postorder(root) {
        known.insert(id, lanes_of(&graph, id, &meaning.operands, &known)?);
    }
    known.remove(&root)
}

/// For an op with the dtypes of a [`super::DotProduct`].
pub(super) fn is_dot_product(op: &Arc<OpDecl>) -> bool {
    let part = |operand: usize, first: usize| {
        let scalar = op.operands[operand].scalar();
        resized(&Vec::from_iter((first..first + 8 * scalar.bytes()).map(|at| Bit::Of(operand, at))), scalar, 32)
    };
    let is_expected = |(position, mut lane): (usize, Lane)| {
        let firsts = (32 * position..32 * (position + 1)).step_by(8 * op.operands[1].scalar().bytes());
        let products = firsts.map(|first| vec![part(1, first), part(2, first)]);
        lane.iter_mut().for_each(|term| term.sort());
        lane.sort();
        lane.into_iter().eq([vec![part(0, 32 * position)]].into_iter().chain(products))
    };
    read(op).is_some_and(|lanes| lanes.into_iter().enumerate().all(is_expected))
}
