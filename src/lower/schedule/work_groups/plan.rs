//! How a launched nest is laid over work groups, and the text of that.

use std::fmt;

use crate::error::{Result, ensure};

/// Items share the results, and several of them share each long reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Sharing {
    pub items: u64,
    /// The items that each fold a slice of one result, or that stand side by side in a transpose.
    pub slices: u64,
    /// The vectors that an item has under way at once.
    pub unroll: u64,
    /// The groups for each multiprocessor that take fused rows in turn, in place of one for each row.
    pub persistent: Option<u64>,
}

impl Sharing {
    pub fn new(items: u64, slices: u64, unroll: u64) -> Self {
        Self { items, slices, unroll, persistent: None }
    }
}

/// A group computes a tile of a sum of products, from panels of its factors that pass through shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub rows: u64,
    pub columns: u64,
    pub depth: u64,
    /// The panels of each factor that the group holds, and how many of them are fetched ahead: the `pipeline` step
    /// that the plan is short for too. Both are 0 where there is none.
    pub stages: u64,
    pub ahead: u64,
    /// There is at most one group for each multiprocessor, and each takes tiles in turn.
    pub is_persistent: bool,
}

/// The part of a tile that one item has, and the items that each take a slice of its depth (sliced-K).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct ThreadTile {
    pub rows: u64,
    pub columns: u64,
    pub slices: u64,
}

/// How a tile on tensor cores meets memory. A plan with a pipeline works this out by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Moves {
    /// Panels are filled by `tile.copy`, if both are boxes of their matrices.
    pub as_boxes: bool,
    /// Results go through shared memory, since an item's own are too few in a row for wide stores.
    pub is_staged: bool,
    /// The items compute the left factor in their registers, as for weights that are unpacked.
    pub unpacks: bool,
    /// A second product that shares a factor has a tile beside the first, as in a gated layer.
    pub has_twin: bool,
    /// Factors of `f32` go as three parts of `bf16`.
    pub splits: bool,
}

/// How flash attention meets its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Keys {
    /// Their panels and those of the values are filled by `tile.copy`, if both are boxes.
    pub as_boxes: bool,
    /// The groups that each take a run of them (split-KV). Past 1, the nest that is left combines their results.
    pub parts: u64,
    /// A step multiplies the values of the step before, while its own softmax runs.
    pub lags: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Plan {
    Share(Sharing),
    Tile(Tiling, ThreadTile),
    /// A tile on tensor cores.
    TensorCores(Tiling, Moves),
    /// The columns are the keys that are taken at once.
    FlashAttention(Tiling, Keys),
    /// Every stage becomes a nest that is launched.
    Unfuse,
}

/// How a loop nest is laid over work groups; see [`crate::lower::Step::Group`]. It is made from a schedule's text:
///
/// - `share ITEMS SLICES UNROLL [persistent GROUPS]`
/// - `tile ROWS COLUMNS DEPTH [STAGES AHEAD] ITEM_ROWS ITEM_COLUMNS SLICES`
/// - `matrix ROWS COLUMNS DEPTH STAGES AHEAD [unpacking] [twin]`, or `matrix ROWS COLUMNS DEPTH [boxes] [staged] [unpacking] [twin]`
/// - `matrix ROWS COLUMNS DEPTH STAGES AHEAD split`, or `matrix ROWS COLUMNS DEPTH [boxes] split`
/// - any `matrix` plan, and then `persistent`
/// - `attend ROWS KEYS DEPTH [STAGES AHEAD] [boxes] [lagging] [parts PARTS]`
/// - `apart`
///
/// With `STAGES` and `AHEAD`, a plan is short for itself without them and a [`crate::lower::Step::Pipeline`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupPlan(pub(super) Plan);

