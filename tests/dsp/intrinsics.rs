//! Each declared meaning against what QEMU does, and a user's own intrinsic.

use std::collections::BTreeMap;

use uopc::Device;
use uopc::uop::{Arg, AxisKind, BufferDecl, DType, Graph, Op, Program, Role};

use crate::support::Trial;
use crate::{agrees, uopc, with_tools};

const SAMPLES: u64 = 16;

pub fn all() -> Vec<Trial> {
    vec![
        with_tools("intrinsics::do_what_they_mean", do_what_they_mean),
        with_tools("intrinsics::a_users_own_goes_ahead_of_the_built_in_rules", a_users_own),
    ]
}

fn do_what_they_mean(device: Device) {
    let declared = device.target().unwrap().rules().flat_map(|(_, rules)| rules.declared_ops());
    let spelled: BTreeMap<_, _> = declared.filter(|op| !op.spelling.is_empty()).map(|op| (&op.name, op)).collect();
    assert!(spelled.len() > 20);
    let (mut graph, mut buffers, mut stores) = (Graph::new(), Vec::new(), Vec::new());
    let count = graph.index(SAMPLES as i64);
    let sample = graph.range(count, AxisKind::Loop);
    let mut place = |graph: &mut Graph, name: String, role, dtype: DType| {
        let (size, element) = (SAMPLES * u64::from(dtype.lanes()), dtype.with_lanes(1));
        buffers.push(graph.buffer(element, BufferDecl::new(name, role, &[size])));
        [graph.param(element, buffers.len() as u32 - 1, size), graph.apply_int(Op::Mul, sample, dtype.lanes())]
    };
    for (name, op) in spelled {
        let mut operands = Vec::new();
        for (position, &dtype) in op.operands.iter().enumerate() {
            let sources = place(&mut graph, format!("{name} {position}"), Role::Input, dtype);
            let loaded = graph.node(Op::Load, dtype, &sources, Arg::None);
            // Samples of every magnitude, so that some saturate and some do not.
            let by = graph.cast(sample, dtype);
            let by = graph.apply_int(Op::Mul, by, dtype.scalar().bits() / 16);
            let by = graph.splat(by, dtype.lanes());
            operands.push(if dtype.is_vector() { graph.apply(Op::Shr, &[loaded, by]) } else { loaded });
        }
        let value = graph.node(Op::Custom, op.result, &operands, Arg::Custom(op.clone()));
        let [param, index] = place(&mut graph, name.clone(), Role::Output, op.result);
        stores.push(graph.apply(Op::Store, &[param, index, value]));
    }
    let stores = graph.apply(Op::Group, &stores);
    let body = graph.end(stores, &[sample]);
    let kernel = graph.kernel("intrinsics", body);
    let call = graph.apply(Op::Call, &[&[kernel], &buffers[..]].concat());
    agrees(&device, &Program::new(graph, "intrinsics", &buffers, &[call]).unwrap());
}

fn a_users_own(_: Device) {
    let path = |name: &str| format!("{}/tests/dsp/{name}", env!("CARGO_MANIFEST_DIR"));
    let (program, rules) = (path("average.uop"), format!("vectorise={}", path("average.rules")));
    let with_rules = |words: &[&str]| {
        let (succeeded, text) =
            uopc(|command| command.args(words).args([&program, "-d", "dsp", "--trusted", "--rules", &rules]));
        assert!(succeeded, "{text}");
        text
    };
    let source = with_rules(&["lower", "--stage", "source"]);
    assert!(source.contains("V6_vavgub_128B") && !source.contains("vaddubh"), "{source}");
    with_rules(&["check", "--against", "interp"]);
    assert!(with_rules(&["bench", "--json"]).contains("\"instructions\":"));
}
