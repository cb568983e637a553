//! A module as text. A type or a constant is declared where its name is first used.

use std::collections::BTreeSet;
use std::fmt::Write;

use hashbrown::HashSet;

use crate::backends::vulkan::limits::{Feature, Limits};
use crate::uop::Scalar;

/// The name of a value, with its `%`.
pub(super) type Value = String;

pub(super) const TRUE: &str = "%true";

/// Lowering has fused all that may be, so the driver must round each of these as it stands.
const ROUNDED: [&str; 5] = [" OpFAdd ", " OpFSub ", " OpFMul ", " OpFDiv ", " Fma "];

#[derive(Default)]
pub(super) struct Module {
    pub has_halves: bool,
    /// Capabilities, and then extensions.
    needs: BTreeSet<String>,
    decorations: String,
    declared: HashSet<String>,
    declarations: String,
    globals: Vec<Value>,
    variables: String,
    body: String,
    block: Value,
    count: u32,
}

impl Module {
    pub fn fresh(&mut self) -> Value {
        self.count += 1;
        format!("%{}", self.count)
    }

    /// The type that holds a lane. What is narrower than a word is extended to one, apart from a half.
    pub fn kind(&self, scalar: Scalar) -> &'static str {
        match scalar {
            Scalar::Bool | Scalar::F32 | Scalar::F64 => scalar.name(),
            Scalar::F16 if self.has_halves => "f16",
            _ => ["u32", "u64"][usize::from(scalar.bits() == 64)],
        }
    }

    pub fn constant(&self, scalar: Scalar, bits: u64) -> Value {
        match self.kind(scalar) {
            "bool" => format!("%{}", bits != 0),
            "u32" => format!("%u32_{}", bits as u32),
            "u64" => format!("%u64_{bits}"),
            kind => format!("%{kind}_{bits:#x}"),
        }
    }

    fn declare_names_in(&mut self, line: &str) {
        let names = line.split(' ').filter_map(|token| token.strip_prefix('%'));
        for name in names.filter(|name| name.starts_with(char::is_alphabetic)) {
            if self.declared.insert(name.into())
                && let Some(definition) = self.definition(name)
            {
                self.declare_names_in(&definition);
                _ = writeln!(self.declarations, "%{name} = {definition}");
            }
        }
    }

    /// docs/vulkan.md lists the names that need no declaration.
    fn definition(&mut self, name: &str) -> Option<String> {
        let capabilities: &[&str] = match name {
            "u8" => &["Int8", "StorageBuffer8BitAccess"],
            "u16" => &["Int16", "StorageBuffer16BitAccess"],
            "f16" => &["Float16"],
            "f64" => &["Float64"],
            _ => &[],
        };
        self.needs.extend(capabilities.iter().map(|capability| format!("OpCapability {capability}")));
        Some(match (name, name.split_once('_'), name.split_once('x')) {
            ("void", ..) => "OpTypeVoid".into(),
            ("bool", ..) => "OpTypeBool".into(),
            ("true", ..) => "OpConstantTrue %bool".into(),
            ("false", ..) => "OpConstantFalse %bool".into(),
            ("u8" | "u16" | "u32" | "u64", ..) => format!("OpTypeInt {} 0", &name[1..]),
            ("f16" | "f32" | "f64", ..) => format!("OpTypeFloat {}", &name[1..]),
            (_, Some((kind @ ("u32" | "u64"), number)), _) => format!("OpConstant %{kind} {number}"),
            (_, Some((kind @ ("f16" | "f32"), bits)), _) => format!("OpConstant %{kind} !{bits}"),
            (_, Some(("f64", bits)), _) => {
                let bits = u64::from_str_radix(bits.strip_prefix("0x")?, 16).ok()?;
                format!("OpConstant %f64 !{:#x} !{:#x}", bits as u32, bits >> 32)
            }
            (_, Some(("array", rest)), _) => {
                rest.split_once('_').map(|(count, element)| format!("OpTypeArray %{element} %u32_{count}"))?
            }
            (_, Some(("fixed", member)), _) => {
                let own = format!("OpMemberDecorate %{name} 0");
                _ = writeln!(self.decorations, "OpDecorate %{name} Block\n{own} Offset 0\n{own} NonWritable");
                format!("OpTypeStruct %{member}")
            }
            (_, Some(("Buffer", to)), _) => format!("OpTypePointer PhysicalStorageBuffer %{to}"),
            (_, Some((class @ ("Workgroup" | "Function" | "Input" | "PushConstant"), to)), _) => {
                format!("OpTypePointer {class} %{to}")
            }
            (_, None, Some((lane, count @ ("2" | "3" | "4")))) => format!("OpTypeVector %{lane} {count}"),
            _ => return None,
        })
    }

    /// Adds an instruction to the section that it belongs in.
    pub fn line(&mut self, line: &str) {
        self.declare_names_in(line);
        let first = line.split(' ').next().unwrap_or_default();
        if ROUNDED.iter().any(|op| line.contains(op)) {
            _ = writeln!(self.decorations, "OpDecorate {first} NoContraction");
        }
        match first {
            "OpCapability" | "OpExtension" => _ = self.needs.insert(line.into()),
            "OpDecorate" => self.decorations.extend([line, "\n"]),
            _ if line.ends_with(" OpLabel") => {
                self.block = first.into();
                self.body.extend([line, "\n"]);
            }
            _ => self.body.extend(["  ", line, "\n"]),
        }
    }

    pub fn lines(&mut self, lines: &str) {
        lines.split(';').map(str::trim).filter(|line| !line.is_empty()).for_each(|line| self.line(line));
    }

    /// The result of an instruction.
    pub fn set(&mut self, instruction: &str) -> Value {
        let result = self.fresh();
        self.line(&format!("{result} = {instruction}"));
        result
    }

    /// A variable of this storage class and type.
    pub fn variable(&mut self, class: &str, kind: &str) -> Value {
        let (name, definition) = (self.fresh(), format!("OpVariable %{class}_{kind} {class}"));
        self.declare_names_in(&definition);
        if class == "Function" {
            _ = writeln!(self.variables, "  {name} = {definition}");
        } else {
            _ = writeln!(self.declarations, "{name} = {definition}");
            self.globals.push(name.clone());
        }
        name
    }

    /// The block that is being written.
    pub fn block(&self) -> Value {
        Some(self.block.clone()).filter(|block| !block.is_empty()).unwrap_or_else(|| "%start".into())
    }

    /// Opens a block that runs only if the condition holds, and returns what closes it.
    pub fn open_if(&mut self, condition: &str) -> String {
        if condition == TRUE {
            return String::new();
        }
        let [then, after] = [self.fresh(), self.fresh()];
        self.lines(&format!(
            "OpSelectionMerge {after} None; OpBranchConditional {condition} {then} {after}; {then} = OpLabel"
        ));
        format!("OpBranch {after}; {after} = OpLabel")
    }

    pub fn finish(mut self, name: &str, items: u64, limits: &Limits) -> String {
        self.declare_names_in("%void");
        let mut modes = format!("OpExecutionMode %main LocalSize {items} 1 1\n");
        let controls = [
            (Feature::Subnormals, "DenormPreserve"),
            (Feature::Nearest, "RoundingModeRTE"),
            (Feature::Specials, "SignedZeroInfNanPreserve"),
        ];
        for (feature, mode) in controls {
            // Halves are used only where they have all three.
            let has = |bits: &u32| self.declared.contains(&format!("f{bits}")) && (limits.has(feature) || *bits == 16);
            for bits in [16, 32, 64].into_iter().filter(has) {
                self.needs.insert(format!("OpCapability {mode}"));
                _ = writeln!(modes, "OpExecutionMode %main {mode} {bits}");
            }
        }
        let basics = ["Shader", "Int64", "PhysicalStorageBufferAddresses", "VulkanMemoryModel"];
        self.needs.extend(basics.map(|capability| format!("OpCapability {capability}")));
        let Self { decorations, declarations, variables, body, .. } = self;
        format!(
            "{}\n%glsl = OpExtInstImport \"GLSL.std.450\"\nOpMemoryModel PhysicalStorageBuffer64 Vulkan\n\
             OpEntryPoint GLCompute %main \"{name}\" {}\n{modes}{decorations}\n{declarations}%action = OpTypeFunction %void\n\n\
             %main = OpFunction %void None %action\n%start = OpLabel\n{variables}{body}  OpReturn\nOpFunctionEnd\n",
            Vec::from_iter(self.needs).join("\n"),
            self.globals.join(" "),
        )
    }
}
