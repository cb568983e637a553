//! Kernels that version 1 of saved executables and of `.uop` files holds say what they need in comments.

use std::borrow::Cow;

use crate::uop::{Code, LaunchNeeds, TensorMap};

/// What a kernel needs, wherever it says so.
pub(crate) fn needs_of(code: &Code) -> Cow<'_, LaunchNeeds> {
    needs_in_comments(&code.source).map_or(Cow::Borrowed(&code.needs), Cow::Owned)
}

/// What the comments of such a source say; `None` if it has none.
pub(super) fn needs_in_comments(source: &str) -> Option<LaunchNeeds> {
    let (mut needs, notes) = (None, source.lines().map_while(|line| line.strip_prefix("// uopc: ")));
    for (word, rest) in notes.map(|note| note.split_once(' ').unwrap_or((note, ""))) {
        let (needs, numbers): (&mut LaunchNeeds, Vec<u64>) =
            (needs.get_or_insert_default(), rest.split(' ').filter_map(|number| number.parse().ok()).collect());
        match (word, &numbers[..]) {
            ("shared", &[bytes]) => needs.shared_bytes = bytes as u32,
            ("map", &[param, length, count, starts, pitch, lines]) => {
                needs.tensor_maps.push(TensorMap::new(param as usize, [length, count, starts], pitch, lines))
            }
            ("waits", _) => needs.starts_early = true,
            ("loops", _) => needs.loops_over_groups = true,
            ("aligned", _) => needs.aligned = numbers.iter().map(|&position| position as usize).collect(),
            _ => {}
        }
    }
    let unaligned = source.split_once("/* uopc: unaligned\n").and_then(|(_, rest)| rest.strip_suffix("*/\n"));
    needs.as_mut()?.unaligned = unaligned.unwrap_or_default().into();
    needs
}
