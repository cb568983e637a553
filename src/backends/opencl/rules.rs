//! The parts of the queue rules that go through a launch's arguments one by one.

use std::sync::LazyLock;

use super::image::ImageParam;
use crate::error::{Error, ErrorKind, Result};
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Access, Arg, Command, DType, Graph, Id, Op};

pub(super) fn queue_rules() -> Result<PatternMatcher> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let helpers = Helpers::new()
            .with_function("with_arguments", |found, nodes| {
                Some(Launch::new(found.graph, nodes)?.with_arguments(nodes[3], nodes[4]))
            })
            .with_function("fill_images", |found, nodes| {
                Some(Launch::new(found.graph, nodes)?.for_images("fill_image", false))
            })
            .with_function("store_images", |found, nodes| {
                Some(Launch::new(found.graph, nodes)?.for_images("store_image", true))
            });
        PatternMatcher::parse_with("opencl/queue.rules", include_str!("queue.rules"), helpers)
    });
    RULES.clone()
}

struct Launch<'a> {
    graph: &'a mut Graph,
    queue: Id,
    regions: Vec<Id>,
    /// Each with its slot, and whether the kernel writes it.
    images: Vec<(usize, Id, bool)>,
}

impl<'a> Launch<'a> {
    /// From a launch's queue, entry and buffers.
    fn new(graph: &'a mut Graph, nodes: &[Id]) -> Option<Self> {
        let Arg::Code(code) = graph.arg(graph.sources(nodes[1])[1]).clone() else { return None };
        let mut this = Self { queue: nodes[0], regions: graph.sources(nodes[2]).to_vec(), graph, images: Vec::new() };
        let images = ImageParam::declared_in(&code.source)
            .and_then(|images| images.iter().map(|image| Ok((image.slot, this.image(image)?))).collect());
        let images: Vec<(usize, Id)> = images.unwrap_or_else(|error: Error| {
            let error = Error::new(ErrorKind::Compile, format!("kernel {:?}: {error}", code.name));
            this.graph.fail(error.about(this.graph.fingerprint(this.graph.sources(nodes[1])[1])));
            Vec::new()
        });
        this.images =
            images.into_iter().map(|(slot, image)| (slot, image, code.params[slot] != Access::Read)).collect();
        Some(this)
    }

    fn number(&mut self, value: usize) -> Id {
        self.graph.constant(DType::U64, value as u64)
    }

    fn call(&mut self, command: Command, function: &str, arguments: &[Id]) -> Id {
        let function = self.graph.symbol(self.queue, function);
        self.graph.command(command, &[&[function], arguments].concat())
    }

    fn place(&mut self, region: Id) -> [Id; 2] {
        [Command::Handle, Command::Offset].map(|part| self.graph.command(part, &[region]))
    }

    fn image(&mut self, image: &ImageParam) -> Result<Id> {
        let size = |region: &Id| self.graph.const_bits(self.graph.sources(*region)[2]);
        let Some(&region) = self.regions.get(image.slot).filter(|region| size(region) == image.bytes()) else {
            return Err(Error::new(ErrorKind::Invalid, format!("image {} has no buffer of its size", image.slot)));
        };
        let [handle, offset] = self.place(region);
        let [lane_bytes, height, width] = [image.lane_bytes, image.height, image.width].map(|value| self.number(value));
        let (state, result) = (self.graph.symbol(self.queue, "state"), self.graph.command(Command::Result, &[]));
        let made =
            self.call(Command::Prepare, "create_image", &[state, handle, offset, lane_bytes, height, width, result]);
        let release = self.graph.symbol(self.queue, "release_image");
        Ok(self.graph.command(Command::Owned, &[made, release]))
    }

    fn for_images(&mut self, function: &str, only_written: bool) -> Id {
        let images = std::mem::take(&mut self.images).into_iter().filter(|&(.., written)| written || !only_written);
        let calls: Vec<Id> =
            images.map(|(_, image, _)| self.call(Command::CCall, function, &[self.queue, image])).collect();
        self.graph.apply(Op::Seq, &calls)
    }

    /// The kernel object, once each of its arguments is set.
    fn with_arguments(&mut self, variables: Id, kernel: Id) -> Id {
        let mut values = Vec::new();
        for (slot, region) in std::mem::take(&mut self.regions).into_iter().enumerate() {
            match self.images.iter().find(|image| image.0 == slot) {
                Some(&(_, image, _)) => {
                    let result = self.graph.command(Command::Result, &[]);
                    values.push(self.call(Command::Prepare, "image_handle", &[image, result]));
                }
                None => values.extend(self.place(region)),
            }
        }
        values.extend_from_slice(self.graph.sources(variables));
        let mut sources = vec![kernel];
        for (position, value) in values.into_iter().enumerate() {
            let words = self.graph.command(Command::Words, &[value]);
            let arguments =
                [kernel, self.number(position), self.number(8), self.graph.command(Command::Pointer, &[words])];
            sources.push(self.call(Command::Prepare, "clSetKernelArg", &arguments));
        }
        self.graph.command(Command::With, &sources)
    }
}
