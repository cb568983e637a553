//! The PTX renderer.

mod access;
mod boxes;
mod emitter;
mod indices;
mod layout;
mod loops;
mod matrix;
mod scalars;
mod tma_producer;
mod writer;

use std::fmt::Write;

use super::target::Limits;
use super::tensor_map::MapShape;
use crate::error::Result;
use crate::lower::render::{Kernel, Renderer};
use crate::uop::Nest;
use layout::Layout;
pub(super) use layout::WARP;
use writer::Writer;

const UNALIGNED_START: &str = "/* uopc: unaligned\n";
const UNALIGNED_END: &str = "*/\n";

/// What the comments at the top of a source say about launching it.
#[derive(Debug, Default)]
pub(crate) struct Notes {
    pub shared_bytes: u32,
    /// It waits by itself for the launches before it, so it may be started early.
    pub waits: bool,
    /// It can be launched with fewer groups than it has.
    pub loops_over_groups: bool,
    /// The arguments that must be multiples of 16, and the source to use where one is not.
    pub aligned: Vec<usize>,
    pub unaligned: String,
    /// What follows the arguments of the aligned version, which then has one more warp, the TMA producer.
    pub maps: Vec<MapShape>,
}

impl Notes {
    pub fn read(source: &str) -> Self {
        let mut notes = Self::default();
        for note in source.lines().map_while(|line| line.strip_prefix("// uopc: ")) {
            match note.split_once(' ').unwrap_or((note, "")) {
                ("shared", bytes) => notes.shared_bytes = bytes.parse().unwrap_or(0),
                ("map", shape) => notes.maps.extend(MapShape::parse(shape)),
                ("waits", _) => notes.waits = true,
                ("loops", _) => notes.loops_over_groups = true,
                ("aligned", list) => {
                    notes.aligned = list.split(' ').filter_map(|position| position.parse().ok()).collect()
                }
                _ => {}
            }
        }
        let unaligned = source.split_once(UNALIGNED_START).and_then(|(_, rest)| rest.strip_suffix(UNALIGNED_END));
        notes.unaligned = unaligned.unwrap_or_default().into();
        notes
    }
}

pub(super) struct Ptx(pub Limits);

impl Ptx {
    fn module(&self, writer: &Writer<'_>) -> String {
        let (kernel, architecture) = (writer.kernel, self.0.architecture);
        let target = match architecture {
            90 if writer.fences_matrix_units => "sm_90a",
            90.. => "sm_90",
            _ => "sm_80",
        };
        // Bytes of mixed signs need the later version, and all else runs on older drivers too.
        let version =
            if [".s8.u8", ".u8.s8"].iter().any(|types| writer.out.text.contains(types)) { "8.4" } else { "8.1" };
        let mut text = format!(".version {version}\n.target {target}\n.address_size 64\n");
        if writer.layout.places.values().any(|place| matches!(place, layout::Place::Shared(_))) {
            text += ".extern .shared .align 1024 .b8 locals[];\n";
        }
        let buffers = (0..kernel.params.len()).map(|at| format!(".param .u64 p{at}"));
        let mut params: Vec<String> =
            buffers.chain((0..kernel.vars.len()).map(|at| format!(".param .u64 v{at}"))).collect();
        let maps = writer.producer.as_ref().map_or(0, |producer| producer.maps().len());
        params.extend((0..maps).map(|at| format!(".param .align 64 .b8 map{at}[128]")));
        let items = kernel.items + if maps > 0 { WARP } else { 0 };
        _ = writeln!(text, ".visible .entry {}({})\n.reqntid {items}", kernel.name, params.join(", "));
        text.extend(["{\n", &writer.out.declarations()]);
        if architecture >= 90 {
            text += "  griddepcontrol.wait;\n  griddepcontrol.launch_dependents;\n";
        }
        text + &writer.out.text + "  ret;\n}\n"
    }
}

impl Renderer for Ptx {
    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        let layout = Layout::new(kernel, self.0.shared_bytes)?;
        if layout.has_odd_nest() {
            let mut graph = kernel.graph.clone();
            let body = matrix::without_matrix_axes(&mut graph, kernel.body);
            return self.render(&kernel.with_body(&graph, body, &Nest::new(&graph, body)?));
        }
        let writer = Writer::run(kernel, &layout, self.0, true)?;
        let shared_bytes = match writer.producer {
            Some(_) => layout.shared_bytes.next_multiple_of(8) + tma_producer::BARRIER_BYTES,
            None => layout.shared_bytes,
        };
        let aligned: String = writer.aligned.iter().map(|position| format!(" {position}")).collect();
        let notes = [
            (shared_bytes > 0, format!("shared {shared_bytes}")),
            (self.0.architecture >= 90, "waits".into()),
            (writer.loops_over_groups, "loops".into()),
            (!aligned.is_empty(), format!("aligned{aligned}")),
        ];
        let mut source: String =
            notes.iter().filter(|note| note.0).map(|(_, note)| format!("// uopc: {note}\n")).collect();
        source.extend(
            writer.producer.iter().flat_map(|producer| producer.maps()).map(|map| format!("// uopc: map {map}\n")),
        );
        source += &self.module(&writer);
        if !aligned.is_empty() {
            source.extend([
                UNALIGNED_START,
                &self.module(&Writer::run(kernel, &layout, self.0, false)?),
                UNALIGNED_END,
            ]);
        }
        Ok(source)
    }
}
