//! Tuning files, and the search that writes them.

use std::time::Duration;

use uopc::backends::cpu;
use uopc::frontend::Inputs;
use uopc::lower::{self, Options, Tuning};
use uopc::{CompileOptions, Device};

use crate::harness::parse;
use crate::schedules::PRODUCT;

fn schedule_under(tuning: &str) -> String {
    let options = Options::default().with_tuning(Tuning::parse("test.tuning", tuning).unwrap());
    lower::schedules(&parse(PRODUCT), &cpu::variant("avx2").unwrap(), &options).unwrap()[0].schedule.to_string()
}

#[test]
fn a_file_of_version_one_is_still_followed() {
    let key = lower::schedules(&parse(PRODUCT), &cpu::target(), &Options::default()).unwrap()[0].key;
    assert_eq!(
        schedule_under(include_str!("version1.tuning")),
        "split r1 8 mask; vector r3; thread r0",
        "its key is {key:016x}"
    );
}

#[test]
fn a_schedule_for_another_target_or_one_that_does_not_fit_is_passed_over() {
    let (usual, text) = (schedule_under("tuning 1"), include_str!("version1.tuning"));
    assert_eq!(schedule_under(&text.replace("avx2", "neon")), usual);
    assert_eq!(schedule_under(&text.replace("vector r3", "vector r9")), usual);
}

#[test]
fn the_text_reads_back_however_it_is_saved() {
    let text = include_str!("version1.tuning");
    let tuning = Tuning::parse("test.tuning", text).unwrap();
    assert_eq!(tuning.to_string(), text);
    let from_windows = format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n").replace("; ", ";\t"));
    assert_eq!(Tuning::parse("test.tuning", &from_windows).unwrap(), tuning);
}

#[test]
fn a_bad_file_names_its_line() {
    for (text, cause) in [
        ("", "starts with `tuning 1`"),
        ("tuning 2\n", "version 1, not \"2\""),
        ("tuning 1\n\ncpu:avx2 zz vector r0", "test.tuning:3:10: a kernel's key"),
        ("tuning 1\ncpu:avx2 1f split r0", "test.tuning:2:13: \"split r0\" is not a schedule step"),
    ] {
        let error = Tuning::parse("test.tuning", text).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn the_search_tries_schedules_and_keeps_only_those_that_fit() {
    let (program, inputs, options) = (parse(PRODUCT), Inputs::default().with_random(0), CompileOptions::default());
    let search = |device| {
        uopc::tune(&program, &Device::open(device).unwrap(), &options, &inputs, Duration::from_secs(8), |_| {})
    };
    let tuned = search("cpu").unwrap();
    assert!(tuned.tried > 0 && tuned.improvements.len() == tuned.tuning.len());
    let kernels =
        lower::schedules(&program, &cpu::target(), &Options::default().with_tuning(tuned.tuning.clone())).unwrap();
    let followed =
        kernels.iter().filter(|kernel| tuned.tuning.get(cpu::target().name(), kernel.key) == Some(&kernel.schedule));
    assert_eq!(followed.count(), tuned.tuning.len());
    assert!(search("interp").unwrap_err().to_string().contains("without schedules"));
}
