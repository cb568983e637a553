//! The instruction sets that code is made for.

use crate::backends::cpu::features;
use crate::error::{Result, bail, ensure};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Isa {
    Avx2,
    Avx512,
    Vnni,
}

/// The bytes of the widest register of any set.
pub(super) const WIDEST: usize = 64;

impl Isa {
    /// Each has all that those before it have.
    pub const ALL: [Self; 3] = [Self::Avx2, Self::Avx512, Self::Vnni];

    /// That of a variant, or else the best that the host has. A host with none lowers for the first.
    pub fn of(variant: Option<&str>) -> Result<Self> {
        let Some(name) = variant else {
            return Ok(Self::ALL.into_iter().rfind(|isa| isa.check_host().is_ok()).unwrap_or(Self::Avx2));
        };
        let Some(isa) = Self::ALL.into_iter().find(|isa| isa.name() == name) else {
            bail!(Device, "unknown CPU {name:?}; there are {}", Self::ALL.map(Self::name).join(", "))
        };
        Ok(isa)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Vnni => "avx512vnni",
        }
    }

    pub fn extensions(self) -> &'static [&'static str] {
        let all = &["avx2", "fma", "f16c", "bmi1", "bmi2", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"];
        match self {
            Self::Avx2 => &all[..5],
            Self::Avx512 => &all[..9],
            Self::Vnni => all,
        }
    }

    /// The CPU variant that it is scheduled as.
    pub fn processor(self) -> &'static str {
        if self.has_evex() { "avx512" } else { "avx2" }
    }

    /// Whether it has the EVEX encoding: 32 vector registers of 64 bytes, and mask registers.
    pub fn has_evex(self) -> bool {
        self != Self::Avx2
    }

    pub fn register_bytes(self) -> usize {
        if self.has_evex() { WIDEST } else { 32 }
    }

    /// Fails, with the reason, if this processor cannot run the code.
    pub fn check_host(self) -> Result<()> {
        ensure!(cfg!(all(unix, target_arch = "x86_64")), Unsupported, "it needs a Unix on x86-64");
        let lacking = features::lacking(self.extensions().iter().copied());
        ensure!(lacking.is_empty(), Unsupported, "this processor lacks {}", lacking.join(", "));
        Ok(())
    }
}
