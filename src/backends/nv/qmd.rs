//! A launch's descriptor (QMD, version 3.0) and its first constant buffer, as words.

use super::classes::*;
use super::cubin::{ARGUMENTS_START, BANKS, STACK_TOP};
use super::rules::{length, prepared};
use crate::backends::cuda::needs_of;
use crate::error::{Error, ErrorKind};
use crate::uop::{Arg, Command, DType, Graph, Id, LaunchNeeds, Op};

const WORDS: usize = 64;
const MOST_GROUPS: [i128; 3] = [i32::MAX as i128, 65535, 65535];
const MOST_ITEMS: [i128; 3] = [1024, 1024, 64];

/// Words whose fields are partly constants and partly values.
struct Fields<'a> {
    graph: &'a mut Graph,
    words: [(u32, Option<Id>); WORDS],
}

impl Fields<'_> {
    fn fix(&mut self, field: Field, value: u32) {
        self.words[field.1 as usize / 32].0 |= value << (field.1 % 32);
    }

    /// The value must fit.
    fn set(&mut self, field: Field, value: Id) {
        let graph = &mut *self.graph;
        if let Some(known) = graph.bounds(value).value() {
            return self.fix(field, known as u32 & (u32::MAX >> (32 - field.width())));
        }
        let (narrow, word) = (graph.cast(value, DType::U32), &mut self.words[field.1 as usize / 32].1);
        let placed = if field.1.is_multiple_of(32) { narrow } else { graph.apply_int(Op::Shl, narrow, field.1 % 32) };
        *word = Some(word.map_or(placed, |others| graph.apply(Op::Or, &[others, placed])));
    }

    fn set_address(&mut self, [lower, upper]: [Field; 2], address: Id) {
        let high = self.graph.apply_int(Op::Shr, address, 32);
        self.set(lower, address);
        self.set(upper, high);
    }

    /// `rows` is its size in units of 16 bytes.
    fn set_constant_buffer(&mut self, bank: u32, address: Id, rows: Id) {
        let halves = [NVC6C0_QMDV03_00_CONSTANT_BUFFER_ADDR_LOWER, NVC6C0_QMDV03_00_CONSTANT_BUFFER_ADDR_UPPER];
        let is_valid = self.graph.apply_int(Op::Ne, rows, 0);
        self.set_address(halves.map(|half| half.nth(bank, 64)), address);
        self.set(NVC6C0_QMDV03_00_CONSTANT_BUFFER_SIZE_SHIFTED4.nth(bank, 64), rows);
        self.set(NVC6C0_QMDV03_00_CONSTANT_BUFFER_VALID.nth(bank, 1), is_valid);
        self.set(NVC6C0_QMDV03_00_CONSTANT_BUFFER_INVALIDATE.nth(bank, 64), is_valid);
    }

    fn finish(self) -> Id {
        let words = self.words.map(|(fixed, varying)| match varying {
            Some(varying) if fixed == 0 => varying,
            Some(varying) => self.graph.apply_int(Op::Or, varying, fixed),
            None => self.graph.int(DType::U32, fixed),
        });
        self.graph.command(Command::Words, &words)
    }
}

/// Kernels read their launch's sizes, the windows and their stack pointer ahead of their arguments.
fn first_constant_buffer(graph: &mut Graph, queue: Id, sizes: [&[Id]; 2], arguments: [Id; 2]) -> Id {
    let mut parts: Vec<Id> = sizes.concat().into_iter().map(|size| graph.cast(size, DType::U32)).collect();
    parts.extend(["shared_window", "local_window"].map(|name| graph.symbol(queue, name)));
    parts.push(graph.int(DType::U64, STACK_TOP));
    let (zero, filled) = (graph.int(DType::U64, 0), parts.iter().map(|&part| length(graph, part)).sum::<u64>());
    parts.extend((filled..ARGUMENTS_START).step_by(8).map(|_| zero));
    parts.extend(arguments);
    let count: usize = arguments.iter().map(|&list| graph.sources(list).len()).sum();
    parts.extend((count % 2 == 1).then_some(zero));
    graph.command(Command::Words, &parts)
}

/// The version of the kernel that suits the buffers' alignment.
fn version(graph: &mut Graph, [queue, kernel]: [Id; 2], needs: &LaunchNeeds, [buffers, variables]: [Id; 2]) -> Id {
    let regions = graph.sources(buffers).to_vec();
    let count = graph.int(DType::U64, (regions.len() + graph.sources(variables).len()) as u64);
    let aligned = needs.aligned.iter().filter_map(|&position| regions.get(position).copied());
    let all_bits = aligned.reduce(|all, region| graph.apply(Op::Or, &[all, region]));
    let low_bits = all_bits.map(|all| graph.apply_int(Op::And, all, 15)).unwrap_or_else(|| graph.int(DType::U64, 0));
    prepared(graph, queue, "version", &[queue, kernel, count, low_bits])
}