impl GroupPlan {
    pub(crate) fn parse(words: &[&str]) -> Option<Self> {
        let (name, mut sizes) = words.split_first()?;
        let size = |word: &&str| word.parse().ok().filter(|size| (1..=1024).contains(size));
        let mut count = None;
        if let ("attend", [rest @ .., "parts", word]) | ("share", [rest @ .., "persistent", word]) = (*name, sizes) {
            (sizes, count) = (rest, Some(size(word)?));
        }
        let mut has = |flag: &'static str, names: &[&str]| {
            sizes.strip_suffix(&[flag]).filter(|_| names.contains(name)).map(|rest| sizes = rest).is_some()
        };
        let is_persistent = has("persistent", &["matrix"]);
        let (splits, has_twin) = (has("split", &["matrix"]), has("twin", &["matrix"]));
        let (unpacks, is_staged) = (has("unpacking", &["matrix"]), has("staged", &["matrix"]));
        let lags = has("lagging", &["attend"]);
        let as_boxes = has("boxes", &["matrix", "attend"]);
        let sizes: Vec<u64> = sizes.iter().map(size).collect::<Option<_>>()?;
        match (*name, &sizes[..]) {
            ("share", &[items, slices, unroll]) => {
                return Some(Self(Plan::Share(Sharing { items, slices, unroll, persistent: count })));
            }
            ("apart", []) => return Some(Self(Plan::Unfuse)),
            _ => {}
        }
        let (&[rows, columns, depth], rest) = sizes.split_first_chunk()?;
        let is_pipelined = matches!(rest.len(), 2 | 5) && !is_staged && (!as_boxes || *name == "attend");
        let (&[stages, ahead], rest) = if is_pipelined { rest.split_first_chunk()? } else { (&[0; 2], rest) };
        let tiling = Tiling { rows, columns, depth, stages, ahead, is_persistent };
        match (*name, rest) {
            ("tile", &[rows, columns, slices]) => Some(Self(Plan::Tile(tiling, ThreadTile { rows, columns, slices }))),
            ("matrix", []) if !(splits && (is_staged || unpacks || has_twin)) => {
                Some(Self(Plan::TensorCores(tiling, Moves { as_boxes, is_staged, unpacks, has_twin, splits })))
            }
            ("attend", []) => {
                Some(Self(Plan::FlashAttention(tiling, Keys { as_boxes, parts: count.unwrap_or(1), lags })))
            }
            _ => None,
        }
    }
}

impl Tiling {
    /// With all but one of its stages fetched ahead.
    pub fn new([rows, columns, depth]: [u64; 3], stages: u64) -> Self {
        Self { rows, columns, depth, stages, ahead: stages - 1, is_persistent: false }
    }

    pub fn check(&self) -> Result<()> {
        let are_powers = [self.rows, self.columns, self.depth].iter().all(|size| size.is_power_of_two());
        ensure!(
            are_powers && self.depth <= 256,
            Schedule,
            "a tile's sides are powers of two, and its depth at most 256"
        );
        Ok(())
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.rows, self.columns, self.depth)?;
        if self.stages > 0 { write!(f, " {} {}", self.stages, self.ahead) } else { Ok(()) }
    }
}

impl fmt::Display for GroupPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flag = |is_set: bool, word: &'static str| if is_set { word } else { "" };
        match self.0 {
            Plan::Share(Sharing { items, slices, unroll, persistent }) => {
                write!(f, "share {items} {slices} {unroll}")?;
                persistent.map_or(Ok(()), |groups| write!(f, " persistent {groups}"))
            }
            Plan::Tile(tiling, ThreadTile { rows, columns, slices }) => {
                write!(f, "tile {tiling} {rows} {columns} {slices}")
            }
            Plan::TensorCores(tiling, Moves { as_boxes, is_staged, unpacks, has_twin, splits }) => {
                let flags = [flag(as_boxes, " boxes"), flag(is_staged, " staged"), flag(unpacks, " unpacking")];
                let kinds =
                    [flag(has_twin, " twin"), flag(splits, " split"), flag(tiling.is_persistent, " persistent")];
                write!(f, "matrix {tiling}{}{}", flags.concat(), kinds.concat())
            }
            Plan::FlashAttention(tiling, Keys { as_boxes, parts, lags }) => {
                write!(f, "attend {tiling}{}{}", flag(as_boxes, " boxes"), flag(lags, " lagging"))?;
                if parts > 1 { write!(f, " parts {parts}") } else { Ok(()) }
            }
            Plan::Unfuse => f.write_str("apart"),
        }
    }
}
