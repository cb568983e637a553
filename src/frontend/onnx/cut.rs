//! Traces all of a graph that can be traced, and works out what that part must leave for the rest.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashSet;

use super::graph::{Graph, Slot};
use super::imports::is_empty;
use super::model::Parts;
use super::plan::{Feed, Frame, Kept, Place, Plan};
use super::symbols::History;
use super::trace::{Stop, Tracer, Typed};
use crate::error::{Result, ensure};
use crate::frontend::builder::Formulas;
use crate::frontend::{Builder, Interface};
use crate::uop::{DType, Program};

pub(super) struct Request<'a> {
    pub model: &'a Parts,
    pub graph: &'a Graph,
    pub before: Option<&'a Plan>,
    pub frame: &'a Frame,
    pub name: &'a str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Done,
    /// Constants and shapes decide it, so a later part traces it again rather than being handed its elements.
    Repeatable,
    Waiting,
    OnHost,
}

/// What later nodes need of a value, the least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    Shape,
    Tensor,
    /// Its elements, in memory.
    Array,
}

impl Request<'_> {
    /// With `are_fixed`, no size becomes a variable.
    pub fn trace(&self, history: &mut History, are_fixed: bool) -> Result<(Plan, Program, Interface)> {
        let builder = Builder::new(self.name);
        let tracer = Tracer::new(self.model, &builder, self.frame, history, are_fixed);
        self.before.map_or(Ok(()), |before| tracer.inherit(before))?;
        let given = tracer.receive()?;
        builder.check()?;
        let mut needs: BTreeMap<Slot, Need> = self.graph.outputs.iter().map(|&slot| (slot, Need::Array)).collect();
        let fates = self.trace_nodes(&tracer, &mut needs)?;
        let (pending, on_host) = self.leave(&tracer, &fates, &mut needs);
        let is_stuck = !pending.is_empty() && on_host.is_empty() && tracer.traced.get() == 0;
        ensure!(!is_stuck, Invalid, "nothing computes the inputs of {}", self.graph.nodes[pending[0]]);

        let (mut formulas, mut kept) = (Formulas::default(), BTreeMap::new());
        for (slot, need) in needs.into_iter().filter(|&(slot, _)| tracer.has(slot)) {
            let keep = |_, &typed: &_| self.keep(&tracer, slot, typed, need, &mut formulas);
            kept.insert(slot, tracer.entry(slot)?.value.try_map(keep)?);
        }
        let faults = write_faults(&tracer);
        let seed = tracer.seed.take().map(|(buffer, name, user)| {
            buffer.store([1], buffer.at([1]) + 1);
            (name, user)
        });
        builder.check()?;
        let program = builder.finish().map_err(|error| error.without_place())?;

        let interface = Interface::of(&program);
        let used: HashSet<&str> =
            interface.buffers().iter().filter(|port| port.is_used).map(|port| &*port.decl.name).collect();
        let mut feeds = Vec::new();
        for import in tracer.imports.take().into_iter().filter(|import| used.contains(&*import.buffer)) {
            let grows_to =
                import.is_grown.then(|| import.tensor.shape().into_iter().map(|size| formulas.add(size)).collect());
            feeds.push(Feed { member: import.member, buffer: import.buffer, room: import.room, grows_to });
        }
        drop(used);
        // Whether an array may grow in place depends on who else reads it.
        feeds.sort_by_key(|feed| feed.grows_to.is_some());
        let symbols = tracer.symbols.into_inner();
        let expected = symbols.expected.iter().map(|&(source, symbol)| (source, formulas.add(symbol))).collect();
        let assumptions = builder.assumptions().into_iter().map(|assumption| formulas.add(assumption)).collect();
        let (variables, is_last) = (symbols.variables, pending.is_empty());
        let plan = Plan {
            formulas,
            given,
            variables,
            expected,
            assumptions,
            feeds,
            kept,
            faults,
            seed,
            on_host,
            pending,
            is_last,
        };
        Ok((plan, program, interface))
    }

    fn trace_nodes(&self, tracer: &Tracer<'_>, needs: &mut BTreeMap<Slot, Need>) -> Result<Vec<(usize, Fate)>> {
        let all = || (0..self.graph.nodes.len()).collect();
        let (mut fates, mut read) = (Vec::new(), BTreeSet::new());
        for position in self.before.map_or_else(all, |before| before.pending.clone()) {
            let node = &self.graph.nodes[position];
            if !node.reads().all(|(slot, _)| tracer.has(slot)) {
                fates.push((position, Fate::Waiting));
                continue;
            }
            let checks = tracer.faults.borrow().len();
            let fate = match (tracer.node(node), tracer.take_stop()) {
                (Ok(()), _) if tracer.is_known(node) => Fate::Repeatable,
                (Ok(()), _) => Fate::Done,
                (Err(error), None) => return Err(error),
                (Err(_), Some(Stop::Host)) => Fate::OnHost,
                (Err(_), Some(Stop::Read(slot))) => {
                    read.insert(slot);
                    Fate::Waiting
                }
            };
            if matches!(fate, Fate::OnHost | Fate::Waiting) {
                tracer.faults.borrow_mut().truncate(checks);
            }
            fates.push((position, fate));
        }
        for (position, fate) in &mut fates {
            if *fate == Fate::Repeatable && self.graph.nodes[*position].results().any(|slot| read.contains(&slot)) {
                *fate = Fate::Done;
            }
        }
        needs.extend(read.into_iter().map(|slot| (slot, Need::Array)));
        Ok(fates)
    }

    /// The nodes that are left for a later part, and those for the host. `needs` is then what this part must keep.
    fn leave(
        &self,
        tracer: &Tracer<'_>,
        fates: &[(usize, Fate)],
        needs: &mut BTreeMap<Slot, Need>,
    ) -> (Vec<usize>, Vec<usize>) {
        let (mut pending, mut on_host, mut traced_later) = (Vec::new(), Vec::new(), HashSet::new());
        for &(position, fate) in fates.iter().rev() {
            let node = &self.graph.nodes[position];
            match fate {
                Fate::Done => continue,
                Fate::Repeatable if !node.results().any(|slot| traced_later.contains(&slot)) => continue,
                Fate::OnHost => on_host.push(position),
                Fate::Repeatable | Fate::Waiting => pending.push(position),
            }
            if fate == Fate::Repeatable {
                for slot in node.results() {
                    if needs.get(&slot) != Some(&Need::Array) {
                        needs.remove(&slot);
                    }
                }
            }
            for (slot, needs_data) in node.reads() {
                let need = [[Need::Shape, Need::Tensor][usize::from(needs_data)], Need::Array]
                    [usize::from(fate == Fate::OnHost)];
                traced_later.extend((need < Need::Array).then_some(slot));
                let is_constant =
                    self.model.values.constants[slot].is_some() && !tracer.frame.values.contains_key(&slot);
                if !is_constant || (need == Need::Array && node.inputs.contains(&Some(slot))) {
                    needs.entry(slot).and_modify(|held| *held = need.max(*held)).or_insert(need);
                }
            }
        }
        pending.reverse();
        on_host.reverse();
        (pending, on_host)
    }

    fn keep<'b>(
        &self,
        tracer: &Tracer<'b>,
        slot: Slot,
        typed: Typed<'b>,
        need: Need,
        formulas: &mut Formulas,
    ) -> Result<Kept> {
        let (tensor, imports) = (typed.tensor, tracer.imports.borrow());
        // A program on its own has each of the model's outputs as a buffer.
        let is_named = self.before.is_none() && self.model.graph.outputs.contains(&slot);
        let place = match imports.iter().find(|import| import.tensor.is_same(tensor)) {
            _ if need == Need::Shape => Place::Nowhere,
            _ if is_empty(tracer.builder, &tensor.shape()) => Place::Empty,
            Some(import) if import.is_grown => Place::Grown(import.buffer.clone()),
            Some(import) if import.member.0 == slot || !is_named => Place::Same(import.member),
            _ => {
                let name = tracer.buffer_name(&self.model.values.names[slot], Some(slot));
                tensor.output(&name);
                Place::Written(name, tensor.max_shape())
            }
        };
        Ok(Kept {
            element: typed.element(),
            sizes: tensor.shape().into_iter().map(|size| formulas.add(size)).collect(),
            place,
        })
    }
}

fn write_faults(tracer: &Tracer<'_>) -> (String, Vec<String>) {
    let (flags, meanings): (Vec<_>, Vec<_>) = tracer.faults.take().into_iter().unzip();
    let name = tracer.buffer_name("faults", None);
    if !flags.is_empty() {
        let buffer = tracer.builder.output(&name, DType::BOOL, &[flags.len() as u64]);
        flags.into_iter().enumerate().for_each(|(position, flag)| buffer.tensor().index(0, position).assign(flag));
    }
    (name, meanings)
}
