//! The dense windows that a list of results and taps comes to.

use crate::lower::analysis::{Linear, gcd};
use crate::uop::{Graph, Id};

/// A result and a tap that count, and the value of each division there.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pair {
    pub place: [i64; 2],
    pub values: smallvec::SmallVec<[i64; 6]>,
}

/// `constant + slopes[0] * result + slopes[1] * tap`.
#[derive(Clone, Copy)]
pub(super) struct Line {
    pub slopes: [i64; 2],
    pub constant: i64,
}

impl Line {
    fn at(self, [result, tap]: [i64; 2]) -> i128 {
        let wide = i128::from;
        wide(self.constant) + wide(self.slopes[0]) * wide(result) + wide(self.slopes[1]) * wide(tap)
    }

    /// The one through all the points, which are sorted.
    fn through(points: &[([i64; 2], i64)]) -> Option<Self> {
        let &(origin, first) = points.first()?;
        let along_taps = points.windows(2).find(|pair| pair[0].0[0] == pair[1].0[0]);
        let tap = along_taps
            .map_or(Some(0), |pair| Some(pair[1].1.checked_sub(pair[0].1)? / (pair[1].0[1] - pair[0].0[1])))?;
        let result = points.iter().find(|(place, _)| place[0] != origin[0]).map_or(Some(0), |(place, value)| {
            Some(
                value.checked_sub(first)?.checked_sub(tap.checked_mul(place[1] - origin[1])?)? / (place[0] - origin[0]),
            )
        })?;
        let mut line = Self { slopes: [result, tap], constant: 0 };
        line.constant = (i128::from(first) - line.at(origin)).try_into().ok()?;
        points.iter().all(|&(place, value)| line.at(place) == value.into()).then_some(line)
    }

    pub fn build(self, graph: &mut Graph, ranges: [Id; 2]) -> Option<Id> {
        let sum = Linear::constant(self.constant).plus(&Linear::term(ranges[0]), self.slopes[0])?;
        Some(sum.plus(&Linear::term(ranges[1]), self.slopes[1])?.index(graph))
    }
}

/// The results with one remainder, and the taps that they use.
pub(super) struct Phase {
    pub counts: [i64; 2],
    pub first_tap: i64,
    pub tap_step: i64,
    pub divisions: Vec<Line>,
    /// A pair counts where each of these lies within its ends.
    pub bands: Vec<(Line, [i64; 2])>,
}

impl Phase {
    pub fn of(pairs: &[Pair], results: i64, [phase, period]: [i64; 2]) -> Option<Self> {
        let own: Vec<&Pair> = pairs.iter().filter(|pair| pair.place[0] % period == phase).collect();
        let (results, taps) = ((results - phase + period - 1) / period, || own.iter().map(|pair| pair.place[1]));
        let Some((first_tap, last_tap)) = taps().min().zip(taps().max()) else {
            return Some(Self {
                counts: [results, 0],
                first_tap: 0,
                tap_step: 1,
                divisions: Vec::new(),
                bands: Vec::new(),
            });
        };
        let tap_step = taps().fold(0, |step, tap| gcd(step, tap - first_tap)).max(1);
        let places: Vec<[i64; 2]> =
            own.iter().map(|pair| [pair.place[0] / period, (pair.place[1] - first_tap) / tap_step]).collect();
        let line = |at: usize| {
            Line::through(&places.iter().zip(&own).map(|(&place, pair)| (place, pair.values[at])).collect::<Vec<_>>())
        };
        let divisions: Vec<Line> = (0..own[0].values.len()).map(line).collect::<Option<_>>()?;
        let band = |line: Line| {
            let values = || places.iter().map(|&place| line.at(place) as i64);
            Some((line, [values().min()?, values().max()?]))
        };
        let counts = [results, (last_tap - first_tap) / tap_step + 1];
        let along = Line { slopes: [1, 0], constant: 0 };
        let mut bands: Vec<_> = divisions.iter().copied().filter_map(band).collect();
        let is_exact = |bands: &[(Line, [i64; 2])]| {
            let all = (0..counts[0]).flat_map(|result| (0..counts[1]).map(move |tap| [result, tap]));
            let counts = |&place: &[i64; 2]| {
                bands.iter().all(|(line, ends)| (ends[0]..=ends[1]).contains(&(line.at(place) as i64)))
            };
            all.filter(counts).count() == places.len()
        };
        if !is_exact(&bands) {
            bands.extend(band(along));
        }
        is_exact(&bands).then_some(Self { counts, first_tap, tap_step, divisions, bands })
    }
}

/// Phases that differ only in their taps. Result `period * place + phase - shift` has tap `tap + direction * phase`,
/// where `place` and `tap` are those of the common phase.
pub(super) struct Alike {
    pub common: Phase,
    pub shift: i64,
    pub direction: i64,
}

impl Alike {
    pub fn of(pairs: &[Pair], results: i64, period: i64) -> Option<Self> {
        (0..period).flat_map(|shift| [(shift, 1), (shift, -1)]).find_map(|(shift, direction)| {
            let moved = |&Pair { place: [result, tap], ref values }: &Pair| {
                let place = [(result + shift) / period, tap - direction * ((result + shift) % period)];
                Pair { place, values: values.clone() }
            };
            let mut pooled: Vec<Pair> = pairs.iter().map(moved).collect();
            pooled.sort_unstable();
            pooled.dedup();
            let real = |pair: &Pair| {
                let first = period * pair.place[0] - shift;
                (first + period).min(results) - first.max(0)
            };
            let is_exact = pooled.windows(2).all(|two| two[0].place != two[1].place)
                && pooled.iter().map(real).sum::<i64>() == pairs.len() as i64;
            let common = is_exact.then(|| Phase::of(&pooled, (results + shift - 1) / period + 1, [0, 1]))??;
            Some(Self { common, shift, direction })
        })
    }
}
