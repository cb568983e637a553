//! Writes ONNX models.
#![allow(dead_code)]

pub const F32: i64 = 1;
pub const I64: i64 = 7;
pub const STRING: i64 = 8;
pub const BOOL: i64 = 9;

/// A protocol buffer.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    fn varint(mut self, mut number: u64) -> Self {
        while number > 127 {
            self.0.push(number as u8 | 128);
            number >>= 7;
        }
        self.0.push(number as u8);
        self
    }

    pub fn int(self, field: u64, number: i64) -> Self {
        self.varint(field << 3).varint(number as u64)
    }

    pub fn bytes(self, field: u64, bytes: impl AsRef<[u8]>) -> Self {
        let mut all = self.varint(field << 3 | 2).varint(bytes.as_ref().len() as u64);
        all.0.extend_from_slice(bytes.as_ref());
        all
    }

    /// In a graph: an input or an output, such as `x: n, 3`.
    fn port(self, field: u64, text: &str, element: i64) -> Self {
        let (name, sizes) = text.split_once(':').map_or((text, None), |(name, sizes)| (name, Some(sizes)));
        let size = |size: &str| size.parse().map_or_else(|_| new().bytes(2, size), |size| new().int(1, size));
        let shape = |sizes: &str| {
            sizes.split([',', ' ']).filter(|size| !size.is_empty()).fold(new(), |shape, own| shape.bytes(1, size(own)))
        };
        let tensor = sizes.into_iter().fold(new().int(1, element), |tensor, sizes| tensor.bytes(2, shape(sizes)));
        self.bytes(field, new().bytes(1, name).bytes(2, new().bytes(1, tensor)))
    }

    pub fn input(self, text: &str, element: i64) -> Self {
        self.port(11, text, element)
    }

    pub fn output(self, text: &str) -> Self {
        self.port(12, text, 0)
    }

    /// In a graph: a node, as [`node`] takes it.
    pub fn node(self, text: &str, attributes: &[Message]) -> Self {
        self.bytes(1, node(text, attributes))
    }

    pub fn initializer(self, tensor: Message) -> Self {
        self.bytes(5, tensor)
    }

    /// The model of a graph.
    pub fn model(self) -> Self {
        self.model_of(21)
    }

    pub fn model_of(self, opset: i64) -> Self {
        new().int(1, 10).bytes(7, self).bytes(8, new().int(2, opset)).bytes(8, new().bytes(1, "own").int(2, 1))
    }

    /// In a model: the function `own.NAME` from `a` to `b`.
    pub fn function(self, name: &str, nodes: &[Message]) -> Self {
        let head = new().bytes(1, name).bytes(10, "own").bytes(4, "a").bytes(5, "b");
        self.bytes(25, nodes.iter().fold(head, |function, node| function.bytes(7, node)))
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn new() -> Message {
    Message::default()
}

/// A node such as `y z = domain.Split x _ sizes`, where `_` is an input that is left out.
pub fn node(text: &str, attributes: &[Message]) -> Message {
    let (outputs, call) = text.split_once(" = ").unwrap();
    let mut words = call.split(' ');
    let operator = words.next().unwrap();
    let (domain, name) = operator.rsplit_once('.').unwrap_or(("", operator));
    let node =
        words.fold(new().bytes(4, name).bytes(7, domain), |node, input| node.bytes(1, input.trim_start_matches('_')));
    let node = outputs.split(' ').fold(node, |node, output| node.bytes(2, output));
    attributes.iter().fold(node, |node, attribute| node.bytes(5, attribute))
}

pub fn int(name: &str, number: i64) -> Message {
    new().bytes(1, name).int(20, 2).int(3, number)
}

pub fn graph(name: &str, graph: Message) -> Message {
    new().bytes(1, name).int(20, 5).bytes(6, graph)
}

/// A tensor with no elements yet.
pub fn tensor(name: &str, element: i64, shape: &[i64]) -> Message {
    shape.iter().fold(new().bytes(8, name).int(2, element), |tensor, &size| tensor.int(1, size))
}

pub fn float_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn floats(name: &str, shape: &[i64], values: &[f32]) -> Message {
    tensor(name, F32, shape).bytes(9, float_bytes(values))
}

pub fn ints(name: &str, shape: &[i64], values: &[i64]) -> Message {
    values.iter().fold(tensor(name, I64, shape), |tensor, &value| tensor.int(7, value))
}

pub fn external(name: &str, shape: &[i64], entries: &[(&str, &str)]) -> Message {
    let head = tensor(name, F32, shape).int(14, 1);
    entries.iter().fold(head, |tensor, (key, value)| tensor.bytes(13, new().bytes(1, key).bytes(2, value)))
}
