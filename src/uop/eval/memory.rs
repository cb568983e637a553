//! The evaluator's params and locals, element by element.

use super::group::{Agent, Group, Touch};
use crate::error::{Error, ErrorKind, Result};
use crate::uop::{DType, Engine, Scalar, scalar};

#[derive(Clone, Copy, Debug)]
pub(super) enum Place {
    Slot(usize),
    Local(usize),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Memory {
    pub place: Place,
    pub kind: Scalar,
    pub size: u64,
    /// How many parts of that size it has: one for each item if it is registers.
    pub parts: u64,
}

pub(super) struct Memories<'a, 'b> {
    pub buffers: &'a mut [&'b mut [u8]],
    pub slots: &'a [usize],
    pub locals: &'a mut [Vec<u8>],
    pub group: Option<&'a mut Group>,
}

/// One memory, while an instruction uses it.
pub(super) struct Elements<'a> {
    bytes: &'a mut [u8],
    kind: Scalar,
    watched: Option<(&'a mut Group, usize)>,
    agent: Agent,
    engine: Option<Engine>,
}

pub(super) fn read_lane(kind: Scalar, bytes: &[u8]) -> u64 {
    scalar::wrap(kind, bytes.iter().rev().fold(0, |lane, &byte| lane << 8 | u64::from(byte)))
}

impl Memories<'_, '_> {
    #[inline]
    pub fn open(&mut self, memory: Memory, agent: Agent, engine: Option<Engine>) -> Result<Elements<'_>> {
        let Memory { place, kind, size, .. } = memory;
        let (bytes, watched) = match place {
            Place::Local(local) => (&mut self.locals[local][..], self.group.as_deref_mut().map(|group| (group, local))),
            Place::Slot(slot) => {
                let buffer = self.slots.get(slot).and_then(|&position| self.buffers.get_mut(position));
                let missing = || format!("slot {slot} needs a buffer of {}[{size}]", DType::from(kind));
                let bytes = buffer.and_then(|buffer| buffer.get_mut(..size as usize * kind.bytes()));
                (bytes.ok_or_else(|| Error::new(ErrorKind::Binding, missing()))?, None)
            }
        };
        Ok(Elements { bytes, kind, watched, agent, engine })
    }
}

impl Elements<'_> {
    #[inline]
    fn span(&self, element: u64) -> Option<std::ops::Range<usize>> {
        let first = usize::try_from(element).ok()?.checked_mul(self.kind.bytes())?;
        (first < self.bytes.len()).then(|| first..first + self.kind.bytes())
    }

    #[inline]
    fn touch(&mut self, element: u64, touch: Touch) -> Result<()> {
        let Some((group, local)) = &mut self.watched else { return Ok(()) };
        group.touch([*local, element as usize], self.agent, touch, self.engine)
    }

    /// 0 outside the memory.
    #[inline]
    pub fn read(&mut self, element: u64) -> Result<u64> {
        let Some(span) = self.span(element) else { return Ok(0) };
        self.touch(element, Touch::Read).map(|()| read_lane(self.kind, &self.bytes[span]))
    }

    #[inline]
    pub fn write(&mut self, element: u64, lane: u64) -> Result<()> {
        let Some(span) = self.span(element) else { return Ok(()) };
        let new = &lane.to_le_bytes()[..span.len()];
        if self.watched.is_some() {
            self.touch(element, if self.bytes[span.clone()] == *new { Touch::Rewrite } else { Touch::Write })?;
        }
        self.bytes[span].copy_from_slice(new);
        Ok(())
    }
}
