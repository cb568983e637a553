//! Messages as MPI's calls. Those that block cannot time out, so they are used only where something else watches them.
#![allow(unsafe_code)]

use super::api::{Api, Handle};
use crate::encode::{Fold, Message, MessageKind, Wire};
use crate::error::{Result, bail, ensure};
use crate::exec::kit::StatusCodes;
use crate::exec::ranks::{Communicator, Patience, Transport};
use crate::uop::Scalar;

/// Up to this size an all-reduce is copied and goes as a persistent request, which starts sooner than a new one.
const PERSISTENT_BYTES: usize = 4 << 10;
const MOST_PERSISTENT: usize = 64;
/// Up to this size the all-reduces of a group are copied side by side, and go as one.
const PACKED_BYTES: usize = 256 << 10;

/// Up to this size MPI's blocking all-reduce is faster than the other, up to three times.
const BLOCKING_BYTES: usize = 128 << 10;
/// A larger all-reduce goes in pieces, two at a time, so that MPI's own temporaries stay in the cache. `benches/ranks`
/// shows both.
const PIECE_BYTES: usize = 1 << 20;

type Shape = (Wire, Fold, usize);

pub(super) struct Mpi {
    api: &'static Api,
    handle: Handle,
    rank: usize,
    pub ranks: usize,
    /// What persistent requests read, and then what they write.
    small: Box<[[u64; PERSISTENT_BYTES / 8]; 2]>,
    persistent: Vec<(Shape, Handle)>,
    packed: Vec<u64>,
    requests: Vec<Handle>,
    /// A call has failed or timed out, so MPI may use its memory for ever.
    is_stuck: bool,
}

/// # Safety
///
/// The request is live.
pub(super) unsafe fn wait(api: &Api, request: &mut Handle, patience: &Patience<'_>) -> Result<()> {
    patience.until(|| {
        let _turn = Api::turn();
        // SAFETY: the caller vouches for the request.
        Ok(api.ask("MPI_Test", |is_done| unsafe { (api.calls.test)(request, is_done, api.constants.no_status) })? != 0)
    })
}

fn is_packed(message: &Message) -> bool {
    message.kind == MessageKind::AllReduce && message.bytes() <= PACKED_BYTES
}

impl Mpi {
    pub fn new(api: &'static Api, handle: Handle, rank: usize, ranks: usize) -> Self {
        let (small, (persistent, packed, requests)) = (Box::new([[0; PERSISTENT_BYTES / 8]; 2]), Default::default());
        Self { api, handle, rank, ranks, small, persistent, packed, requests, is_stuck: false }
    }

    pub fn into_communicator(self) -> Result<Communicator> {
        Communicator::new(self.rank, self.ranks, self)
    }

    /// Those of its type and its fold.
    fn handles(&self, message: &Message) -> Result<[Handle; 2]> {
        let Some(&kind) = self.api.constants.types.get(message.wire as usize) else {
            bail!(Unsupported, "MPI has no {}", Scalar::from(message.wire))
        };
        Ok([kind, self.api.constants.folds[message.fold as usize]])
    }

    /// What an all-reduce reads.
    fn source(&self, message: &Message) -> u64 {
        if message.from == message.to { self.api.constants.in_place } else { message.from }
    }

