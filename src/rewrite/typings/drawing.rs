//! Draws a node that matches a pattern. Its leaves are constants, loads and small indices, so it needs only memory to run.

use std::sync::Arc;

use super::memory::Sort;
use super::{Choices, Coverage, Maker, SCALARS, definitions};
use crate::rewrite::Rule;
use crate::rewrite::guard::{Class, Datum, Term};
use crate::rewrite::instance::Instance;
use crate::rewrite::pattern::{Pattern, Test};
use crate::rewrite::sample::Random;
use crate::uop::text::literal::Literal;
use crate::uop::{Arg, AxisKind, BufferDecl, Command, DType, Id, Op, Role, Scalar, Sources, scalar};

/// The elements of each buffer that steps and commands work on.
const BUFFER: u64 = 4;
const PLAIN_DRAWINGS: usize = 200;

pub(super) struct Drawing<'d> {
    pub random: &'d mut Random,
    /// What most choices in this drawing are, so that the dtypes of its parts agree.
    pub scalar: Scalar,
    lanes: u16,
    /// The ranges of the loops around the part that is being drawn.
    pub scope: Vec<Id>,
    /// How many buffers the kernel that is being drawn takes.
    pub arguments: usize,
    /// The numbers in the rule.
    numbers: &'d [i128],
    /// Whether the guard asks for a range.
    wants_ranges: bool,
    /// The first drawings have only scalars, small numbers and params, which makes for plain counterexamples.
    is_plain: bool,
    memories: Vec<Id>,
    buffers: Vec<Id>,
}

impl Drawing<'_> {
    pub fn usual_scalar(&mut self) -> Option<Scalar> {
        (self.is_plain || self.random.below(4) > 0).then_some(self.scalar)
    }

    pub fn usual_lanes(&mut self) -> Option<u16> {
        (self.random.below(4) > 0).then_some(self.lanes)
    }
}

/// Calls `visit` with at most this many drawings, some of which fail, until it returns `false`. Returns the op that
/// has kept one from being drawn, if there is such an op.
pub(in crate::rewrite) fn draw<'r>(
    rule: &'r Rule,
    counts: &[u16],
    attempts: usize,
    mut visit: impl FnMut(Instance<'r>, &mut Random) -> bool,
) -> Option<Op> {
    let (mut random, mut coverage) = (Random(1), Coverage::Complete);
    let literals = rule.plain_variants().flat_map(|variant| &variant.checks).filter_map(|check| match check.test {
        Test::Literal(Literal::Int(number)) => Some(number),
        _ => None,
    });
    let in_terms =
        rule.terms().filter_map(|term| if let Term::Datum(Datum::Int(number)) = term { Some(*number) } else { None });
    let numbers: Vec<i128> = literals.chain(in_terms).collect();
    let wants_ranges =
        rule.terms().any(|term| matches!(term, Term::Is(_, classes) if classes.contains(&Class::Op(Op::Range))));
    for attempt in 0..attempts {
        let (variant, is_plain) = (&rule.variants[random.below(rule.variants.len())], attempt < PLAIN_DRAWINGS);
        let scalar = SCALARS[random.below(if is_plain { 2 } else { SCALARS.len() })];
        let counts = if is_plain { &[1] } else { counts };
        let lanes = if random.below(2) == 0 { 1 } else { counts[random.below(counts.len())] };
        let (mut choices, definitions) = (Choices::default(), definitions(rule, variant));
        let mut maker =
            Maker::new(Instance::new(rule, variant.case), &mut choices, counts, &mut coverage, &definitions);
        let (scope, memories, buffers) = Default::default();
        let (random_part, numbers) = (&mut random, &numbers[..]);
        maker.drawing = Some(Drawing {
            random: random_part,
            scalar,
            lanes,
            scope,
            arguments: 2,
            numbers,
            wants_ranges,
            is_plain,
            memories,
            buffers,
        });
        let root = maker.root(variant);
        let Maker { mut instance, .. } = maker;
        if let Some(root) = root.filter(|_| instance.graph.take_error().is_ok())
            && !visit(Instance { root, ..instance }, &mut random)
        {
            break;
        }
    }
    if let Coverage::Foreign(op) = coverage { Some(op) } else { None }
}

