//! Reading a tensor between its elements.

use super::functions::working;
use super::{Border, Operand, Tensor, Value};
use crate::uop::DType;

/// How a value between elements follows from those around it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Interpolation {
    /// The nearest element; of two, the later.
    Nearest,
    /// A line through the two nearest.
    Linear,
    /// Keys' cubic through the four nearest, with this parameter: -0.75 in PyTorch and OpenCV, and -0.5 in Pillow.
    Cubic(f64),
}

/// What [`Tensor::grid_sample`] finds beyond the ends of an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outside {
    /// Zeros.
    Zero,
    /// The nearest element.
    Edge,
    /// The image again, mirrored at -1 and 1.
    Reflected,
}

/// Element `i` of a result lies at `(start + i * step) / unit` of its source. Integers keep ties exact.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid<'b> {
    pub start: Value<'b>,
    pub step: Value<'b>,
    pub unit: Value<'b>,
    /// How many times wider the filter is, so that shrinking leaves out no element. At least 1.
    pub blur: f64,
    /// Whether the weights of elements beyond the ends go to the others, rather than to the end's.
    pub drops_outside: bool,
}

impl Interpolation {
    /// How far it looks to each side.
    fn reach(self) -> f64 {
        if matches!(self, Self::Cubic(_)) { 2.0 } else { 1.0 }
    }

    /// The weight of an element at this distance.
    fn weight(self, distance: Tensor<'_>) -> Tensor<'_> {
        let x = distance.abs();
        let Self::Cubic(a) = self else { return (1.0 - x).relu() };
        let far = x.lt(2).select((((x - 5) * x + 8) * x - 4) * a, 0);
        x.lt(1).select((x * (a + 2.0) - (a + 3.0)) * x * x + 1, far)
    }
}

impl<'b> Tensor<'b> {
    /// Stretched or shrunk to this size along an axis. Elements are cells, of which the outer edges stay in place.
    #[track_caller]
    pub fn resize(self, axis: isize, size: impl Into<Operand<'b>>, interpolation: Interpolation) -> Self {
        let (old, new) = (self.size(axis), self.builder.constant(DType::INDEX, size));
        let grid = Grid { start: old - new, step: old * 2, unit: new * 2, blur: 1.0, drops_outside: false };
        self.resample(axis, new, grid, interpolation)
    }

    /// `size` values along an axis, at the points of a grid.
    #[track_caller]
    pub(crate) fn resample(self, axis: isize, size: Value<'b>, grid: Grid<'b>, interpolation: Interpolation) -> Self {
        let Some(axis) = self.position("resize", axis).map(|axis| axis as isize) else { return self };
        let (old, places) = (self.size(axis), self.builder.arange(size) * grid.step + grid.start);
        if interpolation == Interpolation::Nearest {
            return self.gather(axis, (places * 2 + grid.unit).floor_div(grid.unit * 2).within(old, Border::Edge));
        }
        let float = if self.dtype().is_float() { working(self.dtype()) } else { DType::F32 };
        let reach = (interpolation.reach() * grid.blur).ceil() as i64;
        let taps = self.builder.arange(reach.saturating_mul(2)) - (reach - 1);
        let fraction = places.floor_mod(grid.unit).cast(float) / grid.unit.cast(float);
        let sources = places.floor_div(grid.unit).unsqueeze(1) + taps;
        let mut weights = interpolation.weight((taps.cast(float) - fraction.unsqueeze(1)) / grid.blur);
        if grid.drops_outside {
            weights = (sources.ge(0) & sources.lt(old)).select(weights, 0);
        }
        if grid.drops_outside || grid.blur > 1.0 {
            weights = weights / weights.sum(&[1]).unsqueeze(1);
        }
        let (sources, weights) =
            (sources.within(old, Border::Edge).cast(DType::I32).contiguous(), weights.contiguous());
        let tap = |at: i64| {
            self.gather(axis, sources.index(1, at)).cast(float) * weights.index(1, at).along(axis, self.rank())
        };
        let total = if reach <= 2 {
            (1..2 * reach).fold(tap(0), |total, at| total + tap(at))
        } else {
            (self.gather(axis, sources).cast(float) * weights.along(axis, self.rank())).sum(&[axis + 1])
        };
        if self.dtype().is_float() { total } else { total.round() }.cast(self.dtype())
    }

