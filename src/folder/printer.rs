//! Writes a selected kernel: one spelling for each step, with a register for each value.

use std::fmt::Write;
use std::sync::Arc;

use hashbrown::HashMap;

use super::manifest::Format;
use super::registers;
use super::renderer::InstructionSet;
use super::spelling::{Form, Piece, Spelling};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::lower::analysis::kind;
use crate::lower::render::Kernel;
use crate::uop::{Arg, AxisKind, DType, Id, IdMap, NestStep, Op, OpDecl, StepKind, scalar};

/// What a step is written as. Values are the steps that hold them.
struct Line<'a> {
    name: &'a str,
    spelling: Arc<Spelling>,
    operands: Vec<usize>,
    result: usize,
}

struct Printer<'a> {
    set: &'a InstructionSet,
    kernel: &'a Kernel<'a>,
    steps: &'a [NestStep],
    /// For each step so far, the one whose register has its value.
    holders: Vec<usize>,
    /// The step that starts the accumulator of each total.
    totals: IdMap<usize>,
    declared: HashMap<&'a OpDecl, Arc<Spelling>>,
    registers: Vec<usize>,
    register_count: usize,
    /// Where each local starts.
    offsets: IdMap<u64>,
    local_bytes: u64,
    text: String,
}

pub(super) fn print(set: &InstructionSet, kernel: &Kernel<'_>) -> Result<String> {
    let (holders, totals, declared, registers, offsets, text) = Default::default();
    let (steps, register_count, local_bytes) = (kernel.nest.steps(), 0, 0);
    let mut printer = Printer {
        set,
        kernel,
        steps,
        holders,
        totals,
        declared,
        registers,
        register_count,
        offsets,
        local_bytes,
        text,
    };
    let mut lines = (0..steps.len()).map(|position| printer.line(position)).collect::<Result<Vec<_>>>()?;
    printer.allocate(&mut lines)?;
    let edge = |name| Some(Line { name, spelling: set.built_in.get(name)?.clone(), operands: Vec::new(), result: 0 });
    let mut depth = usize::from(set.built_in.contains_key("begin"));
    if set.format != Format::Text {
        _ = writeln!(printer.text, "# {}", kernel.name);
    }
    edge("begin").map_or(Ok(()), |line| printer.write(&line, false, 0))?;
    for (line, step) in lines.iter().zip(steps).filter_map(|(line, step)| Some((line.as_ref()?, step))) {
        depth -= usize::from(line.name == "end");
        printer.write(line, step.kind() == StepKind::Enter, depth).map_err(|error| set.blame(line.name, error))?;
        depth += usize::from(line.name == "loop");
    }
    edge("finish").map_or(Ok(()), |line| printer.write(&line, false, 0))?;
    Ok(printer.text)
}