impl Maker<'_, '_> {
    fn below(&mut self, count: usize) -> usize {
        self.drawing.as_mut().map_or(0, |drawing| drawing.random.below(count))
    }

    pub(super) fn drawn_constant(&mut self, dtype: DType) -> Option<Id> {
        let (kind, is_exact) = (dtype.scalar(), self.instance.rule.freedoms.is_empty());
        let Drawing { random, numbers, is_plain, .. } = self.drawing.as_mut()?;
        let bits = match random.below(8) {
            0 | 1 if !numbers.is_empty() => {
                scalar::from_int(kind, numbers[random.below(numbers.len())].wrapping_add(random.below(3) as i128 - 1))
            }
            2 if !*is_plain && is_exact => random.edge(kind),
            3 if kind.is_float() => random.ordinary(kind),
            _ => scalar::from_int(
                kind,
                random.below(if kind == Scalar::Bool { 2 } else { 10 }) as i128 - i128::from(kind.is_signed()),
            ),
        };
        self.instance.graph.try_node(Op::Const, dtype, &[], Arg::Bits(bits)).ok()
    }

    pub(super) fn drawn_value(&mut self, dtype: DType) -> Option<Id> {
        let (kind, choice) = (dtype.scalar(), self.below(8));
        let value = match choice {
            _ if kind == Scalar::Void => return None,
            _ if dtype == DType::INDEX => self.index()?,
            0 => self.drawn_constant(dtype)?,
            1 | 2 if kind == Scalar::Bool => {
                let sides = [self.index()?, self.index()?];
                self.instance.graph.apply([Op::Lt, Op::Ne][choice - 1], &sides)
            }
            _ if kind == Scalar::Index && choice > 2 => {
                let lanes = (0..dtype.lanes()).map(|_| self.index()).collect::<Option<Sources>>()?;
                self.instance.graph.apply(Op::Concat, &lanes)
            }
            1 | 2 => {
                let index = self.index()?;
                self.instance.graph.cast(index, kind)
            }
            _ => self.data(dtype)?,
        };
        Some(self.instance.graph.splat(value, dtype.lanes()))
    }

    /// A load that has any value, and mostly another at each point of some loop around it.
    fn data(&mut self, dtype: DType) -> Option<Id> {
        let (graph, drawing) = (&self.instance.graph, self.drawing.as_ref()?);
        let written = drawing.memories.iter().copied().rfind(|&memory| graph.dtype(memory).scalar() == dtype.scalar());
        let at = self.loop_index().unwrap_or_else(|| self.instance.graph.index(0));
        let size = u64::from(dtype.lanes()) + self.instance.graph.bounds(at).max() as u64;
        let memory = written.filter(|_| self.below(6) == 0).or_else(|| self.param(dtype.scalar(), size))?;
        self.instance.graph.try_node(Op::Load, dtype, &[memory, at], Arg::None).ok()
    }

    fn loop_index(&mut self) -> Option<Id> {
        let Drawing { random, scope, .. } = self.drawing.as_mut()?;
        let ranges: Sources = scope.iter().copied().filter(|_| random.below(3) > 0).take(2).collect();
        let (graph, meet) = (&mut self.instance.graph, random.below(2) == 0);
        ranges.into_iter().reduce(|outer, inner| {
            let rows = if meet { outer } else { graph.apply_int(Op::Mul, outer, graph.bounds(inner).max() + 1) };
            graph.apply(Op::Add, &[rows, inner])
        })
    }

    /// Small, and now and then outside a memory.
    fn index(&mut self) -> Option<Id> {
        let base = match self.below(8) {
            0 | 1 => return self.drawn_constant(DType::INDEX),
            2 | 3 if self.drawing.as_ref()?.wants_ranges => return self.drawn_leaf(Sort::Range, Scalar::Index),
            2..6 => self.loop_index(),
            _ => None,
        };
        let base = base.or_else(|| {
            let (mask, param) = (self.choose(&[1, 3, 7, 15]), self.param(Scalar::Index, 1)?);
            let graph = &mut self.instance.graph;
            let first = graph.index(0);
            let loaded = graph.apply(Op::Load, &[param, first]);
            Some(graph.apply_int(Op::And, loaded, mask))
        })?;
        Some(
            match self.choose(&[(Op::Add, 0), (Op::Add, 0), (Op::Add, 0), (Op::Add, -1), (Op::Add, 2), (Op::Mul, 2)]) {
                (_, 0) => base,
                (op, by) => self.instance.graph.apply_int(op, base, by),
            },
        )
    }

