//! The real drivers, on a machine with no card.

use std::path::Path;

use uopc::{Device, ErrorKind, Registry};

use crate::support::{Trial, test, test_with};

fn says(device: &'static str, library: Option<&str>, expected: &'static str) -> Trial {
    let name = format!("amd::absent::{device} says that there is no card");
    if Path::new("/dev/kfd").exists() {
        return Trial::ignorable_test(name, || Ok(libtest_mimic::Completion::ignored_with("there is a card")));
    }
    // SAFETY: the libraries of these names are AMD's runtimes.
    #[allow(unsafe_code)]
    let opened =
        library.map(|file| unsafe { libloading::Library::new(file) }.map_err(|_| format!("{file} is not installed")));
    // The runtimes are not made to be unloaded.
    test_with(name, opened.transpose().map(std::mem::forget), move |()| {
        let error = Device::open(device).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Device);
        assert!(error.to_string().contains(expected), "{error}");
    })
}

fn variants_are_checked() {
    let refusal = |device: &str| Registry::new().describe(device).unwrap_err().to_string();
    assert!(refusal("amd:gfx90a").contains("use device hsa or hip"));
    assert!(refusal("hip:sm_90").contains("neither a card's number nor an architecture"));
    assert!(Registry::new().describe("hsa:gfx90a").unwrap().summary.contains("gfx90a"));
}

pub fn trials() -> Vec<Trial> {
    vec![
        says("amd", None, "cannot open /dev/kfd"),
        says("hsa", Some("libhsa-runtime64.so.1"), "finds no AMD GPU that it can use: hsa_init: HSA_STATUS_ERROR"),
        says("hip", Some("libamdhip64.so"), "finds no AMD GPU that it can use: hipGetDeviceCount: hipErrorNoDevice"),
        test("amd::absent::variants_are_checked", variants_are_checked),
    ]
}