impl<'a> Printer<'a> {
    /// `None` for a step that writes nothing.
    fn line(&mut self, position: usize) -> Result<Option<Line<'a>>> {
        let (graph, step, set) = (self.kernel.graph, &self.steps[position], self.set);
        let (node, mut result) = (step.node(), position);
        self.holders.push(position);
        let mut operands: Vec<usize> = step.inputs().iter().map(|&input| self.holders[input as usize]).collect();
        let is_thread = kind(graph, node) == AxisKind::Thread && set.built_in.contains_key("thread");
        let name = match (step.kind(), graph.op(node)) {
            (StepKind::Open, _) if is_thread => "thread",
            (StepKind::Close, _) if is_thread => return Ok(None),
            (StepKind::Open, _) => "loop",
            (StepKind::Close, _) => {
                result = operands[0];
                operands = vec![self.holders[self.steps[result].inputs()[0] as usize]];
                "end"
            }
            (StepKind::Start, _) => {
                self.totals.extend(self.kernel.total(node).map(|total| (total, position)));
                "const"
            }
            (StepKind::Fold, _) => {
                result = operands.remove(0);
                "move"
            }
            // There is one item, and a hint may be dropped.
            (_, Op::Barrier) => return Ok(None),
            (_, Op::Prefetch) => return Ok(self.alias(operands[0])),
            (_, Op::Custom) if self.totals.contains_key(&node) => return Ok(self.alias(self.totals[&node])),
            (_, Op::Custom) if graph.declared(node).is_some_and(|op| op.name == "fold" && !op.has_spelling()) => {
                return Ok(self.alias(operands[0]));
            }
            (_, Op::Load) if graph.gate(node).is_some() => "gated_load",
            (_, Op::Store) if graph.gate(node).is_some() => "gated_store",
            (_, op) => graph.declared(node).map_or(op.name(), |op| &op.name),
        };
        let spelling = match graph.declared(node) {
            Some(op) => self.declared_spelling(op)?,
            None => set.built_in.get(name).cloned().ok_or_else(|| self.unspelled(name, node))?,
        };
        if graph.op(node) == Op::Local && !self.offsets.contains_key(&node) {
            let start = self.local_bytes.next_multiple_of(set.local_alignment);
            self.offsets.insert(node, start);
            self.local_bytes = start + self.bytes(node);
        }
        Ok(match spelling.alias().filter(|_| step.kind() == StepKind::Compute) {
            Some(operand) => self.alias(operands[operand]),
            None => Some(Line { name, spelling, operands, result }),
        })
    }

    fn alias(&mut self, holder: usize) -> Option<Line<'a>> {
        *self.holders.last_mut()? = holder;
        None
    }

    fn declared_spelling(&mut self, op: &'a OpDecl) -> Result<Arc<Spelling>> {
        if !self.declared.contains_key(op) {
            let spelling = self.set.spelling_of(op).map_err(|error| self.set.blame(&op.name, error))?;
            self.declared.insert(op, spelling.into());
        }
        Ok(self.declared[op].clone())
    }

    fn unspelled(&self, name: &str, node: Id) -> Error {
        let graph = self.kernel.graph;
        let dtype = graph.sources(node).last().filter(|_| graph.op(node).is_comparison()).map_or(node, |&last| last);
        let on = Some(graph.dtype(dtype)).filter(|&dtype| dtype != DType::VOID).map(|dtype| format!(" on {dtype}"));
        let cause = format!("no rule selects `{name}`{}, and `[spellings]` does not have it", on.unwrap_or_default());
        Error::new(ErrorKind::Unsupported, format!("{}: {cause}", self.set.name))
    }

    fn bytes(&self, memory: Id) -> u64 {
        self.kernel.graph.size(memory) * self.kernel.graph.dtype(memory).bytes() as u64
    }

    /// Gives out registers, and drops the constants that are only ever immediates.
    fn allocate(&mut self, lines: &mut [Option<Line>]) -> Result<()> {
        let (graph, mut is_used) = (self.kernel.graph, vec![false; lines.len()]);
        let used = |(position, line): (usize, &Option<Line>)| {
            let Some(Line { spelling, operands, result, .. }) = line else { return Vec::new() };
            let is_read = |&(at, _): &(usize, &usize)| spelling.mentions(Some(at), &[Form::Register]);
            let read = operands.iter().enumerate().filter(is_read).map(|(_, &value)| value);
            read.chain((*result != position).then_some(*result)).collect()
        };
        let uses: Vec<Vec<usize>> = lines.iter().enumerate().map(used).collect();
        uses.iter().flatten().for_each(|&value| is_used[value] = true);
        let mut defines = Vec::new();
        for (position, (line, step)) in lines.iter_mut().zip(self.steps).enumerate() {
            line.take_if(|_| graph.op(step.node()) == Op::Const && !is_used[position]);
            defines.push(
                line.as_ref().is_some_and(|line| line.result == position) && graph.dtype(step.node()) != DType::VOID,
            );
        }
        (self.registers, self.register_count) =
            registers::allocate(self.steps, &defines, &uses, self.set.registers.is_some());
        let (name, most, room) =
            (&self.set.name, self.set.registers.unwrap_or(usize::MAX), self.kernel.target.local_bytes());
        ensure!(
            self.register_count <= most,
            Unsupported,
            "it needs {} registers, and {name} has {most}",
            self.register_count
        );
        ensure!(
            self.local_bytes <= room,
            Unsupported,
            "its locals take {} bytes, and {name} has {room}",
            self.local_bytes
        );
        Ok(())
    }

    fn write(&mut self, line: &Line, is_opening: bool, depth: usize) -> Result<()> {
        let pieces = if is_opening { &line.spelling.opening } else { &line.spelling.pieces };
        let text = pieces.iter().map(|piece| self.piece(line, piece)).collect::<Result<String>>()?;
        let is_text = self.set.format == Format::Text;
        for part in
            text.split(|letter| letter == '\n' || (letter == ';' && !is_text)).filter(|part| !part.trim().is_empty())
        {
            _ = match is_text {
                true => writeln!(self.text, "{}{}", "  ".repeat(depth), part.trim_end()),
                false => writeln!(self.text, "{}  # {}", part.trim(), line.name.escape_debug()),
            };
        }
        Ok(())
    }

    fn piece(&self, line: &Line, piece: &Piece) -> Result<String> {
        let graph = self.kernel.graph;
        let (operand, form) = match piece {
            Piece::Text(text) => return Ok(text.clone()),
            Piece::Word(word) => return Ok(self.word(line, word)),
            &Piece::Value(operand, form) => (operand, form),
        };
        let holder = operand.map_or(line.result, |position| line.operands[position]);
        // An alias keeps its own dtype, so that is not always the holder's.
        let own = &self.steps[line.result];
        let is_plain = matches!(own.kind(), StepKind::Compute | StepKind::Enter);
        let step = operand.filter(|_| is_plain).map_or(holder, |position| own.inputs()[position] as usize);
        let node = self.steps[step].node();
        Ok(match form {
            Form::Register => self.registers[holder].to_string(),
            Form::Type => self.set.type_name(graph.dtype(node))?,
            Form::Bytes => graph.dtype(node).scalar().bytes().to_string(),
            Form::Lanes if graph.op(node).is_memory() => graph.size(node).to_string(),
            Form::Lanes => graph.dtype(node).lanes().to_string(),
            Form::Constant => match graph.const_bits(node) {
                Some(bits) => number(graph.dtype(node), bits),
                None => bail!(
                    Unsupported,
                    "operand {} must be a constant, and is `{}`",
                    operand.unwrap_or(0),
                    graph.brief(node)
                ),
            },
        })
    }

    fn word(&self, line: &Line, word: &str) -> String {
        let Kernel { graph, params, vars, name, .. } = self.kernel;
        let listed =
            |numbers: &mut dyn Iterator<Item = usize>| Vec::from_iter(numbers.map(|at| at.to_string())).join(", ");
        let node = || self.steps[line.result].node();
        let bits = || match graph.fold_op(node()) {
            Some(fold) => scalar::identity(fold, graph.dtype(node()).scalar()),
            None => graph.const_bits(node()).unwrap_or(0),
        };
        match word {
            "name" => name.to_string(),
            "params" => params.len().to_string(),
            "variables" => vars.len().to_string(),
            "registers" => self.register_count.to_string(),
            "local_bytes" => self.local_bytes.to_string(),
            "value" => number(graph.dtype(node()), bits()),
            "bits" => (bits() & u64::MAX >> (64 - 8 * graph.dtype(node()).scalar().bytes())).to_string(),
            "number" => {
                let mut arguments = params.iter().map(|(param, _)| param).chain(*vars);
                arguments.position(|&argument| argument == node()).unwrap_or(0).to_string()
            }
            "offset" => self.offsets[&node()].to_string(),
            "bytes" => self.bytes(node()).to_string(),
            "lanes" => match graph.arg(node()) {
                Arg::Lanes(lanes) => listed(&mut lanes.iter().map(|&lane| lane.into())),
                _ => String::new(),
            },
            "operands" => listed(&mut line.operands.iter().map(|&holder| self.registers[holder])),
            // Both halves of what encloses a statement have one label.
            _ if self.steps.get(line.result).is_some_and(|step| graph.enclosed(step.node()).is_some()) => {
                line.operands.first().unwrap_or(&line.result).to_string()
            }
            _ => line.result.to_string(),
        }
    }
}

/// An integer's value, or a float's bits.
fn number(dtype: DType, bits: u64) -> String {
    if dtype.is_float() { bits.to_string() } else { scalar::to_int(dtype.scalar(), bits).to_string() }
}
