//! What kernels need of a card and its driver.

use std::fmt;

use super::target::Limits;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::uop::LaunchNeeds;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Requirements {
    /// 90 for sm_90.
    architecture: u64,
    /// Later architectures lack some of the instructions, as with sm_90a.
    is_specific: bool,
    /// The major and the minor version.
    ptx: (u64, u64),
    shared_bytes: u64,
}

fn parse_version(text: &str) -> Option<(u64, u64)> {
    let (major, minor) = text.split_once('.')?;
    Some((major.parse::<u8>().ok()?.into(), minor.parse::<u8>().ok()?.into()))
}

/// The number in a name such as `sm_90a`, and whether it is specific.
fn parse_architecture(name: &str) -> Option<(u64, bool)> {
    let number = name.strip_prefix("sm_")?.trim_end_matches(['a', 'f']);
    Some((number.parse().ok()?, name.ends_with('a')))
}

impl Requirements {
    /// Those of one PTX module.
    pub fn of(source: &str, needs: &LaunchNeeds) -> Self {
        let directive = |name: &str| {
            let rest = source.lines().find_map(|line| line.trim_start().strip_prefix(name))?;
            rest.split([' ', '\t', ',']).find(|word| !word.is_empty())
        };
        let (architecture, is_specific) = directive(".target").and_then(parse_architecture).unwrap_or_default();
        let ptx = directive(".version").and_then(parse_version).unwrap_or_default();
        Self { architecture, is_specific, ptx, shared_bytes: needs.shared_bytes.into() }
    }

    /// What it takes to run the kernels of both.
    pub fn and(self, other: Self) -> Self {
        Self {
            architecture: self.architecture.max(other.architecture),
            is_specific: self.is_specific || other.is_specific,
            ptx: self.ptx.max(other.ptx),
            shared_bytes: self.shared_bytes.max(other.shared_bytes),
        }
    }

    /// Reads what it prints as.
    pub fn parse(text: &str) -> Result<Self> {
        let read = || {
            let (machine, rest) = text.split_once(", PTX ")?;
            let (ptx, shared) = rest.strip_suffix(" bytes of shared memory")?.split_once(", ")?;
            let (architecture, is_specific) = parse_architecture(machine.split(' ').next()?)?;
            Some(Self { architecture, is_specific, ptx: parse_version(ptx)?, shared_bytes: shared.parse().ok()? })
        };
        read().ok_or_else(|| Error::new(ErrorKind::Unsupported, format!("the kernels need {text}")))
    }

    pub fn check(self, card: &Card) -> Result<()> {
        let (Self { architecture, is_specific, ptx: (major, minor), shared_bytes }, Card { name, limits, driver }) =
            (self, card);
        let (own, room) = (limits.architecture, limits.shared_bytes);
        let advice = "build for cuda:sm_80, which runs on every card, or for cuda on this one";
        ensure!(
            if is_specific { own == architecture } else { own >= architecture },
            Unsupported,
            "the kernels need {}, and {name} is sm_{own}; {advice}",
            self.machine()
        );
        ensure!(
            shared_bytes <= room,
            Unsupported,
            "the kernels need {shared_bytes} bytes of shared memory, and {name} has {room}; {advice}"
        );
        // PTX 8.4 came with CUDA 12.4, and no version came before the CUDA that matches it in this way.
        let (first, own) = ((major + 4, minor), (driver / 1000, driver % 1000 / 10));
        ensure!(
            own >= first,
            Unsupported,
            "the kernels need PTX {major}.{minor}, and the driver is for CUDA {}.{}; install one for {}.{} or later",
            own.0,
            own.1,
            first.0,
            first.1
        );
        Ok(())
    }

    fn machine(self) -> String {
        format!("sm_{}{}", self.architecture, if self.is_specific { "a (no other architecture)" } else { " or later" })
    }
}

impl fmt::Display for Requirements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, PTX {}.{}, {} bytes of shared memory", self.machine(), self.ptx.0, self.ptx.1, self.shared_bytes)
    }
}

/// What a device and its driver report.
pub(super) struct Card {
    pub name: String,
    pub limits: Limits,
    /// 12040 for CUDA 12.4.
    pub driver: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(version: &str, target: &str, shared: u32, architecture: u64, driver: u64) -> String {
        let mut launch = LaunchNeeds::default();
        let small = Requirements::of(".version 8.1\n.target sm_80\n", &launch);
        launch.shared_bytes = shared;
        let needs = Requirements::of(&format!(".version {version}\n.target {target}\n"), &launch);
        let saved = Requirements::parse(&small.and(needs).and(small).to_string()).unwrap();
        assert_eq!(saved, needs);
        let card = Card { name: "the card".into(), limits: Limits::typical(architecture), driver };
        saved.check(&card).map_or_else(|error| error.to_string(), |()| "runs".into())
    }

    #[test]
    fn a_card_is_told_what_it_lacks() {
        for (verdict, start) in [
            (verdict("8.1", "sm_80", 99 << 10, 86, 12030), "runs"),
            (verdict("8.4", "sm_90", 0, 120, 13000), "runs"),
            (verdict("8.4", "sm_90a", 227 << 10, 90, 12040), "runs"),
            (verdict("8.1", "sm_90", 0, 89, 12040), "the kernels need sm_90 or later, and the card is sm_89"),
            (verdict("8.1", "sm_90a", 0, 100, 12080), "the kernels need sm_90a (no other architecture), and the"),
            (verdict("8.1", "sm_80", 101_377, 89, 12040), "the kernels need 101377 bytes of shared memory, and"),
            (verdict("8.4", "sm_80", 0, 80, 12030), "the kernels need PTX 8.4, and the driver is for CUDA 12.3"),
        ] {
            assert!(verdict.starts_with(start), "{verdict}");
        }
        assert!(Requirements::parse("x86_64 linux").is_err());
    }
}
