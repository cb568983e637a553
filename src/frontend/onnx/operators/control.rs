//! Branches and loops. Each is traced in its place where it is decided and short, and otherwise run step by step.

use super::Run::{Control, Many, Scan, Zip};
use super::recurrent::row;
use super::{ANY, Call, Operator, op};
use crate::error::{Result, bail, ensure};
use crate::frontend::onnx::graph::{Graph, Node, axis_among};
use crate::frontend::onnx::plan::Frame;
use crate::frontend::onnx::trace::{Entry, Stop, Typed};
use crate::frontend::onnx::{Array, Session, Value};
use crate::frontend::{HostTensor, Tensor};
use crate::uop::DType;

const SCANS: &str =
    "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions";

pub(super) static OPERATORS: &[Operator] = &[
    op("If", 1, "else_branch then_branch", Control(trace_branch, run_branch)),
    op("Loop", ANY, "body", Control(trace_loop, run_loop)),
    op("Scan", ANY, SCANS, Scan),
];

/// What comes before a scan's loop, what picks a step's rows in it, and what comes after it.
pub(in crate::frontend::onnx) static SCAN: [Operator; 3] =
    [op("Scan", ANY, "", Many(start_scan)), op("Scan", 2, "", Zip(row)), op("Scan", ANY, "", Many(finish_scan))];

/// A loop is unrolled up to this many steps, and until the part has this many nodes.
const MOST_STEPS: i64 = 8;
const MOST_NODES: usize = 1 << 16;

fn branch(node: &Node, is_true: bool) -> Result<&Graph> {
    node.graph(if is_true { "then_branch" } else { "else_branch" })
}

fn trace_branch<'b>(call: &Call<'_, 'b>) -> Result<Vec<Entry<'b>>> {
    call.tracer.inline(branch(call, call.fixed(0)? != 0)?, Vec::new())
}

fn run_branch(session: &mut Session, node: &Node, inputs: Vec<Value>, frame: &Frame) -> Result<Vec<Value>> {
    let Some(test) = inputs.first() else { bail!(Invalid, "input 0 is missing") };
    session.call(branch(node, test.tensor()?.number()? != 0)?, Vec::new(), frame)
}

/// A loop's body, and how many values it carries.
fn body(node: &Node) -> Result<(&Graph, usize)> {
    let (body, carried) = (node.graph("body")?, node.inputs.len().saturating_sub(2));
    ensure!(body.outputs.len() > carried, Invalid, "its body has too few outputs");
    Ok((body, carried))
}

fn trace_loop<'b>(call: &Call<'_, 'b>) -> Result<Vec<Entry<'b>>> {
    let ((body, carried), on_host) = (body(call)?, || call.tracer.stop(Stop::Host));
    let is_tested = call.has(1);
    let count = if is_tested && call.fixed(1)? == 0 {
        Some(0)
    } else if call.has(0) {
        call.number(0)?.cast(DType::INDEX).folded().known()
    } else {
        None
    };
    let count = count.filter(|&count| count <= MOST_STEPS).ok_or_else(on_host)?;
    let mut state: Vec<Entry<'b>> = call
        .inputs
        .iter()
        .skip(2)
        .map(|input| input.clone().unwrap_or(Entry { value: Value::Absent, is_known: true }))
        .collect();
    let mut stacks: Vec<Vec<Typed<'b>>> = vec![Vec::new(); body.outputs.len() - 1 - carried];
    // With no steps, one is traced all the same, for the shapes of the stacks.
    for step in 0..if stacks.is_empty() { count } else { count.max(1) } {
        if call.tracer.traced.get() > MOST_NODES && count > 0 {
            return Err(on_host());
        }
        let known = [call.builder.full(DType::I64, (), step), call.builder.full(DType::BOOL, (), true)];
        let arguments =
            known.into_iter().map(|tensor| Entry { value: tensor.into(), is_known: true }).chain(state.iter().cloned());
        let checks = call.tracer.faults.borrow().len();
        let results = call.tracer.inline(body, arguments.collect())?;
        for (stack, result) in stacks.iter_mut().zip(&results[1 + carried..]) {
            stack.push(*result.value.tensor()?);
        }
        if count <= 0 {
            call.tracer.faults.borrow_mut().truncate(checks);
            break;
        }
        state = results[1..=carried].to_vec();
        if is_tested && step + 1 < count {
            let test = Some(&results[0])
                .filter(|test| test.is_known)
                .and_then(|test| call.tracer.known(test.value.tensor().ok()?.tensor));
            if !test.ok_or_else(on_host)?.into_iter().all(|goes_on| goes_on.holds()) {
                break;
            }
        }
    }
    let stacked = stacks.into_iter().map(|stack| {
        let all = call.builder.stack(&stack.iter().map(|row| row.tensor).collect::<Vec<_>>(), 0);
        Entry {
            value: Value::Tensor(Typed::of(if count > 0 { all } else { all.slice(0, 0, 0) }, stack[0].element())),
            is_known: false,
        }
    });
    Ok(state.into_iter().chain(stacked).collect())
}

