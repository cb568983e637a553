//! Integer sums of products on the target's [`DotProduct`]s: the steps, and which instruction to take.

use super::{Scheduler, Site, Step, Tail};
use crate::error::{Result, bail, ensure};
use crate::lower::analysis::{Contraction, closed, count, fixed_count, is_uniform, number, read_stride};
use crate::lower::loops::substitute;
use crate::lower::{DotProduct, vectorise};
use crate::uop::{Arg, Bounds, DType, Graph, Id, Op, Scalar, Sources};

/// What a value is before it is widened or given a hint.
fn bare(graph: &Graph, value: Id) -> Id {
    let source = graph.sources(value).first().copied();
    let keeps = |&source: &Id| match graph.op(value) {
        Op::Cast => graph.dtype(source).is_int() && graph.dtype(source).bytes() < graph.dtype(value).bytes(),
        op => op == Op::Prefetch,
    };
    source.filter(keeps).map_or(value, |source| bare(graph, source))
}

impl<'a> Scheduler<'a> {
    /// The bounds of a factor, also where it is staged.
    pub(super) fn held_bounds(&self, factor: Id) -> Bounds {
        let (graph, own) = (&*self.graph, self.graph.bounds(factor));
        let staged = self.staged(bare(graph, factor)).map(|(_, _, store)| graph.bounds(graph.sources(store)[2]));
        staged.map(|bounds| bounds.hull(Bounds::point(0))).filter(|bounds| bounds.within(own)).unwrap_or(own)
    }

    /// The first instruction that suits and takes the factors once these amounts are added, and the dtype that each then has.
    pub(super) fn dot_for(
        &self,
        found: Contraction,
        suits: impl Fn(&DotProduct) -> bool,
        offsets: [i128; 2],
    ) -> Option<(&'a DotProduct, [Scalar; 2])> {
        let moved = |side: usize| {
            let bounds = self.held_bounds(found.factors[side]);
            Bounds::new(bounds.min() + offsets[side], bounds.max() + offsets[side])
        };
        let [left, right] = (self.graph.dtype(found.reduce) == DType::I32).then(|| [0, 1].map(moved))?;
        let mut dots = self.target().dot_products().iter().filter(|dot| suits(dot));
        dots.find_map(|dot| match dot.factors() {
            [a, b] if dot.takes([left, right]) => Some((dot, [a, b])),
            [a, b] => dot.takes([right, left]).then_some((dot, [b, a])),
        })
    }

    pub(super) fn products_at(&self, axis: u32) -> Result<Contraction> {
        let reduce = self.site(Site::Left(axis))?.0;
        let found = Contraction::of(self.graph, reduce).filter(|_| self.graph.dtype(reduce) == DType::I32);
        let Some(found) = found else { bail!(Schedule, "r{axis} does not sum products of i32") };
        Ok(found)
    }

    pub(super) fn offset_site(&mut self, site: Site, amount: i32) -> Result<Id> {
        let (Site::Left(axis) | Site::Right(axis)) = site else { bail!(Schedule, "it is no factor") };
        let (found, side) = (self.products_at(axis)?, usize::from(site == Site::Right(axis)));
        let depth = found.depth(self.graph);
        ensure!(depth.iter().all(|&range| is_uniform(self.graph, range)), Schedule, "its loops are not a box");
        let own: Vec<(Id, Id)> = depth.iter().map(|&range| (range, self.new_range(count(self.graph, range)))).collect();
        let graph = &mut *self.graph;
        let others = found.term_with(graph, found.factors[1 - side]);
        let Some(others) = substitute(graph, others, &own) else { bail!(Schedule, "a loop inside reuses an axis") };
        let others = graph.reduce(Op::Add, others, &own.iter().map(|&(_, range)| range).collect::<Sources>());
        let (excess, moved) =
            (graph.apply_int(Op::Mul, others, amount), graph.apply_int(Op::Add, found.factors[side], amount));
        let sum = found.with_factor(graph, side, moved);
        let total = graph.apply(Op::Sub, &[sum, excess]);
        Ok(self.rebuild(found.reduce, |_, id, _| (id == found.reduce).then_some(total)))
    }

    pub(super) fn dot_axis(&mut self, axis: u32) -> Result<Id> {
        let (range, found) = (self.plain(axis)?, self.products_at(axis)?);
        let terms = fixed_count(self.graph, range).unwrap_or(0) as u64;
        let Some((dot, _)) = self.dot_for(found, |dot| dot.terms() == terms, [0, 0]) else {
            bail!(Schedule, "the target adds up no {terms} products of such factors at once")
        };
        let rest: Sources = found.depth(self.graph).into_iter().filter(|&other| other != range).collect();
        ensure!(
            rest.iter().all(|&other| !self.graph.depends_on(other, range)),
            Schedule,
            "a loop's count depends on it"
        );
        let is_scalar = |&id: &Id| !self.graph.depends_on(id, range) || !self.graph.dtype(id).is_vector();
        ensure!(self.order.iter().all(is_scalar), Schedule, "it is used in vector code");
        let (mut factors, [a, b]) = (found.factors, found.factors.map(|factor| self.graph.bounds(factor)));
        let is_plain = dot.takes([a, b]) || dot.takes([b, a]);
        for (side, factor) in factors.iter_mut().enumerate() {
            let (bounds, mut narrow) = (self.held_bounds(*factor), *factor);
            let graph = &mut *self.graph;
            // Later stages need to see the bounds that staging hides.
            if !is_plain && bounds.min() >= 0 && graph.bounds(narrow).max() > bounds.max() {
                narrow = graph.apply_int(Op::And, narrow, (bounds.max() as u64 + 1).next_power_of_two() as i64 - 1);
            }
            if let Some(mask) = found.mask.filter(|_| side == 0) {
                let zero = graph.constant(DType::I32, 0);
                narrow = graph.apply(Op::Where, &[mask, narrow, zero]);
            }
            let lanes = vectorise::widen(graph, narrow, range, terms as u16, &[]);
            *factor = graph.splat(lanes, terms as u16);
        }
        let products = self.graph.apply(Op::Mul, &factors);
        let term = self.graph.apply_with(Op::Across, &[products], Arg::Fold(Op::Add));
        let sum = self.graph.reduce(Op::Add, term, &rest);
        Ok(self.rebuild(found.reduce, |_, id, _| (id == found.reduce).then_some(sum)))
    }

