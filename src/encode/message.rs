//! What a queue is told of one collective, send or receive.

use serde::{Deserialize, Serialize};

use crate::uop::{Op, Scalar};

macro_rules! codes {
    ($(#[$doc:meta])* $type:ident for $own:ident { $($variant:ident = $code:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[repr(u64)]
        pub enum $type {
            $(#[doc = concat!("[`", stringify!($own), "::", stringify!($variant), "`].")] $variant = $code,)*
        }

        impl $type {
            const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(crate) fn of(own: $own) -> Option<Self> {
                Self::ALL.iter().copied().find(|&known| $own::from(known) == own)
            }

            pub(crate) fn from_code(code: u64) -> Option<Self> {
                Self::ALL.iter().copied().find(|&known| known as u64 == code)
            }
        }

        impl From<$type> for $own {
            fn from(coded: $type) -> Self {
                match coded { $($type::$variant => Self::$variant,)* }
            }
        }
    };
}

codes! {
    /// What a [`Message`] does.
    MessageKind for Op {
        AllReduce = 0, AllGather = 1, ReduceScatter = 2, Broadcast = 3, AllToAll = 4, Send = 5, Receive = 6,
    }
}

codes! {
    /// The elements of a [`Message`]. Those that are only moved count as unsigned integers of their width.
    Wire for Scalar {
        U8 = 0, U16 = 1, U32 = 2, U64 = 3, I32 = 4, I64 = 5, F32 = 6, F64 = 7, F16 = 8, BF16 = 9,
    }
}

codes! {
    /// How a [`Message`] reduces. `Max` comes only with integers.
    Fold for Op {
        Add = 0, Mul = 1, Max = 2,
    }
}

/// The sources of a `comm.message` after its queue, each a word of 64 bits.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Message {
    /// What it does.
    pub kind: MessageKind,
    /// The address that it writes. A send has `from` here too.
    pub to: u64,
    /// The address that it reads. It is `to` in a receive, and in a collective that works in place.
    pub from: u64,
    /// The elements of its smaller buffer.
    pub count: u64,
    /// Their type.
    pub wire: Wire,
    /// How it reduces, if it does.
    pub fold: Fold,
    /// The root, or the other end. Nothing is sent to a rank that does not exist, and zeros come from one.
    pub peer: i64,
}

impl Message {
    /// An all-gather of so many bytes from each rank.
    pub fn gathering(to: u64, from: u64, count: u64) -> Self {
        Self { kind: MessageKind::AllGather, to, from, count, wire: Wire::U8, fold: Fold::Add, peer: 0 }
    }

    /// The size of `count` elements.
    pub fn bytes(&self) -> usize {
        self.count as usize * Scalar::from(self.wire).bytes()
    }

    /// Its peer, if that is one of so many ranks.
    pub fn peer_among(&self, ranks: usize) -> Option<usize> {
        usize::try_from(self.peer).ok().filter(|&peer| peer < ranks)
    }
}

impl MessageKind {
    pub(crate) fn is_pairwise(self) -> bool {
        matches!(self, Self::Send | Self::Receive)
    }
}

impl Wire {
    /// That of elements which are only moved.
    pub(crate) fn moving(scalar: Scalar) -> Self {
        [Self::U8, Self::U16, Self::U32, Self::U64][scalar.bytes().max(1).ilog2() as usize]
    }

    /// The type in which MPI and NCCL reduce such elements as the evaluator does. Their maxima lose NaNs, NCCL lacks
    /// 16-bit integers, and some of Open MPI's sums of narrow integers saturate.
    pub(crate) fn reducing(scalar: Scalar, fold: Op, has_halves: bool) -> Self {
        match scalar {
            Scalar::F64 if fold == Op::Max => Self::I64,
            _ if scalar.is_float() && fold == Op::Max => Self::I32,
            Scalar::F16 if has_halves => Self::F16,
            Scalar::BF16 if has_halves => Self::BF16,
            Scalar::F64 => Self::F64,
            _ if scalar.is_float() => Self::F32,
            Scalar::I64 | Scalar::Index => Self::I64,
            Scalar::U64 => Self::U64,
            Scalar::U32 => Self::U32,
            _ => Self::I32,
        }
    }

    /// Whether elements of this type go as they are.
    pub(crate) fn holds(self, scalar: Scalar) -> bool {
        Self::of(scalar) == Some(self) || (self, scalar) == (Self::I64, Scalar::Index)
    }
}
