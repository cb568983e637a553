//! What an image needs of a card.

use uopc::frontend::SavedExecutable;
use uopc::{CompileOptions, Registry};

use crate::support::{Trial, tests};

pub fn trials() -> Vec<Trial> {
    tests![an_image_for_an_architecture_fits_every_later_card, an_image_for_hopper_says_so]
}

/// For each large product, what its saved file states, and the shared memory in that.
fn stated(device: &str) -> Vec<(String, u64)> {
    let state = |(_, program)| {
        let image = Registry::new().build(&program, device, &CompileOptions::default()).unwrap();
        let saved = SavedExecutable::from_bytes(&SavedExecutable::new(image).to_bytes()).unwrap();
        let text = saved.requirements()[device].to_owned();
        let shared = text.rsplit(", ").next().unwrap().split(' ').next().unwrap().parse().unwrap();
        (text, shared)
    };
    crate::large_kernels().into_iter().filter(|(name, _)| name.starts_with("fed_")).map(state).collect()
}

fn an_image_for_an_architecture_fits_every_later_card() {
    for architecture in ["sm_80", "sm_90"] {
        for (text, shared) in stated(&format!("cuda:{architecture}")) {
            assert!(text.starts_with(&format!("{architecture} or later, PTX 8.")), "{text}");
            assert!((1..=99 << 10).contains(&shared), "{text}");
        }
    }
}

fn an_image_for_hopper_says_so() {
    for (text, shared) in stated("cuda:sm_90a") {
        assert!(text.starts_with("sm_90a (no other architecture), PTX 8.") && shared > 99 << 10, "{text}");
    }
}
