//! A snapshot of each rule: its first firing on the expressions in `snapshots/dsp/inputs.txt`. They need no tools.

use std::collections::BTreeMap;

use uopc::rewrite::{Checker, Observer, Rule};
use uopc::testing::insta;
use uopc::uop::{Graph, Id, Program};
use uopc::{CompileOptions, Registry, Result};

use crate::support::{self, Trial};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/snapshots/dsp");
const NAMES: &str = "var n: i32; var byte: u8; var x: i32x128; var y: i32x64; var h: i16x128
    var u0: u8x128; var u1: u8x128; var u2: u8x128; var u3: u8x128
    var s0: i8x128; var s1: i8x128; var s2: i8x128; var s3: i8x128
    bytes = param<u8, slot 0 size 256>(); signed_bytes = param<i8, slot 1 size 4>()";

pub fn all() -> Vec<Trial> {
    support::tests![each_kernel_rule, each_queue_rule]
}

#[derive(Default)]
struct FirstFirings(BTreeMap<String, String>);

impl Observer for FirstFirings {
    fn fired(&mut self, rule: &Rule, graph: &Graph, before: Id, after: Id) -> Result<()> {
        // The declarations of variables and ops would bury the expression.
        let show = |id| {
            let text = graph.display(id).to_string();
            let declares = |line: &&str| ["var ", "op ", " ", "}"].iter().any(|start| line.starts_with(start));
            text.lines().filter(|line| !line.is_empty() && !declares(line)).collect::<Vec<_>>().join("\n")
        };
        self.0.entry(rule.name().into()).or_insert_with(|| format!("{}\n=>\n{}", show(before), show(after)));
        Ok(())
    }
}

fn pin(name: &str, text: &str) {
    insta::with_settings!({ snapshot_path => FOLDER, prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, text)
    });
}

fn each_kernel_rule() {
    let target = Registry::new().target("dsp").unwrap().unwrap();
    let (mut firings, mut checker) = (FirstFirings::default(), Checker::new());
    for input in include_str!("../../snapshots/dsp/inputs.txt").lines() {
        let (mut graph, mut root) = Graph::parse("inputs.txt", &format!("{NAMES}\n{input}")).unwrap();
        for (_, rules) in target.rules() {
            let mut observers: Vec<&mut dyn Observer> = vec![&mut firings, &mut checker];
            root = rules.bottom_up(&mut graph, root, &mut (), &mut observers).unwrap();
        }
    }
    let mut files: BTreeMap<String, String> = BTreeMap::new();
    for (stage, rules) in target.rules() {
        for name in rules.rules().map(Rule::name) {
            let firing = firings.0.get(name).unwrap_or_else(|| panic!("no input makes {name} fire"));
            *files.entry(format!("rules_at_{stage}")).or_default() += &format!("# {name}\n{firing}\n\n");
        }
    }
    files.iter().for_each(|(name, text)| pin(name, text));
}

/// The program has a command of every kind.
fn each_queue_rule() {
    let text = "
        var n in 0..=9
        input x: i32[4] on \"cpu\"
        output y: i32[4] on \"cpu\"
        state inside: i32[4]
        state kept: i32[4]
        kernel raise(to: i32[4]) { for i in 4 { to[i] = to[i] + cast<i32>(n) } }
        copy(inside, x)
        raise(inside)
        copy(kept, inside)
        copy(y, kept)";
    let mut options = CompileOptions::default();
    (options.profile, options.lower) = (true, options.lower.with_fuse(false));
    let encoding = Registry::new().encode(&Program::parse("commands", text).unwrap(), "dsp", &options).unwrap();
    pin("queue_rules", &encoding.replay.command_buffer().to_string());
}
