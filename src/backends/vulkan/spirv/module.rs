//! A module as text. Each instruction goes to its section, and what `names.txt` lists is declared where it is first used.

use std::collections::BTreeSet;

use hashbrown::{HashMap, HashSet};

use crate::backends::vulkan::limits::Limits;
use crate::uop::Scalar::{self, Bool, F16, F32, F64};

/// The name of a value, with its `%`.
pub(super) type Value = String;

/// Adds an instruction, and gives its result.
macro_rules! set {
    ($module:expr, $($text:tt)*) => {{
        let instruction = format!($($text)*);
        $module.set(&instruction)
    }};
}
pub(super) use set;

#[derive(Default)]
pub(super) struct Module {
    has_halves: bool,
    pub has_loops: bool,
    /// For each run of narrow lanes, the word that it was taken from.
    pub packed: HashMap<Vec<Value>, Value>,
    /// The block that is being written.
    pub block: Value,
    /// Capabilities, and then extensions.
    needs: BTreeSet<String>,
    /// Decorations, declarations, the names of global variables, the function's head and variables, and its body.
    sections: [String; 5],
    declared: HashSet<String>,
    count: u32,
}

impl Module {
    pub fn new(limits: &Limits) -> Self {
        let mut this = Self { has_halves: limits.has("halves"), ..Self::default() };
        this.lines(include_str!("start.spvasm"));
        this
    }

    pub fn fresh(&mut self) -> Value {
        self.count += 1;
        format!("%{}", self.count)
    }

    /// The type that holds a lane. What is narrower than a word is extended to one, apart from a half.
    pub fn kind(&self, scalar: Scalar) -> &'static str {
        let is_own = matches!(scalar, Bool | F32 | F64) || (scalar == F16 && self.has_halves);
        if is_own { scalar.name() } else { ["u32", "u64"][usize::from(scalar.bits() == 64)] }
    }

    pub fn constant(&self, scalar: Scalar, bits: u64) -> Value {
        match self.kind(scalar) {
            "bool" => format!("%{}", bits != 0),
            "u32" => format!("%u32_{}", bits as u32),
            "u64" => format!("%u64_{bits}"),
            "f64" => format!("%f64_{:#x}_{:#x}", bits >> 32, bits as u32),
            kind => format!("%{kind}_{bits:#x}"),
        }
    }

    fn declare(&mut self, name: &str) -> Option<()> {
        let (word, all) = name.split_at(name.find('_').map_or(name.len(), |at| at + 1));
        let text = include_str!("names.txt").lines().find_map(|line| line.strip_prefix(word)?.strip_prefix(' '))?;
        let (first, others) = all.split_once('_').unwrap_or_default();
        let text = text.replace("{0}", all).replace("{1}", first).replace("{2}", others);
        let (head, definition) = text.rsplit_once(';').unwrap_or(("", &text));
        self.lines(head);
        self.line(&format!("%{name} = {}", definition.trim()));
        Some(())
    }

    fn line(&mut self, line: &str) {
        for name in line.split(' ').filter_map(|token| token.strip_prefix('%')) {
            if name.starts_with(char::is_alphabetic) && !self.declared.contains(name) {
                self.declared.insert(name.into());
                self.declare(name);
            }
        }
        let (result, instruction) = line.split_once(" = ").unwrap_or(("", line));
        self.has_loops |= instruction.starts_with("OpLoopMerge");
        // Lowering has fused all that may be, so the driver must round each of these as it stands.
        if ["OpFAdd", "OpFSub", "OpFMul", "OpFDiv", "%glsl Fma"].iter().any(|op| instruction.contains(op)) {
            self.line(&format!("OpDecorate {result} NoContraction"));
        } else if instruction.starts_with("OpAtomic") && instruction.contains(" %u64 ") {
            self.line("OpCapability Int64Atomics");
        }
        let section = match instruction.split(' ').next().unwrap_or_default() {
            "OpCapability" | "OpExtension" => return self.needs.extend([line.into()]),
            "OpDecorate" | "OpMemberDecorate" => 0,
            "OpVariable" if !instruction.ends_with("Function") => {
                self.sections[2].extend([" ", result]);
                1
            }
            "OpVariable" | "OpFunction" => 3,
            "OpLabel" => 3 + usize::from(!std::mem::replace(&mut self.block, result.into()).is_empty()),
            op => [4, 1][usize::from(op.starts_with("OpType") || op.starts_with("OpConstant"))],
        };
        self.sections[section].extend([line, "\n"]);
    }

    /// Adds instructions, each on a line or before a `;`.
    pub fn lines(&mut self, lines: &str) {
        lines.split([';', '\n']).map(str::trim).filter(|line| !line.is_empty()).for_each(|line| self.line(line));
    }

    pub fn set(&mut self, instruction: &str) -> Value {
        let result = self.fresh();
        self.line(&format!("{result} = {instruction}"));
        result
    }

    /// Opens a block that runs only if the condition holds, and returns what closes it.
    pub fn open_if(&mut self, test: &str) -> String {
        if test == "%true" {
            return String::new();
        }
        let [then, end] = [self.fresh(), self.fresh()];
        self.lines(&format!("OpSelectionMerge {end} None; OpBranchConditional {test} {then} {end}; {then} = OpLabel"));
        format!("OpBranch {end}; {end} = OpLabel")
    }

    pub fn finish(mut self, name: &str, items: u64, limits: &Limits) -> String {
        let mut modes = format!("OpExecutionMode %main LocalSize {items} 1 1\n");
        let controls = ["DenormPreserve", "RoundingModeRTE", "SignedZeroInfNanPreserve"];
        for (feature, mode) in ["subnormals", "nearest", "specials"].into_iter().zip(controls) {
            // Halves are used only where they have all three.
            let has = |bits: &u32| self.declared.contains(&format!("f{bits}")) && (limits.has(feature) || *bits == 16);
            for bits in [16, 32, 64].into_iter().filter(has) {
                self.needs.insert(format!("OpCapability {mode}"));
                modes += &format!("OpExecutionMode %main {mode} {bits}\n");
            }
        }
        let (needs, [decorations, types, globals, head, body]) = (Vec::from_iter(self.needs).join("\n"), self.sections);
        format!(
            "{needs}\n%glsl = OpExtInstImport \"GLSL.std.450\"\nOpMemoryModel PhysicalStorageBuffer64 Vulkan\nOpEntryPoint \
             GLCompute %main \"{name}\"{globals}\n{modes}{decorations}\n{types}\n{head}{body}OpReturn\nOpFunctionEnd\n"
        )
    }
}
