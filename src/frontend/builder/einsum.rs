//! Sums of products in Einstein's notation.

use super::functions::working;
use super::{Builder, Tensor};
use crate::error::{Result, bail, ensure};
use crate::sort::Sort;

/// A letter, or an axis of the ellipsis, counted from its end as a negative number.
type Label = i32;

impl Builder {
    /// As NumPy's `einsum`: `"bij,bjk->bik"`. Operands are multiplied from left to right, and each axis is summed as
    /// soon as nothing later names it.
    #[track_caller]
    pub fn einsum<'b>(&'b self, equation: &str, operands: &[Tensor<'b>]) -> Tensor<'b> {
        let (ranks, mut parsed): (Vec<usize>, _) = (operands.iter().map(|operand| operand.rank()).collect(), None);
        let id = self.make("einsum", |_| {
            parsed = Some(parse(equation, &ranks).map_err(|error| error.context(format!("{equation:?}")))?);
            Ok(operands[0].id)
        });
        let Some((terms, wanted)) = parsed else { return Tensor { builder: self, id } };
        let dtype = operands[0].dtype();
        let (mut product, mut held) = (None::<Tensor<'b>>, Vec::new());
        for (position, (&operand, term)) in operands.iter().zip(&terms).enumerate() {
            let is_later = |label: &Label| wanted.contains(label) || terms[position + 1..].concat().contains(label);
            let (factor, own) = diagonal(operand.cast(working(operand.dtype())), term);
            let (factor, own) = summed(factor, &own, |label| is_later(label) || held.contains(label));
            // The result's order keeps its last axis innermost.
            let mut all: Vec<Label> =
                held.iter().chain(own.iter().filter(|own| !held.contains(own))).copied().collect();
            all.order_by_key(|label| wanted.iter().position(|other| other == label).unwrap_or(usize::MAX));
            let factor = aligned(factor, &own, &all);
            let (sum, left) =
                summed(product.map_or(factor, |first| aligned(first, &held, &all) * factor), &all, is_later);
            (product, held) = (Some(sum), left);
        }
        product.map_or(operands[0], |product| aligned(product, &held, &wanted).cast(dtype))
    }
}

/// The labels of each operand, and of the result.
fn parse(equation: &str, ranks: &[usize]) -> Result<(Vec<Vec<Label>>, Vec<Label>)> {
    let text: String = equation.split_whitespace().collect();
    let (left, right) = text.split_once("->").map_or((&*text, None), |(left, right)| (left, Some(right)));
    let count = left.split(',').count();
    ensure!(count == ranks.len(), Invalid, "it has {count} terms, for {} operands", ranks.len());
    let mut terms = Vec::new();
    for (term, &rank) in left.split(',').zip(ranks) {
        let labels = labels(term, rank.saturating_sub(term.replace("...", "").len()))?;
        ensure!(labels.len() == rank, Invalid, "{term:?} does not name {rank} axes");
        terms.push(labels);
    }
    let mut all = terms.concat();
    all.order();
    let is_kept = |run: &&[Label]| run[0] < 0 || run.len() == 1;
    let wanted = match right {
        Some(right) => labels(right, all.first().map_or(0, |&least| (-least).max(0) as usize))?,
        None => all.chunk_by(Label::eq).filter(is_kept).map(|run| run[0]).collect(),
    };
    for (position, label) in wanted.iter().enumerate() {
        let fits = all.contains(label) && !wanted[..position].contains(label);
        ensure!(fits, Invalid, "the result names an axis twice, or one that no operand has");
    }
    Ok((terms, wanted))
}

fn labels(term: &str, elided: usize) -> Result<Vec<Label>> {
    let (before, after, elided) =
        term.split_once("...").map_or((term, "", 0), |(before, after)| (before, after, elided));
    if let Some(other) = before.chars().chain(after.chars()).find(|letter| !letter.is_ascii_alphabetic()) {
        bail!(Invalid, "{other:?} is not a letter");
    }
    Ok(before.bytes().map(Label::from).chain(-(elided as Label)..0).chain(after.bytes().map(Label::from)).collect())
}

/// With one axis for each label.
fn diagonal<'b>(mut tensor: Tensor<'b>, labels: &[Label]) -> (Tensor<'b>, Vec<Label>) {
    let mut labels = labels.to_vec();
    let repeat = |labels: &[Label]| {
        (0..labels.len())
            .find_map(|second| Some((labels[..second].iter().position(|&at| at == labels[second])?, second)))
    };
    while let Some((first, second)) = repeat(&labels) {
        let (size, at) = (tensor.size(first as isize), first as isize);
        let square = tensor.move_axis(second as isize, at + 1).fitted(at + 1, size).flatten(at, at + 1);
        tensor = square.gather(at, tensor.builder.arange(size) * (size + 1));
        labels.remove(second);
    }
    (tensor, labels)
}

fn summed<'b>(tensor: Tensor<'b>, labels: &[Label], is_kept: impl Fn(&Label) -> bool) -> (Tensor<'b>, Vec<Label>) {
    let axes: Vec<isize> =
        (0..labels.len()).filter(|&axis| !is_kept(&labels[axis])).map(|axis| axis as isize).collect();
    (tensor.sum(&axes), labels.iter().copied().filter(is_kept).collect())
}

/// With the axes `all`, of which those that it lacks have size 1.
fn aligned<'b>(tensor: Tensor<'b>, own: &[Label], all: &[Label]) -> Tensor<'b> {
    let places: Vec<Option<isize>> =
        all.iter().map(|label| own.iter().position(|other| other == label).map(|at| at as isize)).collect();
    let one = tensor.builder.constant(crate::uop::DType::INDEX, 1);
    let sizes: Vec<_> = places.iter().map(|place| place.map_or(one, |axis| tensor.size(axis))).collect();
    tensor.permute(&places.into_iter().flatten().collect::<Vec<_>>()).reshape(sizes)
}