    /// The request of a message; `None` if there is nothing to wait for.
    unsafe fn start(&self, message: &Message) -> Result<Option<Handle>> {
        let (calls, Message { to, from, count, .. }, [kind, fold]) =
            (&self.api.calls, *message, self.handles(message)?);
        let (count, own, mut request) = (count as i32, self.handle, 0);
        let (peer, part, started) = (message.peer_among(self.ranks), count / self.ranks as i32, &mut request);
        let _turn = Api::turn();
        // SAFETY: the caller vouches for the addresses.
        let (name, status) = unsafe {
            match (message.kind, peer.map(|peer| peer as i32)) {
                (MessageKind::AllReduce, _) => {
                    ("MPI_Iallreduce", (calls.all_reduce)(self.source(message), to, count, kind, fold, own, started))
                }
                (MessageKind::ReduceScatter, _) => {
                    ("MPI_Ireduce_scatter_block", (calls.reduce_scatter)(from, to, count, kind, fold, own, started))
                }
                (MessageKind::AllGather, _) => {
                    ("MPI_Iallgather", (calls.all_gather)(from, count, kind, to, count, kind, own, started))
                }
                (MessageKind::AllToAll, _) => {
                    ("MPI_Ialltoall", (calls.all_to_all)(from, part, kind, to, part, kind, own, started))
                }
                (MessageKind::Broadcast, Some(root)) => {
                    if peer == Some(self.rank) {
                        (to as *mut u8).copy_from(from as *const u8, message.bytes());
                    }
                    ("MPI_Ibcast", (calls.broadcast)(to, count, kind, root, own, started))
                }
                (MessageKind::Send, Some(peer)) => {
                    ("MPI_Isend", (calls.send)(from, count, kind, peer, 0, own, started))
                }
                (MessageKind::Receive, Some(peer)) => {
                    ("MPI_Irecv", (calls.receive)(to, count, kind, peer, 0, own, started))
                }
                (MessageKind::Send, None) => return Ok(None),
                (_, None) => {
                    (to as *mut u8).write_bytes(0, message.bytes());
                    return Ok(None);
                }
            }
        };
        self.api.check(name, status).map(|()| Some(request))
    }

    /// Making one is a collective too. All ranks meet the same shapes in the same order, so they make them together.
    fn persistent(&mut self, shape: Shape) -> Result<Option<Handle>> {
        let (api, (wire, fold, bytes)) = (self.api, shape);
        if let Some(&(_, request)) = self.persistent.iter().find(|known| known.0 == shape) {
            return Ok(Some(request));
        }
        let has_room = bytes <= PERSISTENT_BYTES && self.persistent.len() < MOST_PERSISTENT;
        let Some((prepare, &kind)) =
            api.prepare_all_reduce.zip(api.constants.types.get(wire as usize)).filter(|_| has_room)
        else {
            return Ok(None);
        };
        let ([from, to], mut request) = (self.small.each_mut().map(|half| half.as_mut_ptr() as u64), 0);
        let (count, fold, _turn) =
            ((bytes / Scalar::from(wire).bytes()) as i32, api.constants.folds[fold as usize], Api::turn());
        // SAFETY: both halves have that room, and last as long as the request.
        api.check("MPI_Allreduce_init", unsafe {
            prepare(from, to, count, kind, fold, self.handle, api.constants.no_info, &mut request)
        })?;
        self.persistent.push((shape, request));
        Ok(Some(request))
    }

    unsafe fn reduce_one(&self, message: &Message, blocks: bool, patience: &Patience<'_>) -> Result<()> {
        let (api, width) = (self.api, Scalar::from(message.wire).bytes() as u64);
        if blocks {
            let (from, [kind, fold]) = (self.source(message), self.handles(message)?);
            let _turn = Api::turn();
            // SAFETY: the caller vouches for the message.
            let status =
                unsafe { (api.calls.all_reduce_now)(from, message.to, message.count as i32, kind, fold, self.handle) };
            return api.check("MPI_Allreduce", status);
        }
        let (step, mut earlier) = (PIECE_BYTES as u64 / width, None);
        // SAFETY: the pieces lie within the message, and each request is waited for once.
        unsafe {
            for first in (0..message.count).step_by(step as usize) {
                let (to, from, count) =
                    (message.to + first * width, message.from + first * width, step.min(message.count - first));
                let started = self.start(&Message { to, from, count, ..*message })?;
                std::mem::replace(&mut earlier, started)
                    .iter_mut()
                    .try_for_each(|request| wait(api, request, patience))?;
            }
            earlier.iter_mut().try_for_each(|request| wait(api, request, patience))
        }
    }

