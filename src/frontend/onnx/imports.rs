//! The arrays of a run, as tensors of the program that is being traced.

use hashbrown::HashMap;

use super::element::Element;
use super::plan::{Given, Member, Plan, Source, Variable};
use super::trace::{Entry, Number, Tracer, Typed};
use super::{Array, Dimension};
use crate::error::Result;
use crate::frontend::{Builder, Tensor};
use crate::sort::Sort;
use crate::uop::DType;

/// A tensor that shows an array.
pub(super) struct Import<'b> {
    pub tensor: Tensor<'b>,
    pub member: Member,
    pub buffer: String,
    pub room: Vec<u64>,
    /// Whether the tensor has more appended, in place.
    pub is_grown: bool,
}

impl<'b> Tracer<'b> {
    /// Takes in what the part before has left, with the sizes as that one knows them.
    pub fn inherit(&self, before: &Plan) -> Result<()> {
        for variable in &before.variables {
            let Variable { name, min, max, .. } = variable;
            _ = self.builder.var_like(name, *min, *max, self.frame.variables.get(name).copied().unwrap_or(*min));
            self.symbols.borrow_mut().variables.push(Variable { source: None, ..variable.clone() });
        }
        for (&slot, kept) in &before.kept {
            let value = kept.try_map(|position, kept| {
                let mut sizes = Vec::new();
                for &formula in &kept.sizes {
                    let (size, symbols) =
                        (before.formulas.value(formula, self.builder), &mut *self.symbols.borrow_mut());
                    let size = if symbols.are_fixed {
                        self.builder.constant(DType::INDEX, size.fixed())
                    } else {
                        size.to_size()
                    };
                    if size.known().is_none() && !symbols.known.iter().any(|known| known.is_same(size)) {
                        symbols.known.push(size);
                    }
                    sizes.push(size);
                }
                Ok(self.import((slot, position), kept.element, &sizes))
            })?;
            self.entries.borrow_mut().insert(slot, Entry { value, is_known: false });
        }
        Ok(())
    }

    /// Takes in the other values of the frame, and says what they are.
    pub fn receive(&self) -> Result<Vec<Given>> {
        let fresh: Vec<_> =
            self.frame.values.iter().filter(|(slot, _)| !self.entries.borrow().contains_key(*slot)).collect();
        let symbol = |member: Member, axis: usize, size: u64| {
            let port =
                self.model.graph.inputs.iter().position(|&slot| slot == member.0).map(|at| &self.model.inputs[at]);
            let name = match port.and_then(|port| port.shape()?.get(axis)) {
                Some(Dimension::Named(name)) => Some(&**name),
                _ => None,
            };
            self.symbols.borrow_mut().symbol(Source::Size(member, axis), DType::INDEX, size, name)
        };
        let mut axes = Vec::new();
        for &(&slot, value) in &fresh {
            for (position, array) in value.members().iter().enumerate() {
                axes.extend(array.shape().iter().enumerate().map(|(axis, &size)| (size, (slot, position), axis)));
            }
        }
        // A sum comes after its terms.
        axes.order();
        let sizes: HashMap<_, _> =
            axes.into_iter().map(|(size, member, axis)| ((member, axis), symbol(member, axis, size))).collect();
        let mut given = Vec::new();
        for (&slot, value) in fresh {
            let import = |position: usize, array: &Array| {
                let sizes: Vec<_> = (0..array.shape().len()).map(|axis| sizes[&((slot, position), axis)]).collect();
                Ok(self.import((slot, position), array.element, &sizes))
            };
            let entry = Entry { value: value.try_map(import)?, is_known: false };
            self.entries.borrow_mut().insert(slot, entry);
            given.push((slot, value.try_map(|_, array| Ok((array.element, array.shape().len())))?));
        }
        Ok(given)
    }

    fn import(&self, member: Member, element: Element, sizes: &[Number<'b>]) -> Typed<'b> {
        let tensor = match self.frame.array(member).filter(|_| !is_empty(self.builder, sizes)) {
            Some(array) => self.declare(member, array, sizes, false),
            None => self.builder.full(element.dtype(), sizes, 0),
        };
        Typed::of(tensor, element)
    }

    fn declare(&self, member: Member, array: &Array, sizes: &[Number<'b>], is_grown: bool) -> Tensor<'b> {
        let least: Vec<u64> = sizes.iter().map(|size| size.most()).collect();
        let room =
            array.room().filter(|room| room.iter().zip(&least).all(|(own, least)| own >= least)).unwrap_or(&least);
        let (name, dtype) =
            (self.buffer_name(&self.model.values.names[member.0], Some(member.0)), array.element.dtype());
        let buffer =
            if is_grown { self.builder.state(&name, dtype, room) } else { self.builder.input(&name, dtype, room) };
        let tensor = start_of(buffer.tensor(), sizes);
        self.imports.borrow_mut().push(Import { tensor, member, buffer: name, room: room.to_vec(), is_grown });
        tensor
    }

    /// The array that a tensor shows, as it is.
    pub fn member_of(&self, tensor: Tensor<'b>) -> Option<Member> {
        self.imports
            .borrow()
            .iter()
            .find(|import| import.tensor.is_same(tensor) && !import.is_grown)
            .map(|import| import.member)
    }

    /// `old` and then `new` along an axis. An input of the model that grows from run to run stays where it is.
    pub fn append(&self, old: Tensor<'b>, new: Tensor<'b>, axis: isize) -> Tensor<'b> {
        let (whole, length) = (old.concat(new, axis), old.size(axis));
        let member = self
            .member_of(old)
            .filter(|member| length.known().is_none() && self.model.graph.inputs.contains(&member.0));
        let Some((member, array)) = member.and_then(|member| Some((member, self.frame.array(member)?))) else {
            return whole;
        };
        if self.builder.check().is_err() || whole.is_same(old) {
            return whole;
        }
        let sizes = whole.shape();
        _ = self.declare(member, array, &sizes, true);
        let mut imports = self.imports.borrow_mut();
        let Some(import) = imports.last_mut() else { return whole };
        let buffer = self.builder.state(&import.buffer, old.dtype(), &import.room);
        let tail = start_of(buffer.tensor(), &sizes).slice(axis, length, new.size(axis));
        tail.assign(new.broadcastable(&tail.shape()));
        import.tensor = start_of(buffer.tensor(), &sizes);
        import.tensor
    }
}

/// The start of each axis.
fn start_of<'b>(whole: Tensor<'b>, sizes: &[Number<'b>]) -> Tensor<'b> {
    let cut = |tensor: Tensor<'b>, (axis, &size): (isize, &Number<'b>)| {
        if tensor.size(axis).is_same(size) { tensor } else { tensor.slice(axis, 0, size) }
    };
    (0..).zip(sizes).fold(whole, cut)
}

/// Whether a shape has no elements for the examples. It is then assumed to have none.
pub(super) fn is_empty<'b>(builder: &'b Builder, sizes: &[Number<'b>]) -> bool {
    sizes.iter().any(|size| size.example() == 0) && builder.product(sizes).is(0)
}
