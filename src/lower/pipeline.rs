//! A whole program through the stages.

use hashbrown::{HashMap, HashSet};
use smallvec::SmallVec;

use super::calls::{Call, Calls, Entry};
use super::kernel::{Job, Lowered};
use super::kernel_name::KernelName;
use super::passes::Passes;
use super::{Options, Schedule, Scheduled, Stage, Target, accumulate, arguments, forms, fuse, rounding, side_by_side};
use crate::error::{Result, bail};
use crate::float_mode::with_standard_floats;
use crate::rewrite::Observer;
use crate::threads;
use crate::uop::{Graph, Id, IdSet, Op, Program, Role, Sources};

/// The target for a device's name; `None` is the program's own device.
pub(super) type Targets<'a> = &'a dyn Fn(Option<&str>) -> Result<Target>;

/// The passes for each device that a program's calls run on.
pub(super) struct Devices(Vec<(Option<String>, Passes)>);

impl Devices {
    pub fn have_tensor_cores(&self) -> bool {
        self.0.iter().any(|(_, passes)| passes.target.matrix_unit().is_some())
    }

    fn new(calls: &mut Calls, targets: Targets<'_>, options: &Options) -> Result<Self> {
        let mut all: Vec<(Option<String>, Passes)> = Vec::new();
        for call in Calls::calls_mut(&mut calls.entries) {
            let device = Calls::device(&calls.graph, call);
            if all.iter().all(|(known, _)| known.as_deref() != device) {
                all.push((device.map(String::from), Passes::new(targets(device)?, options)?));
            }
        }
        Ok(Self(all))
    }

    pub fn position(&self, graph: &Graph, call: &Call) -> usize {
        let device = Calls::device(graph, call);
        self.0.iter().position(|(known, _)| known.as_deref() == device).unwrap_or(0)
    }

    pub fn passes(&self, graph: &Graph, call: &Call) -> &Passes {
        &self.0[self.position(graph, call)].1
    }
}

/// The program after `last`, and each kernel's schedule once there are any.
pub(super) fn run(
    program: &Program,
    targets: Targets<'_>,
    options: &Options,
    last: Stage,
    observer: Option<&mut dyn Observer>,
) -> Result<(Program, Vec<Scheduled>)> {
    with_standard_floats(|| run_stages(program, targets, options, last, observer))
}

fn run_stages(
    program: &Program,
    targets: Targets<'_>,
    options: &Options,
    last: Stage,
    mut observer: Option<&mut dyn Observer>,
) -> Result<(Program, Vec<Scheduled>)> {
    let mut calls = Calls::new(program);
    let devices = Devices::new(&mut calls, targets, options)?;
    for stage in [Stage::Input, Stage::Simplify, Stage::Fuse].into_iter().filter(|&stage| stage <= last) {
        let observer: &mut dyn Observer = match &mut observer {
            Some(observer) => *observer,
            None => &mut (),
        };
        if stage == Stage::Fuse && options.fuse {
            fuse::fuse(&mut calls, &devices, observer)?;
        } else if stage == Stage::Fuse {
            forms::normalise(&mut calls, &devices, observer)?;
        }
        if stage == Stage::Fuse {
            arguments::within_limits(&mut calls, &devices)?;
        }
        calls.map_kernels(|graph, call| {
            let mut body = call.body;
            observer.began(stage.name(), &call.name, &call.name.parts);
            if stage == Stage::Input {
                let target = &devices.passes(graph, call).target;
                body =
                    graph.without_generic_ops(body).and_then(|body| accumulate::order_updates(graph, body, target))?;
            }
            let passes = devices.passes(graph, call);
            body = passes.rewrite(stage, graph, body, observer)?;
            let joined = if stage == Stage::Simplify { forms::with_fewer_axes(graph, body) } else { body };
            if joined != body {
                body = passes.rewrite(stage, graph, joined, observer)?;
            }
            let kernel = graph.kernel(&call.name, body);
            graph.take_error()?;
            observer.stage(stage.name(), graph, kernel);
            Ok(body)
        })?;
    }
    let schedules = if last >= Stage::Schedule {
        lower_kernels(&mut calls, &devices, options, last, observer)?
    } else {
        Vec::new()
    };
    Ok((calls.into_program()?, schedules))
}

