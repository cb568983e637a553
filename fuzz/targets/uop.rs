//! Any text is refused or read, and what is read prints to text that reads as the same node.
#![no_main]

use uopc::uop::{Graph, Program};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = Program::parse("fuzz", text);
    if let Ok((mut graph, root)) = Graph::parse("fuzz", text) {
        let printed = graph.display(root).to_string();
        assert_eq!(graph.read("printed", &printed), Ok(root), "{printed}");
        graph.brief(root).to_string();
    }
});