    pub(super) fn drawn_pick(&mut self, source: &Pattern, scalar: Scalar, lanes: Option<u16>) -> Option<Id> {
        let (source, count) = (self.make(source, scalar, None, None)?, self.dtype(scalar, lanes).lanes());
        let (there, is_run) = (usize::from(self.lanes(source)), self.below(2) == 0);
        let first = self.below(there) as u16;
        let picked: Vec<u16> =
            (0..count).map(|lane| if is_run { first + lane } else { self.below(there) as u16 }).collect();
        Some(self.instance.graph.pick(source, picked))
    }

    pub(super) fn drawn_leaf(&mut self, sort: Sort, scalar: Scalar) -> Option<Id> {
        let usual = self.drawing.as_ref()?.scalar;
        let leaves = |this: &mut Self, sorts: &[Sort]| -> Option<Sources> {
            sorts.iter().map(|&sort| this.drawn_leaf(sort, usual)).collect()
        };
        let (op, sources, arg) = match sort {
            Sort::Value => return self.drawn_value(scalar.into()),
            Sort::Memory => return self.memory(scalar),
            Sort::Statement => return self.statement(),
            Sort::Kernel => return self.kernel(),
            Sort::Buffer => return self.buffer(scalar),
            Sort::Count if self.below(4) == 0 => {
                return self.index().filter(|&count| self.instance.graph.bounds(count).max() <= 32);
            }
            Sort::Count | Sort::Number => {
                let bytes = (BUFFER as usize * usual.bytes()) as i128;
                let (dtype, options) = if sort == Sort::Count {
                    (DType::INDEX, [0, 1, 2, 3, 4, 5, 8])
                } else {
                    (DType::U64, [0, 1, 1, 2, bytes / 2, bytes, bytes])
                };
                let number = self.choose(&options);
                return Some(self.instance.graph.int(dtype, number));
            }
            Sort::Range => {
                let (count, kind) = (leaves(self, &[Sort::Count])?, self.choose(&[AxisKind::Loop, AxisKind::Serial]));
                (Op::Range, count, Arg::Axis { id: self.instance.graph.unused_axis(), kind })
            }
            Sort::Step if self.below(4) == 0 => (Op::Copy, leaves(self, &[Sort::Buffer; 2])?, Arg::None),
            Sort::Step => (Op::Call, leaves(self, &[Sort::Kernel, Sort::Buffer, Sort::Buffer])?, Arg::None),
            Sort::Queue => {
                let (name, order) = (
                    self.choose(&["drawn/compute", "drawn/compute", "drawn/copy"]),
                    self.instance.graph.int(DType::U64, 0),
                );
                (Op::Command(Command::Queue), Sources::from_slice(&[order]), Arg::Name(name.into()))
            }
            Sort::Region => {
                let mut sources = leaves(self, &[Sort::Buffer])?;
                sources.extend([0, BUFFER * usual.bytes() as u64].map(|end| self.instance.graph.int(DType::U64, end)));
                (Op::Command(Command::Region), sources, Arg::None)
            }
            Sort::Entry => (Op::Command(Command::Entry), leaves(self, &[Sort::Queue, Sort::Kernel])?, Arg::None),
            Sort::Regions => (Op::Command(Command::Words), leaves(self, &[Sort::Region; 2])?, Arg::None),
            Sort::Variables => (Op::Command(Command::Words), Sources::new(), Arg::None),
            Sort::Command if self.below(2) == 0 => {
                let sources = leaves(self, &[Sort::Queue, Sort::Region, Sort::Region, Sort::Number])?;
                (Op::Command(Command::Transfer), sources, Arg::None)
            }
            Sort::Command => {
                let mut sources =
                    leaves(self, &[Sort::Queue, Sort::Number, Sort::Entry, Sort::Regions, Sort::Variables])?;
                sources.extend([self.instance.graph.int(DType::U64, 1); 6]);
                (Op::Command(Command::Exec), sources, Arg::None)
            }
        };
        Some(self.instance.graph.apply_with(op, &sources, arg))
    }