/// What makes two calls share their lowered kernels.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Variant {
    body: Id,
    /// `Weight` for every buffer that is fixed, and `Temp` for the others.
    roles: SmallVec<[Role; 8]>,
    device: usize,
}

fn variant(calls: &Calls, devices: &Devices, call: &Call) -> Variant {
    let role = |&buffer: &Id| {
        if calls.is_fixed(buffer) { Role::Weight } else { Role::Temp }
    };
    Variant {
        body: call.body,
        roles: call.args.iter().map(role).collect(),
        device: devices.position(&calls.graph, call),
    }
}

/// Letters, digits and single underscores, unlike every name in `taken`.
fn symbol(name: &str, taken: &mut HashSet<String>) -> String {
    let words = name.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let mut stem = words.collect::<Vec<_>>().join("_");
    stem.truncate(48);
    let stem = Some(stem.trim_end_matches('_')).filter(|stem| !stem.is_empty()).unwrap_or("kernel");
    let mut candidates =
        std::iter::once(stem.to_owned()).chain((taken.len()..).map(|number| format!("{stem}_{number}")));
    candidates.find(|candidate| taken.insert(candidate.clone())).unwrap_or_default()
}

/// The user's schedules by the names of their kernels.
fn given_schedules<'o>(options: &'o Options, kernels: &[&str]) -> Result<HashMap<String, &'o Schedule>> {
    let named = |(name, schedule): &'o (Option<String>, Schedule)| match (name.as_deref(), kernels) {
        (Some(name), _) if kernels.contains(&name) => Ok((name.to_owned(), schedule)),
        (None, &[only]) => Ok((only.to_owned(), schedule)),
        (Some(name), _) => bail!(Schedule, "there is no kernel {name:?} to schedule; there are {}", kernels.join(", ")),
        (None, _) => {
            bail!(Schedule, "the schedule must name its kernel, as KERNEL=STEPS; there are {}", kernels.join(", "))
        }
    };
    options.schedules.iter().map(named).collect()
}

fn lower_kernels(
    calls: &mut Calls,
    devices: &Devices,
    options: &Options,
    last: Stage,
    observer: Option<&mut dyn Observer>,
) -> Result<Vec<Scheduled>> {
    if options.fuse && options.schedules.is_empty() && devices.0.iter().all(|(_, passes)| !passes.gives_effects()) {
        side_by_side::gather(calls, devices);
    }
    let recomputing = if last >= Stage::Decompose { rounding::recomputing_kernels(calls) } else { IdSet::default() };
    let entries = std::mem::take(&mut calls.entries);
    let (mut positions, mut work) = (HashMap::new(), Vec::new());
    let fixed = entries
        .iter()
        .filter_map(|entry| if let Entry::Fixed(step) = entry { calls.graph.sources(*step).first() } else { None });
    let mut taken =
        fixed.filter_map(|&callee| calls.graph.name(callee)?.strip_prefix("uop_")).map(String::from).collect();
    let position = |entry: &Entry| {
        let Entry::Call(call) = entry else { return 0 };
        *positions.entry(variant(calls, devices, call)).or_insert_with_key(|variant| {
            work.push((variant.clone(), symbol(&call.name, &mut taken), call.name.clone()));
            work.len() - 1
        })
    };
    let positions: Vec<usize> = entries.iter().map(position).collect();
    let given = given_schedules(options, &work.iter().map(|(_, symbol, _)| symbol.as_str()).collect::<Vec<_>>())?;
    let lower = |(variant, symbol, name): &(Variant, String, KernelName), observer: &mut dyn Observer| {
        observer.began(Stage::Schedule.name(), name, &name.parts);
        let mut graph = Graph::with_capacity(3500);
        let body = graph.import(&calls.graph, variant.body);
        let job = Job {
            graph,
            body,
            name: symbol.clone(),
            roles: &variant.roles,
            recomputes: recomputing.contains(&variant.body),
            is_joint: calls.side_by_side.contains(&variant.body),
            passes: &devices.0[variant.device].1,
            tuning: &options.tuning,
            steps: given.get(symbol).copied(),
        };
        job.run(last, observer).map_err(|error| name.blame(options.blame_spellings(error)))
    };
    let results: Vec<Result<Lowered>> = match observer {
        Some(observer) => work.iter().map(|item| lower(item, observer)).collect(),
        None if options.parallel && work.len() > 1 => threads::side_by_side(&work, |_, item| lower(item, &mut ())),
        None => work.iter().map(|item| lower(item, &mut ())).collect(),
    };
    let mut lowered: Vec<Lowered> = results.into_iter().collect::<Result<_>>()?;
    for Lowered { graph, pieces, .. } in &mut lowered {
        pieces.iter_mut().for_each(|piece| piece.node = calls.graph.import(graph, piece.node));
    }
    let mut copies = Copies::default();
    for (entry, position) in entries.into_iter().zip(positions) {
        match entry {
            Entry::Call(call) => {
                let scheduled = &mut lowered[position].scheduled;
                (scheduled.calls, scheduled.parts) = (scheduled.calls + 1, call.name.parts.clone());
                call_pieces(calls, &call, &lowered[position], &mut copies)
            }
            fixed => {
                copies.recent.clear();
                calls.entries.push(fixed);
            }
        }
    }
    Ok(lowered.into_iter().map(|lowered| lowered.scheduled).collect())
}