    /// The values of `[batch, channels, spatial...]` at the points of `[batch, points..., coordinates]`. Coordinates start
    /// with the last axis, and run from -1 to 1: the centres of the end elements if `is_aligned`, else their outer edges.
    #[track_caller]
    pub fn grid_sample(self, grid: Self, interpolation: Interpolation, outside: Outside, is_aligned: bool) -> Self {
        let moved = |place: Self, size: Value<'b>| {
            let size = size.cast(place.dtype());
            let (low, span) = if is_aligned { (0.0, size - 1) } else { (-0.5, size) };
            let turns = ((place - low) / (span * 2).maximum(1)).round();
            match outside {
                Outside::Edge => place.clamp(0, size - 1),
                Outside::Reflected => ((place - low - turns * (span * 2)).abs() + low).clamp(0, size - 1),
                Outside::Zero => place,
            }
        };
        let spatial = self.rank().saturating_sub(2);
        let grid = grid.cast(working(grid.dtype())).fitted(-1, self.builder.constant(DType::INDEX, spatial));
        let coordinate = |axis: usize| {
            let (share, count) = (grid.index(-1, spatial - 1 - axis) + 1, self.size(axis as isize + 2));
            let size = count.cast(share.dtype());
            let place = if is_aligned { share / 2 * (size - 1) } else { (share * size - 1) / 2 };
            if matches!(interpolation, Interpolation::Cubic(_)) { place } else { moved(place, count) }
        };
        let floats = if self.dtype().is_float() { self } else { self.cast(grid.dtype()) };
        floats.sample(&(0..spatial).map(coordinate).collect::<Vec<_>>(), interpolation, &moved).cast(self.dtype())
    }

    /// The values of `[batch, channels, spatial...]` at points, as `[batch, channels, points...]`. There is a tensor
    /// `[batch, points...]` of floats for each spatial axis, which counts in elements. `outside` moves the positions of
    /// elements along an axis of a size; those that it leaves beyond the ends give 0.
    #[track_caller]
    pub(crate) fn sample(
        self,
        coordinates: &[Self],
        interpolation: Interpolation,
        outside: &dyn Fn(Self, Value<'b>) -> Self,
    ) -> Self {
        let (float, Some(first)) = (working(self.dtype()), coordinates.first()) else { return self };
        let (ones, reach) = (self.builder.full(float, first.shape(), 1), interpolation.reach() as i64);
        // Each corner's position among all spatial elements, whether it is inside, and its weight.
        let mut corners = vec![(self.builder.full(DType::INDEX, first.shape(), 0), ones.gt(0), ones)];
        for (spatial, coordinate) in coordinates.iter().enumerate() {
            let (size, coordinate) = (self.size(spatial as isize + 2), coordinate.cast(float));
            let taps: Vec<(Self, Self)> = match interpolation {
                Interpolation::Nearest => vec![(coordinate.round(), ones)],
                _ => (1 - reach..=reach)
                    .map(|tap| coordinate.floor() + tap)
                    .map(|place| (place, interpolation.weight(coordinate - place)))
                    .collect(),
            };
            let pairs = corners.iter().flat_map(|&corner| taps.iter().map(move |&tap| (corner, tap)));
            corners = pairs
                .map(|((flat, is_inside, weight), (place, share))| {
                    let place = outside(place, size).cast(DType::I32).cast(DType::INDEX);
                    (flat * size + place, is_inside & place.ge(0) & place.lt(size), weight * share)
                })
                .collect();
        }
        let row = |tensor: Self| tensor.flatten(1, -1).unsqueeze(1);
        let terms = corners.into_iter().map(|(flat, is_inside, weight)| {
            self.flatten(2, -1).take_along(2, row(is_inside.select(flat, -1))).cast(float) * row(weight)
        });
        terms
            .reduce(|total, term| total + term)
            .unwrap_or(self)
            .unflatten(2, first.shape().get(1..).unwrap_or_default())
            .cast(self.dtype())
    }
}