    /// A param, which may be that of an earlier name, or a local that has been filled.
    fn memory(&mut self, scalar: Scalar) -> Option<Id> {
        let (graph, drawing) = (&self.instance.graph, self.drawing.as_ref()?);
        let earlier = drawing.memories.iter().copied().find(|&memory| graph.dtype(memory).scalar() == scalar);
        let size = u64::from(drawing.lanes) - 1 + self.choose(&[1, 4, 8, 8, 16]);
        let choice = self.below(8);
        let mut memory = earlier.filter(|_| choice < 3).or_else(|| self.param(scalar, size))?;
        if choice == 7 && !self.drawing.as_ref()?.is_plain {
            let graph = &mut self.instance.graph;
            let (count, local) = (graph.index(size as i64), graph.local(scalar.into(), size, &[]));
            let at = graph.range(count, AxisKind::Loop);
            let value = graph.apply(Op::Load, &[memory, at]);
            let store = graph.apply(Op::Store, &[local, at, value]);
            let fill = graph.end(store, &[at]);
            memory = graph.apply(Op::After, &[local, fill]);
        }
        self.drawing.as_mut()?.memories.push(memory);
        Some(memory)
    }

    /// A store, or a loop of one, mostly to the last memory that was drawn.
    fn statement(&mut self) -> Option<Id> {
        let Drawing { memories, scalar, random, .. } = self.drawing.as_mut()?;
        let (last, usual) = (memories.last().copied().filter(|_| random.below(4) > 0), *scalar);
        let memory = last.or_else(|| self.memory(usual))?;
        let own = if self.below(3) == 0 { Some(self.drawn_leaf(Sort::Range, Scalar::Index)?) } else { None };
        self.drawing.as_mut()?.scope.extend(own);
        let mut sources =
            vec![memory, own.or_else(|| self.index())?, self.drawn_value(self.instance.graph.dtype(memory))?];
        if self.below(4) == 0 {
            sources.push(self.drawn_value(DType::BOOL)?);
        }
        self.drawing.as_mut()?.scope.retain(|&range| Some(range) != own);
        let store = self.instance.graph.apply(Op::Store, &sources);
        Some(own.map_or(store, |own| self.instance.graph.end(store, &[own])))
    }

    fn buffer(&mut self, scalar: Scalar) -> Option<Id> {
        let Drawing { random, buffers, .. } = self.drawing.as_mut()?;
        let position = random.below(buffers.len() + 1);
        if position == buffers.len() {
            let decl = BufferDecl::new(format!("b{position}"), Role::State, &[BUFFER]);
            buffers.push(self.instance.graph.node(Op::Buffer, scalar.into(), &[], Arg::Buffer(Arc::new(decl))));
        }
        Some(buffers[position])
    }

    /// It changes its first argument each time that it runs, by what all of them hold.
    fn kernel(&mut self) -> Option<Id> {
        let Drawing { scalar, arguments, random, .. } = self.drawing.as_mut()?;
        let (graph, dtype) = (&mut self.instance.graph, DType::from(*scalar));
        let count = graph.index(BUFFER as i64);
        let at = graph.range(count, AxisKind::Loop);
        let params: Sources = (0..*arguments as u32).map(|slot| graph.param(dtype, slot, BUFFER)).collect();
        let mut value = graph.int(dtype, 1 + random.below(3) as i128);
        for &param in &params {
            let (scaled, loaded) = (graph.apply_int(Op::Mul, value, 3), graph.apply(Op::Load, &[param, at]));
            value = graph.apply(Op::Add, &[scaled, loaded]);
        }
        let store = graph.apply(Op::Store, &[*params.first()?, at, value]);
        let body = graph.end(store, &[at]);
        Some(graph.kernel("step", body))
    }
}