fn run_loop(session: &mut Session, node: &Node, mut inputs: Vec<Value>, frame: &Frame) -> Result<Vec<Value>> {
    let (body, carried) = body(node)?;
    inputs.resize(carried + 2, Value::Absent);
    let stated = |value: &Value| value.members().first().map(Array::number).transpose();
    let (count, test, mut state) = (stated(&inputs[0])?, stated(&inputs[1])?, inputs.split_off(2));
    let mut stacks: Vec<Stack> = (1 + carried..body.outputs.len()).map(|_| Stack::default()).collect();
    let (goes_on, mut step) = (Value::from(Array::new(&[], &[true])?), 0);
    while step < count.unwrap_or(i64::MAX) && test != Some(0) {
        let arguments = [Array::new(&[], &[step])?.into(), goes_on.clone()].into_iter().chain(state).collect();
        let mut results = session.call(body, arguments, frame)?;
        for (stack, row) in stacks.iter_mut().zip(results.split_off(1 + carried)) {
            stack.push(row.tensor()?)?;
        }
        (state, step) = (results.split_off(1), step + 1);
        if test.is_some() && results[0].tensor()?.number()? == 0 {
            break;
        }
    }
    state.into_iter().map(Ok).chain(stacks.into_iter().map(|stack| stack.finish(step as u64))).collect()
}

/// The rows of a loop's output so far, on the host.
#[derive(Default)]
struct Stack {
    first: Option<Array>,
    bytes: Vec<u8>,
}

impl Stack {
    fn push(&mut self, row: &Array) -> Result<()> {
        let (first, bytes) = (self.first.get_or_insert_with(|| row.clone()), row.to_host()?.bytes());
        ensure!(
            (first.dtype(), first.shape()) == (row.dtype(), row.shape()),
            Invalid,
            "one step gives {first:?}, and another {row:?}"
        );
        ensure!(
            self.bytes.try_reserve(bytes.len()).is_ok(),
            OutOfMemory,
            "out of memory: cannot keep another step's {row:?}"
        );
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    fn finish(self, rows: u64) -> Result<Value> {
        let Some(first) = self.first else {
            bail!(Unsupported, "it has no steps, and the shape of a step's result depends on data")
        };
        Ok(Array::on_host(
            first.element,
            HostTensor::new(first.dtype(), &[&[rows], first.shape()].concat(), self.bytes)?.into(),
        )
        .into())
    }
}

/// Each input's axis and direction, as the attributes of one side say.
fn scanned<'b>(
    call: &Call<'_, 'b>,
    side: &str,
    change: fn(Tensor<'b>, isize, bool) -> Tensor<'b>,
) -> Result<Vec<Tensor<'b>>> {
    let setting = |name: &str, at: usize| {
        Ok(call.given_ints(&format!("scan_{side}_{name}"))?.and_then(|all| all.get(at).copied()).unwrap_or(0))
    };
    let one = |at: usize| {
        let (x, axis, direction): (_, Result<i64>, Result<i64>) =
            (call.input(at)?, setting("axes", at), setting("directions", at));
        Ok(change(x, axis_among(axis?, x.rank())?, direction? != 0))
    };
    (0..call.inputs.len()).map(one).collect()
}

fn start_scan<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    let all =
        scanned(call, "input", |x, axis, is_backward| if is_backward { x.flip(axis) } else { x }.move_axis(axis, 0))?;
    let count = all[0].size(0);
    Ok([call.builder.full(DType::I64, (), count)]
        .into_iter()
        .chain(all.into_iter().map(|x| x.fitted(0, count)))
        .collect())
}

fn finish_scan<'b>(call: &Call<'_, 'b>) -> Result<Vec<Tensor<'b>>> {
    scanned(call, "output", |x, axis, is_backward| if is_backward { x.flip(0) } else { x }.move_axis(0, axis))
}