    /// The terms that an instruction of this many lanes adds up at once, for the sum that closes the axis.
    pub(super) fn dot_terms(&self, axis: u32, lanes: u64) -> Option<u64> {
        let (dot, _) = self.dot_for(self.products_at(axis).ok()?, |dot| dot.lanes() == lanes, [0, 0])?;
        (self.extent(axis) > 2).then(|| dot.terms())
    }

    /// Adds to a factor that will be staged anyway, if an instruction then takes more terms at once. Returns the sum
    /// that takes the excess off.
    pub(super) fn offset_for_dots(&mut self, site: Site) -> Result<Option<Site>> {
        let (Site::Left(axis) | Site::Right(axis)) = site else { return Ok(None) };
        let Ok(found) = self.products_at(axis) else { return Ok(None) };
        let side = usize::from(site == Site::Right(axis));
        let terms = |amount: i128| {
            let offsets = [0, 1].map(|own| if own == side { amount } else { 0 });
            self.dot_for(found, |_| true, offsets).map_or(0, |(dot, _)| dot.terms())
        };
        let least = self.graph.bounds(found.factors[side]).min();
        let best = [-least, -least - 128].into_iter().find(|&amount| terms(amount) > terms(0));
        let Some(amount) = best.filter(|_| !self.reads_a_local(found.factors[1 - side])) else { return Ok(None) };
        let own = self.next_axis;
        self.apply(Step::Offset(site, amount as i32)).map(|()| Some(Site::Result(own)))
    }

    /// Splits the terms of one lane off a sum, where that wastes least, and returns their axis.
    pub(super) fn split_terms(&mut self, by_row: Site, lanes: u64) -> Result<Option<u32>> {
        let ((reduce, rows), graph) = (self.site(by_row)?, &*self.graph);
        let best = closed(graph, reduce).into_iter().filter_map(|range| {
            let axis = number(graph, range);
            let (terms, length) = (self.dot_terms(axis, lanes)?, self.extent(axis));
            Some((
                16 * (length.next_multiple_of(terms) - length) / length,
                read_stride(graph, rows, range),
                axis,
                terms,
            ))
        });
        let Some((_, _, axis, terms)) = best.min() else { return Ok(None) };
        let is_even = fixed_count(graph, self.range(axis)?).is_some_and(|count| (count as u64).is_multiple_of(terms));
        let inner = self.split(axis, terms, Tail::Mask)?;
        if !is_even {
            _ = self.apply(Step::Unmask(inner));
        }
        Ok(Some(inner))
    }

    /// The same for lanes along this axis, if both factors lie along it and fill them.
    pub(super) fn split_terms_along(&mut self, axis: u32, lanes: u64) -> Result<Option<u32>> {
        let Some(terms) = self.dot_terms(axis, lanes) else { return Ok(None) };
        let (found, range, graph) = (self.products_at(axis)?, self.range(axis)?, &*self.graph);
        let fits = found.factors.iter().all(|&factor| read_stride(graph, factor, range) == 1)
            && fixed_count(graph, range).is_some_and(|count| (count as u64).is_multiple_of(terms))
            && self.extent(axis) >= terms * lanes;
        fits.then(|| self.split(axis, terms, Tail::Mask)).transpose()
    }

    /// Gives staged factors the dtypes of the instruction that adds up this axis.
    pub(super) fn narrow_for_dots(&mut self, terms: u32) -> Result<()> {
        for site in [Site::Left(terms), Site::Right(terms)] {
            if self.staged(self.site(site)?.1).is_some() {
                self.apply(Step::Narrow(site))?;
            }
        }
        Ok(())
    }

    /// Has an instruction add up the terms that were split off, if any were.
    pub(super) fn sum_by_dots(&mut self, terms: Option<u32>) -> Result<()> {
        let Some(terms) = terms else { return Ok(()) };
        self.narrow_for_dots(terms)?;
        self.apply(Step::Dot(terms))
    }

    /// The dtype in which the sum's instruction takes a factor, if its last axis is the terms of one.
    pub(super) fn dot_factor(&self, site: Site) -> Option<Scalar> {
        let (Site::Left(axis) | Site::Right(axis)) = site else { return None };
        let (_, scalars) =
            self.dot_for(self.products_at(axis).ok()?, |dot| dot.terms() == self.extent(axis), [0, 0])?;
        Some(scalars[usize::from(site == Site::Right(axis))])
    }
}
