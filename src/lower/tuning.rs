//! Schedules that were found by search, and their file.

use std::collections::BTreeMap;
use std::fmt;

use super::Schedule;
use crate::error::{Error, ErrorKind, Result};
use crate::uop::text::source::Source;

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

/// The first word, and the text from the second on.
fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_at(text.find(char::is_whitespace).unwrap_or(text.len()));
    (word, rest.trim_start())
}

impl Tuning {
    /// Reads the text of a tuning file.
    pub fn parse(file_name: &str, text: &str) -> Result<Self> {
        let source = Source::new(file_name, text)?;
        let refuse = |part: &str, cause: String| Err(source.blame(part, Error::new(ErrorKind::Parse, cause)));
        let lines = source.text.lines().map(|line| line.split_once('#').unwrap_or((line, "")));
        let mut lines = lines.map(|(line, comment)| (line.trim(), comment)).filter(|(line, _)| !line.is_empty());
        let header = lines.next().map_or(&source.text[..0], |(line, _)| line);
        match header.split_whitespace().collect::<Vec<_>>()[..] {
            ["tuning", version] if version.parse() == Ok(VERSION) => {}
            ["tuning", version] => {
                return refuse(
                    version,
                    format!("this release reads tuning files of version {VERSION}, not {version:?}"),
                );
            }
            _ => return refuse(header, format!("a tuning file starts with `tuning {VERSION}`")),
        }
        let mut tuning = Self::default();
        for (line, comment) in lines {
            let (target, rest) = first_word(line);
            let (key, steps) = first_word(rest);
            let Ok(key) = u64::from_str_radix(key, 16) else {
                return refuse(key, "a kernel's key in hexadecimal must follow the target".into());
            };
            let wrong_step = || steps.split(';').map(str::trim).find(|step| step.parse::<Schedule>().is_err());
            let schedule = steps.parse().map_err(|error| source.blame(wrong_step().unwrap_or(steps), error))?;
            tuning.insert(target, key, schedule, comment);
        }
        Ok(tuning)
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
