//! A lowered program as text for people.

use std::fmt::Write;

use super::{Scheduled, Stage, Target};
use crate::error::Result;
use crate::uop::text::args::show;
use crate::uop::{Arg, Graph, Id, Nest, Op, Program, StepKind};

pub(super) fn listing(program: &Program, schedules: &[Scheduled], target: &Target, stage: Stage) -> Result<String> {
    let (graph, mut text) = (program.graph(), String::new());
    let callees = graph.postorder_where(program.root(), |id| {
        graph.dtype(id) == crate::uop::DType::VOID && !graph.op(id).is_statement()
    });
    match stage {
        Stage::Source => {
            let sources = callees
                .iter()
                .filter_map(|&id| if let Arg::Code(code) = graph.arg(id) { Some(&*code.source) } else { None });
            let shown = sources.map(|source| target.renderer().listing(source));
            return Ok(shown.collect::<Result<Vec<_>>>()?.join("\n"));
        }
        Stage::Linear => {
            return callees
                .into_iter()
                .filter(|&id| graph.op(id) == Op::Kernel)
                .map(|kernel| steps(graph, kernel))
                .collect();
        }
        Stage::Schedule => {
            for Scheduled { name, schedule, .. } in schedules {
                _ = writeln!(text, "# {name}: {schedule}");
            }
        }
        _ => {}
    }
    Ok(text + &program.to_string())
}

fn steps(graph: &Graph, kernel: Id) -> Result<String> {
    let mut text = format!("kernel {}\n", graph.name(kernel).unwrap_or_default());
    let mut depth = 1;
    for (position, step) in Nest::new(graph, kernel)?.steps().iter().enumerate() {
        let (node, inputs) =
            (step.node(), step.inputs().iter().map(|input| format!("%{input}")).collect::<Vec<_>>().join(", "));
        let (op, dtype, fold) = (graph.op(node), graph.dtype(node), graph.fold_op(node).unwrap_or(Op::Add));
        let line = match (step.kind(), graph.arg(node)) {
            (StepKind::Open, Arg::Axis { kind, .. }) => format!("{} %{position} in {inputs} {{", kind.name()),
            (StepKind::Close, _) => "}".into(),
            (StepKind::Start, _) => format!("%{position} = start<{dtype}, {fold}>"),
            (StepKind::Fold, _) => format!("fold<{fold}>({inputs})"),
            (StepKind::Enter, _) => format!("%{position} = enter {}", graph.name(node).unwrap_or(op.name())),
            (_, arg) if op.is_statement() || op == Op::Tile || op == Op::TileBox || graph.space(node).is_some() => {
                let head = show(arg, false).map(|arg| format!("<{arg}>")).unwrap_or_default();
                let result = if op.is_statement() { String::new() } else { format!("%{position}: {dtype} = ") };
                format!("{result}{}{head}({inputs})", graph.name(node).unwrap_or(op.name()))
            }
            (_, Arg::Memory { slot, size }) => format!("%{position} = {op}<{dtype}, slot {slot} size {size}>"),
            (_, Arg::Lanes(lanes)) => format!("%{position} = {op}<{dtype}, lanes {lanes:?}>({inputs})"),
            (_, Arg::Fold(fold)) => format!("%{position} = {op}<{dtype}, {fold}>({inputs})"),
            _ if inputs.is_empty() => format!("%{position}: {dtype} = {}", graph.brief(node)),
            _ => format!("%{position} = {}<{dtype}>({inputs})", graph.name(node).unwrap_or(op.name())),
        };
        depth -= usize::from(step.kind() == StepKind::Close);
        _ = writeln!(text, "{}{line}", "  ".repeat(depth));
        depth += usize::from(step.kind() == StepKind::Open);
    }
    Ok(text + "\n")
}
