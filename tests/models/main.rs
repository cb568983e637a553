//! The backends that have models, each driving its model.

#[cfg(feature = "amd")]
mod amd;
mod common;
#[cfg(feature = "metal")]
mod metal;
#[cfg(feature = "nv")]
mod nv;
#[cfg(feature = "nv")]
mod nv_embedder;
#[path = "../support/mod.rs"]
mod support;

fn main() -> std::process::ExitCode {
    let mut trials: Vec<support::Trial> = Vec::new();
    #[cfg(feature = "nv")]
    trials.extend(nv::trials().into_iter().chain(nv_embedder::trials()));
    #[cfg(feature = "metal")]
    trials.extend(metal::trials());
    #[cfg(feature = "amd")]
    trials.extend(amd::trials());
    support::run(trials)
}
