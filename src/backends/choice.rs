//! Which route device `cpu` takes, and what it needs of the others.

use std::sync::Arc;

use super::cpu::{Route, ThroughC};
use crate::error::Result;
use crate::exec::Kernel;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Rules,
    C,
    Llvm,
}

/// The best way that is there. With none it is C, whose error says what to install.
fn choose(is_present: impl Fn(Way) -> bool) -> Way {
    // The rules' code is as fast as a compiler's and far quicker to make.
    [Way::Rules, Way::C, Way::Llvm].into_iter().find(|&way| is_present(way)).unwrap_or(Way::C)
}

/// The route, if this host has what it needs.
fn present(way: Way) -> Option<Arc<dyn Route>> {
    let through_c = ThroughC { command: None };
    match way {
        Way::C if through_c.is_present() => Some(Arc::new(through_c)),
        #[cfg(feature = "x86")]
        Way::Rules if super::x86::X86::check_host().is_ok() => Some(Arc::new(super::x86::X86)),
        #[cfg(feature = "llvm")]
        Way::Llvm if super::llvm::ThroughLlvm::check_presence().is_ok() => Some(Arc::new(super::llvm::ThroughLlvm)),
        _ => None,
    }
}

/// The route of device `cpu`. A variant lowers the same on every host, so it is always C.
pub(super) fn best_route(variant: Option<&str>) -> Arc<dyn Route> {
    let best = variant.is_none().then(|| choose(|way| present(way).is_some()));
    best.and_then(present).unwrap_or_else(|| Arc::new(ThroughC { command: None }))
}

/// Links an object file, which is what `llvm` makes of a kernel, into this process.
///
/// # Safety
///
/// It is code for this processor.
#[allow(unsafe_code)]
#[cfg_attr(not(feature = "llvm"), allow(unused_variables))]
pub(super) unsafe fn link_object(name: &str, object: &[u8]) -> Result<Box<dyn Kernel>> {
    #[cfg(feature = "llvm")]
    // SAFETY: the caller vouches for it.
    let linked = super::llvm::ThroughLlvm::check_presence().map(|()| unsafe { super::llvm::link(name, object) });
    #[cfg(not(feature = "llvm"))]
    let linked = Err(crate::Error::new(crate::ErrorKind::Unsupported, "this uopc lacks the feature `llvm`"));
    linked.map_err(|error: crate::Error| error.context("it was built through LLVM, and needs that to be linked"))?
}

#[cfg(test)]
mod tests {
    use super::Way::{C, Llvm, Rules};
    use super::*;

    #[test]
    fn the_best_way_that_is_there_is_taken() {
        for (there, best) in [(&[Llvm, C, Rules][..], Rules), (&[Llvm, C], C), (&[Llvm], Llvm), (&[], C)] {
            assert_eq!(choose(|way| there.contains(&way)), best, "with {there:?}");
        }
    }

    #[test]
    fn llvm_is_not_opened_where_a_better_way_is_there() {
        choose(|way| {
            assert_ne!(way, Llvm);
            way == C
        });
    }

    #[test]
    fn a_variant_is_built_from_c_on_every_host() {
        for (name, width) in [("generic", 16), ("neon", 16), ("avx2", 32), ("avx512", 64)] {
            let route = best_route(Some(name));
            assert!(route.summary().starts_with("C and"));
            assert_eq!(route.target(Some(name)).unwrap().vector_bytes(), width);
        }
    }
}
