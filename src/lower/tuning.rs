//! Schedules that were found by search, and their file.

use std::collections::BTreeMap;
use std::fmt;

use super::Schedule;
use crate::error::{Error, ErrorKind, Result, bail};

const VERSION: u32 = 1;

/// Schedules to use in place of the heuristic's, each for one kernel on one target.
///
/// Its text starts with `tuning 1`. Each further line has a target's name, a kernel's key in hexadecimal, and the
/// steps with `;` between them. `#` starts a comment. A kernel whose steps do not fit it is scheduled as usual.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// Each schedule with its comment.
    schedules: BTreeMap<(String, u64), (Schedule, String)>,
}

/// A target's name as one word.
fn word(target: &str) -> String {
    target.replace(|letter: char| letter.is_whitespace() || letter == '#', "_")
}

impl Tuning {
    /// Reads the text of a tuning file.
    pub fn parse(file_name: &str, text: &str) -> Result<Self> {
        let lines = text.trim_start_matches('\u{feff}').lines().map(|line| line.split_once('#').unwrap_or((line, "")));
        let mut lines = lines.zip(1..).filter(|((line, _), _)| !line.trim().is_empty());
        let header: Vec<&str> = lines.next().map_or(Vec::new(), |((line, _), _)| line.split_whitespace().collect());
        match header[..] {
            ["tuning", version] if version.parse() == Ok(VERSION) => {}
            ["tuning", version] => {
                bail!(Parse, "{file_name}: this release reads tuning files of version {VERSION}, not {version:?}")
            }
            _ => bail!(Parse, "{file_name}: a tuning file starts with `tuning {VERSION}`"),
        }
        let mut tuning = Self::default();
        for ((line, comment), number) in lines {
            tuning.read_line(line, comment).map_err(|error| error.context(format!("{file_name}:{number}")))?;
        }
        Ok(tuning)
    }

    fn read_line(&mut self, line: &str, comment: &str) -> Result<()> {
        let mut words = line.split_whitespace();
        let (target, key) =
            (words.next().unwrap_or_default(), words.next().and_then(|key| u64::from_str_radix(key, 16).ok()));
        let key =
            key.ok_or_else(|| Error::new(ErrorKind::Parse, "a kernel's key in hexadecimal must follow the target"))?;
        self.insert(target, key, words.collect::<Vec<_>>().join(" ").parse()?, comment);
        Ok(())
    }

    /// Sets the schedule of the kernel with this [key](super::Scheduled::key).
    pub fn insert(&mut self, target: &str, key: u64, schedule: Schedule, comment: &str) {
        self.schedules.insert((word(target), key), (schedule, comment.trim().replace(char::is_control, " ")));
    }

    /// Takes in another's schedules, which win over its own.
    pub fn extend(&mut self, other: Tuning) {
        self.schedules.extend(other.schedules);
    }

    /// The schedule of a kernel, if there is one.
    pub fn get(&self, target: &str, key: u64) -> Option<&Schedule> {
        self.schedules.get(&(word(target), key)).map(|(schedule, _)| schedule)
    }

    /// The number of schedules.
    pub fn len(&self) -> usize {
        self.schedules.len()
    }

    /// Whether it has no schedules.
    pub fn is_empty(&self) -> bool {
        self.schedules.is_empty()
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "tuning {VERSION}")?;
        self.schedules.iter().try_for_each(|((target, key), (schedule, comment))| {
            writeln!(f, "{target} {key:016x} {schedule}{}{comment}", if comment.is_empty() { "" } else { "  # " })
        })
    }
}
