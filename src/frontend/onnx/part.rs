//! A part of a graph that is compiled, and running it on a frame.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Array;
use super::array::Storage;
use super::plan::{Frame, Kept, Place, Plan};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::frontend::HostTensor;
use crate::frontend::builder::{Evaluated, Formula};
use crate::{Device, Instance};

pub(super) struct Part {
    pub plan: Arc<Plan>,
    /// There is none if the part has nothing to compute.
    pub instance: Option<Instance>,
    /// The storage that was last bound to each buffer of its own. It serves again once no array has it.
    storages: BTreeMap<String, Arc<Storage>>,
}

impl Part {
    pub fn new(plan: Plan, instance: Option<Instance>) -> Self {
        Self { plan: plan.into(), instance, storages: BTreeMap::new() }
    }

    /// Whether it can read each array that is on the device where it lies.
    pub fn needs_no_copy(&self, frame: &Frame) -> bool {
        self.plan
            .feeds
            .iter()
            .all(|feed| frame.array(feed.member).and_then(Array::room).is_none_or(|room| room == feed.room))
    }

    /// Replaces a frame's values with those that the part leaves. It returns how many arrays had to move on the device.
    pub fn run(&mut self, device: &Device, frame: &mut Frame, formulas: &Evaluated) -> Result<usize> {
        let mut moved = 0;
        let shape = |sizes: &[Formula]| sizes.iter().map(|&size| formulas.lane(size)).collect::<Vec<_>>();
        let gone = || Error::new(ErrorKind::Invalid, "a value is not there");
        let (plan, mut bound) = (&*self.plan, BTreeMap::<&str, Arc<Storage>>::new());
        if let Some(instance) = &mut self.instance {
            let mut own = |name: &str, dtype, room: &[u64]| -> Result<Arc<Storage>> {
                if self.storages.get(name).is_none_or(|storage| Arc::strong_count(storage) > 1) {
                    self.storages.insert(name.into(), Storage::new(device, dtype, room)?);
                }
                Ok(self.storages[name].clone())
            };
            for feed in &plan.feeds {
                let array = frame.array(feed.member).ok_or_else(gone)?;
                let storage = match (&feed.grows_to, array.storage_for(device, &feed.room)) {
                    (Some(sizes), held) => {
                        let is_read = held.is_some_and(|held| bound.values().any(|other| Arc::ptr_eq(held, other)));
                        array.grown(device, &feed.room, &shape(sizes), !is_read)?
                    }
                    (None, Some(held)) => held.clone(),
                    (None, None) => {
                        let storage = own(&feed.buffer, array.element.dtype(), &feed.room)?;
                        storage.write(array.clone_unread().to_host()?).map(|()| storage)?
                    }
                };
                moved += usize::from(
                    array.room().is_some()
                        && array.storage_for(device, &feed.room).is_none_or(|held| !Arc::ptr_eq(held, &storage)),
                );
                bound.insert(&feed.buffer, storage);
            }
            for kept in plan.kept.values().flat_map(super::Value::members) {
                if let Place::Written(name, room) = &kept.place {
                    bound.insert(name, own(name, kept.element.dtype(), room)?);
                }
            }
            bound.iter().try_for_each(|(name, storage)| instance.bind(name, &storage.buffer))?;
            for variable in &plan.variables {
                instance.set_var(&variable.name, *frame.variables.get(&variable.name).ok_or_else(gone)?)?;
            }
            instance.run()?;
            let (buffer, meanings) = &plan.faults;
            let flags = if meanings.is_empty() { Vec::new() } else { instance.read::<bool>(buffer)? };
            if let Some((meaning, _)) = meanings.iter().zip(flags).find(|&(_, failed)| failed) {
                bail!(Binding, "{meaning}");
            }
        }
        let array = |_, kept: &Kept| match &kept.place {
            Place::Written(name, _) | Place::Grown(name) => {
                Ok(Array::in_storage(kept.element, &shape(&kept.sizes), bound.get(&**name).ok_or_else(gone)?.clone()))
            }
            Place::Same(member) => Ok(frame.array(*member).ok_or_else(gone)?.with_element(kept.element)),
            Place::Empty | Place::Nowhere => Ok(Array::on_host(
                kept.element,
                HostTensor::new(kept.element.held, &shape(&kept.sizes), Vec::new())?.into(),
            )),
        };
        let has_data = |kept: &Kept| !matches!(kept.place, Place::Nowhere);
        let values = plan.kept.iter().filter(|(_, kept)| kept.members().iter().all(has_data));
        frame.values = values.map(|(&slot, kept)| Ok((slot, kept.try_map(array)?))).collect::<Result<_>>()?;
        Ok(moved)
    }
}
