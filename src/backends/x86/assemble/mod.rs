//! From assembly with any number of registers to machine code.

mod encode;
mod flow;
mod forms;
mod instruction;
mod interleave;
mod parse;

use std::fmt::Write;

use iced_x86::{Formatter, IntelFormatter};
use regalloc2::{MachineEnv, PReg, PRegSet, RegClass, RegallocOptions};

use self::encode::Encoded;
use self::flow::Flow;
use super::isa::Isa;
use crate::error::{Error, ErrorKind, Result, ensure};

/// The machine code, for a processor that has this set.
pub(super) fn binary(source: &str, most: Isa) -> Result<Vec<u8>> {
    let Encoded { bytes, isa, .. } = assemble(source)?;
    ensure!(isa <= most, Unsupported, "the code is for {}, and the processor has only {}", isa.name(), most.name());
    Ok(bytes)
}

/// The instructions as the processor gets them, each with its offset.
pub(super) fn listing(source: &str) -> Result<String> {
    let (encoded, mut formatter) = (assemble(source)?, IntelFormatter::new());
    let options = formatter.options_mut();
    options.set_space_after_operand_separator(true);
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    let mut text: String =
        source.lines().take_while(|line| line.starts_with(';')).flat_map(|line| [line, "\n"]).collect();
    for (at, bytes) in encoded.data() {
        _ = writeln!(text, "{at:5x}  db {}", bytes.iter().copied().fold(String::new(), super::write::with_hex));
    }
    for instruction in &encoded.instructions {
        _ = write!(text, "{:5x}  ", instruction.ip());
        formatter.format(instruction, &mut text);
        text.push('\n');
    }
    Ok(text)
}

fn fault(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::Compile, cause)
}

fn assemble(source: &str) -> Result<Encoded> {
    let listed = parse::parse(source)?;
    let (flow, registers) = (Flow::new(&listed)?, registers(listed.isa));
    let options = RegallocOptions { validate_ssa: true, ..RegallocOptions::default() };
    let allocated =
        regalloc2::run(&flow, &registers, &options).map_err(|error| fault(format!("no registers fit: {error}")))?;
    if cfg!(debug_assertions) {
        let mut checker = regalloc2::checker::Checker::new(&flow, &registers);
        checker.prepare(&allocated);
        checker.run().map_err(|errors| fault(format!("the registers are wrong: {errors:?}")))?;
    }
    encode::encode(&listed, &flow, &allocated)
}

/// The general registers that a function must restore, by their numbers.
const SAVED: [usize; 6] = [3, 5, 12, 13, 14, 15];

/// The allocator has three classes, and no other use for this one.
const MASKS: RegClass = RegClass::Float;

/// `k0` masks nothing, and `k7` is left for gathers, which use their mask up.
fn registers(isa: Isa) -> MachineEnv {
    let general = |numbers: &[usize]| numbers.iter().map(|&number| PReg::new(number, RegClass::Int)).collect();
    let vectors = (0..if isa.has_evex() { 32 } else { 16 }).map(|number| PReg::new(number, RegClass::Vector)).collect();
    let masks = (1..7).map(|number| PReg::new(number, MASKS)).collect();
    MachineEnv {
        preferred_regs_by_class: [general(&[0, 1, 2, 6, 7, 8, 9, 10, 11]), masks, vectors],
        non_preferred_regs_by_class: [general(&SAVED), PRegSet::empty(), PRegSet::empty()],
        scratch_by_class: [None; 3],
        fixed_stack_slots: Vec::new(),
    }
}
