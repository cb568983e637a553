//! Any text is refused or read, and a capture that is read survives printing and parsing.
#![no_main]

use uopc::frontend::Capture;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(capture) = Capture::parse("fuzz.json", text) {
        let (mut graph, root) = capture.into_program().into_parts();
        let printed = graph.display(root).to_string();
        assert_eq!(graph.read("printed", &printed), Ok(root), "{printed}");
    }
});
