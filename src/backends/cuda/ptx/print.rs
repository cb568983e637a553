//! Lays a selected kernel out: its locals, its loops, and the producer warp's copy of those.

use std::fmt::Write;

use hashbrown::HashSet;

use super::registers::{Lanes, Operand, Registers, bits_type};
use crate::backends::cuda::target::Limits;
use crate::error::{Result, bail, ensure};
use crate::lower::Warps;
use crate::lower::analysis::kind;
use crate::lower::render::Kernel;
use crate::uop::{Arg, AxisKind, Graph, Id, IdMap, LaunchNeeds, NestStep, Op, Scalar, Space, StepKind, scalar};

const LENDING: [&str; 2] = ["  setmaxnreg.dec.sync.aligned.u32 40;\n", "  setmaxnreg.inc.sync.aligned.u32 232;\n"];

pub(super) struct Printer<'a> {
    pub kernel: &'a Kernel<'a>,
    pub graph: &'a Graph,
    pub out: Registers,
    /// The lanes of each step so far. Those of memory are its address, and those of registers their words.
    pub values: Vec<Lanes>,
    /// The low word of each range.
    pub counters: IdMap<Operand>,
    pub has_producer: bool,
    pub late: Vec<(Option<Id>, String)>,
    /// Room for the instruction that is being written.
    pub line: String,
    is_producer: bool,
    shared: IdMap<u64>,
    totals: IdMap<Lanes>,
    /// What closes each open loop, and whether the items share its points.
    loops: Vec<(String, bool)>,
    needs: &'a mut LaunchNeeds,
}

pub(super) fn module(kernel: &Kernel<'_>, limits: Limits, needs: &mut LaunchNeeds) -> Result<String> {
    let (graph, maps, (shared, locals)) = (kernel.graph, needs.tensor_maps.len(), kernel.shared_memory(1024));
    let (has_producer, most, mbarriers) = (maps > 0, limits.shared_bytes, locals.next_multiple_of(8));
    let bytes = if has_producer { mbarriers + 128 } else { locals };
    ensure!(bytes <= most, Unsupported, "its locals take {bytes} bytes, and the target has {most}");
    (needs.shared_bytes, needs.starts_early) = (bytes as u32, limits.architecture >= 90);
    // Registers change hands only between whole warp groups, and where an item's even share of 168 is too few.
    let lends = has_producer && kernel.items == 8 * Warps::ITEMS && kernel.register_bytes() > 4 * 144;
    let [lend, borrow] = if lends { LENDING } else { [""; 2] };
    needs.idle_warps = if lends { 3 } else { 0 };
    let items = kernel.items + u64::from(u32::from(has_producer) + needs.idle_warps) * Warps::ITEMS;
    let (out, values, counters, late, line, totals, loops, is_producer) = Default::default();
    let mut printer = Printer {
        kernel,
        graph,
        out,
        values,
        counters,
        has_producer,
        late,
        line,
        is_producer,
        shared,
        totals,
        loops,
        needs,
    };
    let waits =
        if limits.architecture >= 90 { "  griddepcontrol.wait;\n  griddepcontrol.launch_dependents;\n" } else { "" };
    if has_producer {
        let start = include_str!("producer.ptx").replace("{mbarriers}", &mbarriers.to_string()).replace("{lend}", lend);
        printer.out.text = start.replace("{warps}", &(kernel.items / Warps::ITEMS).to_string());
        // All of this runs while the kernel before ends.
        let prefetch = |at: usize| {
            format!("  {{ .reg .b64 map; mov.b64 map, map{at}; cvta.param.u64 map, map; prefetch.tensormap [map]; }}\n")
        };
        printer.out.text.extend((0..maps).map(prefetch).chain([waits.into()]));
        let has_part = |step: &NestStep| {
            graph.declared(step.node()).is_some_and(|op| op.is_generic() && op.spelling.contains('|'))
        };
        printer.run(true, &kernel.slice(has_part))?;
        printer.out.text.extend(["  ret;\nconsumers:\n", borrow]);
    }
    printer.out.text += waits;
    printer.run(false, &vec![true; kernel.nest.steps().len()])?;
    let body = &printer.out.text;
    let is_specific = lends || body.contains("wgmma.");
    let target = if limits.architecture < 90 { "sm_80" } else { ["sm_90", "sm_90a"][usize::from(is_specific)] };
    // Bytes of mixed signs and `mma.sync` on fp8 need the later version, and all else runs on older drivers too.
    let version =
        if [".s8.u8", ".u8.s8", ".col.f32.e"].iter().any(|types| body.contains(types)) { "8.4" } else { "8.1" };
    let mut text = format!(".version {version}\n.target {target}\n.address_size 64\n");
    text += if bytes > 0 { ".extern .shared .align 1024 .b8 locals[];\n" } else { "" };
    let numbers = |letter: char, count: usize| (0..count).map(move |at| format!(".param .u64 {letter}{at}"));
    let params = numbers('p', kernel.params.len()).chain(numbers('v', kernel.vars.len()));
    let params: Vec<String> = params.chain((0..maps).map(|at| format!(".param .align 64 .b8 map{at}[128]"))).collect();
    _ = writeln!(text, ".visible .entry {}({})\n.reqntid {items}", kernel.name, params.join(", "));
    let groups = if lends { Some(1) } else { printer.resident_groups(items, most / (bytes + 1024)) };
    text += &groups.map_or("{\n".into(), |groups| format!(".minnctapersm {groups}\n{{\n"));
    Ok([&text, &printer.out.declarations(), body, "  ret;\n}\n"].concat())
}