    /// One all-reduce for several of one type and fold.
    unsafe fn all_reduce<'m>(
        &mut self,
        members: impl Iterator<Item = &'m Message> + Clone,
        patience: &Patience<'_>,
    ) -> Result<()> {
        let Some(&first) = members.clone().next() else { return Ok(()) };
        let (api, bytes) = (self.api, members.clone().map(Message::bytes).sum());
        let blocks = patience.may_block() && bytes <= BLOCKING_BYTES;
        let persistent = if blocks { None } else { self.persistent((first.wire, first.fold, bytes))? };
        if persistent.is_none() && first.bytes() == bytes {
            // SAFETY: the caller vouches for the message.
            return unsafe { self.reduce_one(&first, blocks, patience) };
        }
        let [from, to] = match persistent {
            Some(_) => self.small.each_mut().map(|half| half.as_mut_ptr().cast::<u8>()),
            None => {
                self.packed.resize(self.packed.len().max(bytes.div_ceil(8)), 0);
                [self.packed.as_mut_ptr().cast(); 2]
            }
        };
        let placed =
            || members.clone().scan(0, |end, member| Some((std::mem::replace(end, *end + member.bytes()), member)));
        // SAFETY: the caller vouches for the members, and the two places have room for all of them.
        unsafe {
            placed().for_each(|(at, member)| {
                from.add(at).copy_from_nonoverlapping(member.from as *const u8, member.bytes())
            });
            if let Some(mut request) = persistent {
                let turn = Api::turn();
                api.check("MPI_Start", (api.calls.restart)(&mut request))?;
                drop(turn);
                wait(api, &mut request, patience)?;
            } else {
                let count = (bytes / Scalar::from(first.wire).bytes()) as u64;
                self.reduce_one(&Message { to: to as u64, from: from as u64, count, ..first }, blocks, patience)?;
            }
            placed().for_each(|(at, member)| to.add(at).copy_to_nonoverlapping(member.to as *mut u8, member.bytes()));
        }
        Ok(())
    }
}

impl Transport for Mpi {
    fn all_gather(&mut self, own: &[u8], all: &mut [u8], patience: &Patience<'_>) -> Result<()> {
        ensure!(
            i32::try_from(own.len()).is_ok(),
            Limit,
            "a rank has {} bytes to gather, which is more than MPI counts",
            own.len()
        );
        ensure!(all.len() == own.len() * self.ranks, Invalid, "there is no room for what all ranks have");
        // MPI cannot give memory back after a time-out, so it gets none of the caller's.
        let mut both = [own, all].concat();
        let (from, count) = (both.as_mut_ptr() as u64, own.len() as u64);
        let message = Message::gathering(from + count, from, count);
        // SAFETY: the addresses have that room, and are leaked after an error.
        match unsafe { self.exchange(&[message], patience) } {
            Ok(()) => all.copy_from_slice(&both[own.len()..]),
            Err(error) => {
                both.leak();
                return Err(error);
            }
        }
        Ok(())
    }

    fn open_host_memory(&mut self, _: &Patience<'_>) -> Result<()> {
        Ok(())
    }

    unsafe fn exchange(&mut self, messages: &[Message], patience: &Patience<'_>) -> Result<()> {
        self.is_stuck = true;
        // SAFETY: the caller vouches for the messages, and each request is waited for once.
        unsafe {
            for message in messages.iter().filter(|message| message.kind != MessageKind::AllReduce) {
                let request = self.start(message)?;
                self.requests.extend(request);
            }
            let mut seen = 0u32;
            for first in messages.iter().filter(|message| is_packed(message)) {
                let class = |message: &Message| 1 << (message.wire as u32 * 3 + message.fold as u32);
                if seen & class(first) == 0 {
                    seen |= class(first);
                    self.all_reduce(
                        messages.iter().filter(|other| is_packed(other) && class(other) == class(first)),
                        patience,
                    )?;
                }
            }
            let mut large =
                messages.iter().filter(|message| message.kind == MessageKind::AllReduce && !is_packed(message));
            large.try_for_each(|message| self.reduce_one(message, false, patience))?;
            self.requests.drain(..).try_for_each(|mut request| wait(self.api, &mut request, patience))?;
        }
        self.is_stuck = false;
        Ok(())
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        if self.is_stuck {
            return std::mem::forget((
                std::mem::replace(&mut self.small, Box::new([[0; PERSISTENT_BYTES / 8]; 2])),
                std::mem::take(&mut self.packed),
            ));
        }
        let (calls, _turn) = (&self.api.calls, Api::turn());
        // SAFETY: the handles are its own and idle, and MPI is still running.
        unsafe {
            if !self.api.has_ended() {
                self.persistent.iter_mut().for_each(|(_, request)| _ = (calls.free_request)(request));
                (calls.free)(&mut self.handle);
            }
        }
    }
}