/// From a launch's queue, entry, buffers, variables, groups and items.
pub(super) fn qmd(graph: &mut Graph, nodes: &[Id]) -> Option<Id> {
    let (&[queue, kernel, buffers, variables], sizes) = nodes.split_first_chunk()?;
    let Arg::Code(code) = graph.arg(graph.sources(kernel)[1]).clone() else { return None };
    let (needs, mut sizes) = (needs_of(&code), sizes.to_vec());
    if needs.loops_over_groups {
        let (fits, most) = (graph.apply_int(Op::Lt, sizes[0], MOST_GROUPS[0]), graph.index(MOST_GROUPS[0] as i64));
        sizes[0] = graph.apply(Op::Where, &[fits, sizes[0], most]);
    }
    let limits = sizes.iter().zip(MOST_GROUPS.iter().chain(&MOST_ITEMS)).skip(needs.loops_over_groups.into());
    if let Some((_, most)) = limits.into_iter().find(|&(&size, &most)| graph.bounds(size).max() > most) {
        let cause = format!("a size of the launches of kernel {:?} may be past its limit of {most}", code.name);
        let error = Error::new(ErrorKind::Limit, cause).about(graph.fingerprint(graph.sources(kernel)[1]));
        return Some(graph.fail(error));
    }
    for size in &mut sizes {
        *size = if graph.bounds(*size).min() < 0 { graph.apply_int(Op::Max, *size, 0) } else { *size };
    }
    let (groups, items) = sizes.split_at(3);
    let constants = first_constant_buffer(graph, queue, [items, groups], [buffers, variables]);
    let rows = graph.int(DType::U64, length(graph, constants) / 16);
    let constants = graph.command(Command::Upload, &[queue, constants]);
    let version = version(graph, [queue, kernel], &needs, [buffers, variables]);

    let mut qmd = Fields { graph, words: [(0, None); WORDS] };
    for (field, value) in [
        (NVC6C0_QMDV03_00_QMD_MAJOR_VERSION, 3),
        (NVC6C0_QMDV03_00_QMD_GROUP_ID, 0x3f),
        (NVC6C0_QMDV03_00_API_VISIBLE_CALL_LIMIT, NVC6C0_QMDV03_00_API_VISIBLE_CALL_LIMIT_NO_CHECK),
        (NVC6C0_QMDV03_00_SM_GLOBAL_CACHING_ENABLE, 1),
        (NVC6C0_QMDV03_00_INVALIDATE_SHADER_DATA_CACHE, 1),
        (NVC6C0_QMDV03_00_INVALIDATE_TEXTURE_DATA_CACHE, 1),
        (NVC6C0_QMDV03_00_CWD_MEMBAR_TYPE, NVC6C0_QMDV03_00_CWD_MEMBAR_TYPE_L1_SYSMEMBAR),
    ] {
        qmd.fix(field, value);
    }
    for (field, value) in [
        (NVC6C0_QMDV03_00_CTA_RASTER_WIDTH, groups[0]),
        (NVC6C0_QMDV03_00_CTA_RASTER_HEIGHT, groups[1]),
        (NVC6C0_QMDV03_00_CTA_RASTER_DEPTH, groups[2]),
        (NVC6C0_QMDV03_00_CTA_THREAD_DIMENSION0, items[0]),
        (NVC6C0_QMDV03_00_CTA_THREAD_DIMENSION1, items[1]),
        (NVC6C0_QMDV03_00_CTA_THREAD_DIMENSION2, items[2]),
        (NVC6C0_QMDV03_00_SASS_VERSION, qmd.graph.symbol(queue, "sass_version")),
        (NVC6C0_QMDV03_00_MAX_SM_CONFIG_SHARED_MEM_SIZE, qmd.graph.symbol(queue, "most_shared_config")),
    ] {
        qmd.set(field, value);
    }
    qmd.set_constant_buffer(0, constants, rows);
    set_from_cubin(&mut qmd, queue, version);
    Some(qmd.finish())
}

/// Encoding needs no assembler, so what only the cubin knows is asked of the loaded kernel.
fn set_from_cubin(qmd: &mut Fields, queue: Id, version: Id) {
    let ask = |qmd: &mut Fields, name: &str| prepared(qmd.graph, queue, name, &[version]);
    let code = ask(qmd, "code_address");
    qmd.set_address([NVC6C0_QMDV03_00_PROGRAM_ADDRESS_LOWER, NVC6C0_QMDV03_00_PROGRAM_ADDRESS_UPPER], code);
    for (field, name) in [
        (NVC6C0_QMDV03_00_REGISTER_COUNT_V, "registers"),
        (NVC6C0_QMDV03_00_BARRIER_COUNT, "barriers"),
        (NVC6C0_QMDV03_00_SHADER_LOCAL_MEMORY_HIGH_SIZE, "local_bytes"),
        (NVC6C0_QMDV03_00_SHARED_MEMORY_SIZE, "shared_bytes"),
        (NVC6C0_QMDV03_00_MIN_SM_CONFIG_SHARED_MEM_SIZE, "least_shared_config"),
        (NVC6C0_QMDV03_00_TARGET_SM_CONFIG_SHARED_MEM_SIZE, "best_shared_config"),
    ] {
        let value = ask(qmd, name);
        qmd.set(field, value);
    }
    for bank in BANKS {
        let [address, rows] = ["address", "rows"].map(|part| ask(qmd, &format!("bank{bank}_{part}")));
        qmd.set_constant_buffer(bank, address, rows);
    }
}