/// A stage's fingerprint, and the buffers that it reads.
type Recipe = (u64, Sources);

/// The buffers that the stages of earlier calls have filled, which a later call can read in place of its own.
#[derive(Default)]
struct Copies {
    of_weights: HashMap<Recipe, Id>,
    /// The last few others whose sources are unchanged, such as the input of a query's, a key's and a value's product.
    recent: Vec<(Recipe, Id)>,
}

impl Copies {
    const RECENT: usize = 4;

    fn find(&self, recipe: &Recipe) -> Option<Id> {
        self.of_weights.get(recipe).or_else(|| Some(&self.recent.iter().find(|known| known.0 == *recipe)?.1)).copied()
    }

    fn add(&mut self, recipe: Recipe, buffer: Id, role: Role) {
        if role == Role::Derived {
            self.of_weights.insert(recipe, buffer);
        } else {
            self.recent.truncate(Self::RECENT - 1);
            self.recent.insert(0, (recipe, buffer));
        }
    }

    fn forget_written(&mut self, graph: &Graph, call: &Call) {
        if self.recent.is_empty() {
            return;
        }
        let written = graph.postorder(call.body).into_iter().flat_map(|id| graph.written(id));
        for param in written.filter(|&memory| graph.op(memory) == Op::Param) {
            let buffer = graph.slot(param).map(|slot| graph.storage(call.args[slot as usize]));
            self.recent.retain(|((_, read), _)| read.iter().all(|&source| Some(graph.storage(source)) != buffer));
        }
    }
}

/// Appends the calls that stand for `call`.
fn call_pieces(calls: &mut Calls, call: &Call, lowered: &Lowered, copies: &mut Copies) {
    let device = Calls::device(&calls.graph, call).map(String::from);
    let mut buffers = call.args.clone();
    buffers.extend(lowered.scratch.iter().map(|_| call.body));
    for piece in &lowered.pieces {
        if let Some(filled) = piece.fills {
            let scratch = &lowered.scratch[filled as usize - call.args.len()];
            let inputs = piece.slots.iter().filter(|&&slot| slot != filled).map(|&slot| buffers[slot as usize]);
            let key = (piece.fingerprint, inputs.collect());
            if let Some(known) = copies.find(&key) {
                buffers[filled as usize] = known;
                continue;
            }
            let stem = if scratch.role == Role::Derived { "packed" } else { "staged" };
            buffers[filled as usize] =
                calls.add_buffer(stem, scratch.dtype, scratch.size, scratch.role, device.as_deref());
            copies.add(key, buffers[filled as usize], scratch.role);
        }
        let sources: Sources =
            [piece.node].into_iter().chain(piece.slots.iter().map(|&slot| buffers[slot as usize])).collect();
        let step = calls.graph.apply(Op::Call, &sources);
        calls.origins.insert_call(&calls.graph, step, &call.name.origin);
        calls.entries.push(Entry::Fixed(step));
    }
    copies.forget_written(&calls.graph, call);
}