impl Printer<'_> {
    /// The groups that can share a multiprocessor, up to `most`, if one `wgmma` feeds another, as in attention. Then tiles
    /// are nearly all of the registers, and the few more that the assembler may take would leave room for one group less.
    fn resident_groups(&self, items: u64, most: u64) -> Option<u64> {
        // Each of a multiprocessor's four schedulers has this many for a lane of its warps.
        const REGISTERS: u64 = 512;
        let ops = || self.kernel.nest.steps().iter().filter_map(|step| self.graph.declared(step.node()));
        let is_chain = ["wgmma", "wgmma.fragments"].iter().all(|&name| ops().any(|op| &*op.name == name));
        is_chain.then_some(())?;
        let is_tile = |(step, _): &(&NestStep, &Lanes)| self.graph.op(step.node()) == Op::Tile;
        let tiles = self.kernel.nest.steps().iter().zip(&self.values).filter(is_tile);
        let words = tiles.flat_map(|(_, words)| words).collect::<HashSet<_>>().len() as u64;
        let warps = REGISTERS / (words + 16).next_multiple_of(8);
        let groups = (4 * warps * Warps::ITEMS / items).min(most);
        (words > 64 && groups > 1).then_some(groups)
    }

    fn run(&mut self, is_producer: bool, needed: &[bool]) -> Result<()> {
        (self.is_producer, self.values) = (is_producer, Vec::with_capacity(needed.len()));
        for ((step, &is_needed), repeated) in
            self.kernel.nest.steps().iter().zip(needed).zip(self.kernel.repeated_steps())
        {
            let lanes = match repeated.filter(|&first| needed[first]) {
                Some(first) => self.values[first].clone(),
                None if is_needed => self.step(step)?,
                None => Lanes::new(),
            };
            self.values.push(lanes);
        }
        self.flush();
        Ok(())
    }

    /// Writes the late stores.
    pub fn flush(&mut self) {
        self.out.text.extend(self.late.drain(..).map(|(_, text)| text));
    }

    fn step(&mut self, step: &NestStep) -> Result<Lanes> {
        let (graph, node, inputs, out) = (self.graph, step.node(), step.inputs(), &mut self.out);
        let (scalar, lanes) = (graph.dtype(node).scalar(), usize::from(graph.dtype(node).lanes()));
        let (input, one) = (|at: usize| &self.values[inputs[at] as usize], |operand| Lanes::from_elem(operand, 1));
        Ok(match (step.kind(), graph.op(node), graph.arg(node)) {
            (StepKind::Open, ..) => one(self.open(step)),
            (StepKind::Close, ..) => {
                self.flush();
                self.out.text += &self.loops.pop().unwrap_or_default().0;
                Lanes::new()
            }
            (StepKind::Start, _, &Arg::Fold(fold)) => {
                let identity = out.constant(scalar, scalar::identity(fold, scalar));
                let total: Lanes = (0..lanes).map(|_| out.copy(scalar, &[identity])).collect();
                self.totals.extend(self.kernel.total(node).map(|own| (own, total.clone())));
                total
            }
            (StepKind::Fold, ..) => {
                input(0).iter().zip(input(1)).for_each(|(&to, &from)| out.assign(bits_type(scalar), &[to], &[from]));
                Lanes::new()
            }
            (_, _, &Arg::Bits(bits)) => Lanes::from_elem(out.constant(scalar, bits), lanes),
            (_, Op::Var, _) => {
                let at = self.kernel.vars.iter().position(|&var| var == node).unwrap_or(0);
                one(out.set(scalar, "ld.param.u64", format_args!("[v{at}]")))
            }
            (_, Op::Param | Op::Local, _) => self.memory(node),
            (_, Op::Tile, Arg::Layout(layout)) if graph.space(node) == Some(Space::Registers) => {
                let (per_word, size) = (4 / scalar.bytes(), graph.size(graph.sources(node)[0]));
                let first = graph.const_bits(graph.sources(node)[2]).unwrap_or(0) as usize;
                let own = layout.sides()[1] << layout.bases().filter(|&base| u64::from(base) < size).count();
                input(0)[first / per_word..][..(own >> layout.columns.len()) as usize / per_word].into()
            }
            (_, Op::Tile | Op::TileBox, _) => Lanes::new(),
            (_, Op::Load | Op::Store, _) => self.move_registers(step),
            (_, Op::Splat, _) => Lanes::from_elem(input(0)[0], lanes),
            (_, Op::Iota, _) => {
                (0..lanes).map(|lane| Operand::Integer(scalar::wrap(scalar, lane as u64) as i64)).collect()
            }
            (_, Op::Concat, _) => (0..inputs.len()).flat_map(|at| input(at).clone()).collect(),
            (_, _, Arg::Lanes(picked)) => picked.iter().map(|&lane| input(0)[usize::from(lane)]).collect(),
            (_, Op::Bitcast, _) => {
                let words = out.pack(graph.dtype(graph.sources(node)[0]).scalar(), input(0));
                out.unpack(scalar, &words, lanes)
            }
            (_, Op::Custom, Arg::Custom(decl)) if decl.spelling.is_empty() && decl.is_generic() => {
                self.totals.get(&node).unwrap_or(input(0)).clone()
            }
            (_, Op::Custom, Arg::Custom(decl)) => self.instruction(node, inputs, &decl.spelling)?,
            (_, _, Arg::Custom(decl)) => self.statement(step, &decl.spelling)?,
            (_, op, _) => bail!(Unsupported, "cuda has no {op} on {scalar}"),
        })
    }

    fn statement(&mut self, step: &NestStep, spelling: &str) -> Result<Lanes> {
        let (graph, node, position) = (self.graph, step.node(), self.values.len());
        let mut own = spelling.split('|').nth(self.is_producer.into()).unwrap_or_default();
        if let Some((before, after)) = graph.enclosed(node).and_then(|_| own.split_once("{0}")) {
            own = if step.kind() == StepKind::Enter { before } else { after };
        }
        // Outside an item loop every item would do the same store.
        let stores = graph.accesses(node).first().is_some_and(|&(at, _)| graph.op(graph.sources(node)[at]).is_memory());
        let is_repeated = stores && self.kernel.items > 1 && self.loops.iter().all(|&(_, is_shared)| !is_shared);
        if !own.starts_with("late ") || is_repeated {
            self.flush();
        }
        if is_repeated {
            let item = self.out.set(Scalar::U32, "mov.u32", format_args!("%tid.x"));
            let is_other = self.out.set(Scalar::Bool, "setp.ne.u32", format_args!("{item}, 0"));
            _ = writeln!(self.out.text, "  @{is_other} bra stored{position};");
        }
        if !own.trim().is_empty() {
            self.instruction(node, step.inputs(), own)?;
        }
        if is_repeated {
            self.flush();
            _ = writeln!(self.out.text, "stored{position}:");
        }
        Ok(Lanes::new())
    }

    fn memory(&mut self, node: Id) -> Lanes {
        let (graph, out, position) = (self.graph, &mut self.out, self.values.len());
        let bytes = graph.size(node).max(1) * graph.dtype(node).bytes() as u64;
        let start = if let Some(slot) = self.kernel.params.iter().position(|&(param, _)| param == node) {
            let generic = out.set(Scalar::U64, "ld.param.u64", format_args!("[p{slot}]"));
            out.set(Scalar::U64, "cvta.to.global.u64", format_args!("{generic}"))
        } else if let Some(start) = self.shared.get(&node) {
            let first = out.set(Scalar::U32, "mov.u32", format_args!("locals"));
            out.set(Scalar::U32, "add.s32", format_args!("{first}, {start}"))
        } else if graph.space(node) == Some(Space::Registers) {
            return (0..bytes.div_ceil(4)).map(|_| out.fresh(Scalar::U32)).collect();
        } else {
            _ = writeln!(out.text, "  .local .align 16 .b8 stack{position}[{bytes}];");
            out.set(Scalar::U32, "mov.u32", format_args!("stack{position}"))
        };
        Lanes::from_elem(start, 1)
    }

    /// A load or a store of registers, which are held as words.
    fn move_registers(&mut self, step: &NestStep) -> Lanes {
        let (graph, sources, out) = (self.graph, self.graph.sources(step.node()), &mut self.out);
        let stored = step.inputs().get(2).map(|&value| &self.values[value as usize]);
        let moved = graph.dtype(*sources.get(2).unwrap_or(&step.node()));
        let (scalar, size) = (moved.scalar(), moved.scalar().bytes());
        let first = graph.const_bits(sources[1]).unwrap_or(0) as usize * size;
        let words = &self.values[step.inputs()[0] as usize][first / 4..(first + moved.bytes()).div_ceil(4)];
        let (own, mut lanes) =
            (first % 4 / size..(first % 4 + moved.bytes()) / size, stored.cloned().unwrap_or_default());
        if stored.is_none() || moved.bytes() < 4 * words.len() {
            let copies: Lanes = words.iter().map(|&word| out.copy(Scalar::U32, &[word])).collect();
            lanes = out.unpack(scalar, &copies, 4 * words.len() / size);
            let Some(stored) = stored else { return lanes[own].into() };
            lanes[own].copy_from_slice(stored);
        }
        words.iter().zip(out.pack(scalar, &lanes)).for_each(|(&word, value)| out.assign("b32", &[word], &[value]));
        Lanes::new()
    }

    fn open(&mut self, step: &NestStep) -> Operand {
        self.flush();
        let (range, out, items) = (step.node(), &mut self.out, i128::from(self.kernel.items));
        let (points, kind, label) = (self.kernel.points(range), kind(self.graph, range), out.text.len());
        let is_shared = kind == AxisKind::Item && self.loops.iter().all(|&(_, is_shared)| !is_shared);
        // The first point, the step, and the points up to which one pass is enough.
        let (first, stride, one_pass) = match kind {
            AxisKind::Thread => ("%ctaid.x", "%nctaid.x".into(), i32::MAX.into()),
            _ if is_shared => ("%tid.x", items.to_string(), items),
            _ => ("0", "1".into(), 1),
        };
        let (repeats, limit) = (points.max() > one_pass, self.values[step.inputs()[0] as usize][0]);
        let is_narrow =
            points.min() >= i32::MIN.into() && points.max() <= if repeats { 1 << 30 } else { i32::MAX.into() };
        let [mut counter, mut stride] =
            [first, &stride].map(|value| out.set(Scalar::U32, "mov.u32", format_args!("{value}")));
        let (suffix, limit) = match limit {
            Operand::Register(..) if is_narrow => ("s32", out.set(Scalar::U32, "cvt.u32.u64", format_args!("{limit}"))),
            _ if is_narrow => ("s32", limit),
            _ => {
                [counter, stride] =
                    [counter, stride].map(|word| out.set(Scalar::U64, "cvt.u64.u32", format_args!("{word}")));
                ("s64", limit)
            }
        };
        let (test, mut end) = (out.fresh(Scalar::Bool), String::new());
        if points.min() < if is_shared { items } else { 1 } {
            _ = writeln!(out.text, "  setp.ge.{suffix} {test}, {counter}, {limit};\n  @{test} bra after{label};");
            end = format!("after{label}:\n");
        }
        if repeats {
            let rest = self.kernel.nest.steps()[self.values.len()..].iter();
            let mut body = rest.take_while(|later| (later.kind(), later.node()) != (StepKind::Close, range));
            let hint = if body.any(|step| step.kind() == StepKind::Enter) { "  .pragma \"nounroll\";\n" } else { "" };
            _ = write!(out.text, "loop{label}:\n{hint}");
            let next = format!(
                "  add.{suffix} {counter}, {counter}, {stride};\n  setp.lt.{suffix} {test}, {counter}, {limit};\n"
            );
            end = format!("{next}  @{test} bra loop{label};\n{end}");
            self.needs.loops_over_groups |= kind == AxisKind::Thread;
        }
        self.loops.push((end, is_shared));
        self.counters.insert(
            range,
            if is_narrow { counter } else { out.set(Scalar::U32, "cvt.u32.u64", format_args!("{counter}")) },
        );
        if is_narrow { out.set(Scalar::I64, "cvt.s64.s32", format_args!("{counter}")) } else { counter }
    }
}
