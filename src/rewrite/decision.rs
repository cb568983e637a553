//! The decision tree of one op: it looks at the ops under a node, and leaves the few variants that can match there.

use smallvec::SmallVec;

use super::Rule;
use super::pattern::{ITSELF, Test, Variant};
use crate::uop::{Graph, Id, Op};

/// Source positions that lead down from the root.
type Path = SmallVec<[u16; 4]>;

/// The position of a rule in its set, and of a variant in that rule.
pub(super) type Candidate = (u32, u32);

pub(super) enum Decision {
    /// In the order of trial.
    Try(Box<[Candidate]>),
    Switch {
        path: Path,
        arms: Box<[(Op, Decision)]>,
        otherwise: Box<Decision>,
    },
}

/// A candidate, and the ops that it needs which the tree has not looked at yet.
#[derive(Clone)]
struct Row<'r> {
    candidate: Candidate,
    needs: SmallVec<[&'r (Path, Op); 6]>,
}

fn needs(variant: &Variant) -> Vec<(Path, Op)> {
    let mut paths: Vec<Path> = Vec::with_capacity(variant.checks.len());
    let mut needs = Vec::new();
    for check in &variant.checks {
        let below = |(user, position): (u16, u16)| paths[usize::from(user)].iter().copied().chain([position]).collect();
        let path = check.place.map_or(Path::new(), below);
        match check.test {
            // A term of a chain has no fixed place.
            _ if path.is_empty() || path.contains(&ITSELF) => {}
            Test::Op { op, .. } => needs.push((path.clone(), op)),
            Test::Literal(_) => needs.push((path.clone(), Op::Const)),
            _ => {}
        }
        paths.push(path);
    }
    needs
}

impl Decision {
    pub fn new<'r>(op: Op, rules: impl Iterator<Item = &'r Rule>) -> Self {
        let mut all = Vec::new();
        for (position, rule) in rules.enumerate() {
            let variants = rule.variants.iter().enumerate();
            let here = variants.filter(|(_, variant)| variant.root_op.is_none_or(|root| root == op));
            all.extend(here.map(|(form, variant)| ((position as u32, form as u32), needs(variant))));
        }
        let rows: Vec<Row> =
            all.iter().map(|(candidate, needs)| Row { candidate: *candidate, needs: needs.iter().collect() }).collect();
        // A row that needs nothing at a path is copied into every arm, so the tree gets a size to stay within.
        Self::grow(&rows, 256 + 64 * rows.len())
    }

    fn grow(rows: &[Row], room: usize) -> Self {
        let leaf = || Self::Try(rows.iter().map(|row| row.candidate).collect());
        let nearest = rows.iter().flat_map(|row| &row.needs).map(|need| &need.0).min_by_key(|&path| (path.len(), path));
        let Some(path) = nearest.filter(|path| path.len() <= 3) else { return leaf() };
        let need = |row: &Row| row.needs.iter().find(|need| need.0 == *path).map(|need| need.1);
        let mut ops: Vec<Op> = rows.iter().filter_map(need).collect();
        ops.sort_unstable();
        ops.dedup();
        let size = rows.len() + ops.len() * rows.iter().filter(|row| need(row).is_none()).count();
        if size >= room {
            return leaf();
        }
        let arm = |op: Option<Op>| {
            let mut kept: Vec<Row> =
                rows.iter().filter(|row| need(row).is_none() || need(row) == op).cloned().collect();
            kept.iter_mut().for_each(|row| row.needs.retain(|need| need.0 != *path));
            Self::grow(&kept, (room - size) * kept.len() / size)
        };
        let arms = ops.into_iter().map(|op| (op, arm(Some(op)))).collect();
        Self::Switch { path: path.clone(), arms, otherwise: Box::new(arm(None)) }
    }

    #[inline]
    pub fn candidates(&self, graph: &Graph, root: Id) -> &[Candidate] {
        let mut decision = self;
        loop {
            match decision {
                Self::Try(candidates) => return candidates,
                Self::Switch { path, arms, otherwise } => {
                    let node =
                        path.iter().try_fold(root, |user, &at| graph.sources(user).get(usize::from(at)).copied());
                    let arm = node.and_then(|node| arms.iter().find(|arm| arm.0 == graph.op(node)));
                    decision = arm.map_or(&**otherwise, |arm| &arm.1);
                }
            }
        }
    }
}
