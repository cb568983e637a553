//! What a crash, a hang and a missing tool look like.

use crate::support::Trial;
use crate::{uopc, with_tools};

fn error_of(body: &str, variable: &str, value: &str) -> String {
    let file = tempfile::Builder::new().suffix(".uop").tempfile().unwrap();
    let source = format!("void broken(void) {{ {body} }}");
    let text = format!("output y: i32[1]\ncall(code<entry \"broken\" [write] {source:?}>(1, 1, 1, 1, 1, 1), y)");
    std::fs::write(&file, text).unwrap();
    let (succeeded, text) = uopc(|command| {
        command.args(["run", "--trusted", "--no-cache", "-d", "dsp"]).arg(file.path()).env(variable, value)
    });
    assert!(!succeeded, "{text}");
    text
}

pub fn all() -> Vec<Trial> {
    let cases = [
        ("crash", "*(volatile int *)8 = 1;", "UOPC_HEXAGON_SECONDS", "60", "crashed in kernel \"broken\""),
        ("hang", "for (;;) __asm__ volatile(\"\");", "UOPC_HEXAGON_SECONDS", "0.5", "the emulator timed out"),
        ("bad_source", "return }", "UOPC_HEXAGON_SECONDS", "60", "error: expected"),
        ("missing_emulator", "", "UOPC_HEXAGON_QEMU", "/missing/qemu", "cannot run \"/missing/qemu\""),
    ];
    let trial =
        |(name, body, variable, value, wanted): (&str, &'static str, &'static str, &'static str, &'static str)| {
            with_tools(&format!("failures::{name}"), move |_| {
                let text = error_of(body, variable, value);
                assert!(text.contains(wanted), "{text}");
            })
        };
    cases.map(trial).into()
}
