//! Random graphs of every op, dtype and argument, printed and read again.

use std::collections::BTreeSet;
use std::sync::Arc;

use proptest::prelude::Rng as _;
use proptest::test_runner::{RngAlgorithm, TestRng};
use uopc::uop::{
    Access, Arg, AxisKind, BufferDecl, Code, DType, Graph, Id, Meaning, Op, OpDecl, Role, Scalar, Space, TensorMap,
    VarDecl, scalar,
};

const NAMES: &[&str] = &[
    "x",
    "v0",
    "r0",
    "p0",
    "s0",
    "k0",
    "x_2",
    "add",
    "f32",
    "for",
    "nan",
    "_",
    "var",
    "uop",
    "a.b",
    "a.",
    "7",
    "",
    "two words",
    "\"\\\n\r\t\0",
    "ünï\u{202e}",
    "#",
    "on",
];

struct Maker {
    random: TestRng,
    graph: Graph,
    nodes: Vec<Id>,
    dtypes: Vec<DType>,
}

impl Maker {
    fn below(&mut self, count: usize) -> usize {
        self.random.next_u32() as usize % count
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    fn name(&mut self) -> String {
        self.pick(NAMES).into()
    }

    fn arg(&mut self, dtype: DType, sources: &[Id]) -> Arg {
        let small = self.below(4) as u64;
        match self.below(16) {
            0 => Arg::Bits(scalar::wrap(
                dtype.scalar(),
                self.random.next_u64() | self.pick(&[0, 0x7ff << 52, 0xff << 23]),
            )),
            1 => Arg::Bits(scalar::from_int(dtype.scalar(), i128::from(small) - 1)),
            2 => Arg::Var(Arc::new(VarDecl::new(self.name(), self.pick(&[None, Some((0, 1)), Some((i64::MIN, -3))])))),
            3 => Arg::Axis {
                id: self.pick(&[0, 1, 2, u32::MAX]),
                kind: self.pick(&[AxisKind::Loop, AxisKind::Serial, AxisKind::Vector]),
            },
            4 => Arg::local(self.below(4) as u32, small, self.pick(&[None, None, None, Some(Space::Shared)])),
            5 => Arg::Fold(self.pick(&[Op::Add, Op::Mul, Op::Max])),
            6 => Arg::Lanes((0..=small).map(|_| self.below(3) as u16).collect()),
            7 => Arg::Name(self.name().into()),
            8 => {
                let mut code = Code::new(self.name(), self.name(), vec![Access::ReadWrite; small as usize]);
                if small > 1 {
                    let needs = &mut code.needs;
                    (needs.shared_bytes, needs.starts_early, needs.loops_over_groups) = (64, small == 2, small == 3);
                    (needs.aligned, needs.unaligned) = (vec![0, 1], self.name());
                    needs.tensor_maps.push(TensorMap::new(1, [2, 3, 4], 32, 8));
                }
                Arg::Code(Arc::new(code))
            }
            9 => {
                let mut buffer = BufferDecl::new(
                    self.name(),
                    self.pick(&[Role::Input, Role::Derived]),
                    &[2, 3][..small as usize % 3],
                );
                buffer.device = (small == 3).then(|| self.name());
                Arg::Buffer(Arc::new(buffer))
            }
            10 => Arg::Span { offset: small / 2, size: small },
            11 if self.below(8) == 0 => Arg::Custom(Arc::new(self.declared_op(dtype, sources))),
            _ => Arg::None,
        }
    }

    fn declared_op(&mut self, dtype: DType, sources: &[Id]) -> OpDecl {
        let operands: Vec<DType> = sources.iter().map(|&source| self.graph.dtype(source)).collect();
        let mut decl = OpDecl::new(self.name(), operands.clone(), dtype, self.name());
        let mut graph = Graph::new();
        let var = |dtype| graph.node(Op::Var, dtype, &[], Arg::Var(Arc::new(VarDecl::new(self.name(), None))));
        let vars: Vec<Id> = operands.into_iter().map(var).collect();
        let value = vars.first().copied().filter(|&var| graph.dtype(var) == dtype).unwrap_or(graph.int(dtype, 1));
        let value = graph.apply(Op::Max, &[value, value]);
        decl.meaning = graph.take_error().ok().map(|()| Meaning::new(graph, vars, value));
        decl
    }

    /// What random parts would hardly ever make, as a start for them.
    fn add_group_nodes(&mut self) {
        let root = self.graph.read("groups", GROUP_NODES).unwrap();
        self.nodes.extend(self.graph.postorder(root));
    }

    /// Tries random parts until they make a node of this op.
    fn grow(&mut self, op: Op) {
        for _ in 0..300 {
            let count = if self.nodes.is_empty() { 0 } else { self.pick(&[0, 1, 1, 2, 2, 2, 3, 3, 4, 6]) };
            let mut sources: Vec<Id> = Vec::new();
            for _ in 0..count {
                let at = self.below(self.nodes.len());
                let repeats = self.below(3) == 0;
                sources.push(sources.last().copied().filter(|_| repeats).unwrap_or(self.nodes[at]));
            }
            let stated = self.pick(&self.dtypes.clone());
            let arg = self.arg(stated, &sources);
            let inferred = self.graph.infer_dtype(op, &sources, &arg).filter(|_| self.below(8) > 0);
            if let Ok(id) = self.graph.try_node(op, inferred.unwrap_or(stated), &sources, arg) {
                return self.nodes.push(id);
            }
        }
    }
}

const GROUP_NODES: &str = r#"
    instruction twice(a) -> a "" { a + a }
    instruction resized(a) -> n "cvt" { cast<n>(twice(a)) }
    instruction put(m: write, i: index, v, earlier...) "st" { m[i] = v }
    item = range<item>(32); own = local<f32, size 2 registers>(); panel = local<f16, size 64 shared>()
    lines = tile.view<rows [8, 16, 32] columns [1, 2, 4]>(panel, 0, 0)
    filled = async.start<on box>(tile.copy(lines, tile.box<sides 9 8 pitch 8>(param<f16, slot 0 size 72>(), 0, 4, 0)))
    product = tile.mma(tile.view<rows [8, 16, 32] columns [1, 2, 4] copies [64]>(own, 0, 0), lines, lines, false)
    pair = group.shuffle<f32x2>(after(own, product, item), 0, 1)
    counted = atomic.fold<max>(param<i32, slot 1 size 8>(), 3, 1)
    group(counted, async.wait<on box>(0, filled), end(put(panel, item, resized<f16>(pair), filled), item), end(put(panel, 0, u8(resized(pair))), item))"#;

#[test]
fn random_graphs_read_back_as_the_same_nodes() {
    let mut seen = BTreeSet::new();
    for seed in 0..60u8 {
        let scalar = DType::from(Scalar::ALL[1 + usize::from(seed) % (Scalar::ALL.len() - 1)]);
        let dtypes = vec![scalar, scalar, scalar.with_lanes(3), DType::INDEX, DType::BOOL];
        let random = TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]);
        let mut maker = Maker { random, graph: Graph::new(), nodes: Vec::new(), dtypes };
        let leaves = [Op::Const, Op::Var, Op::Param, Op::Buffer, Op::Range, Op::Store];
        for op in leaves.repeat(4).into_iter().chain(Op::all()).chain(Op::all()) {
            maker.grow(op);
        }
        if seed % 6 == 0 {
            maker.add_group_nodes();
            Op::all().for_each(|op| maker.grow(op));
        }
        let Maker { mut graph, nodes, .. } = maker;
        for id in nodes {
            let text = graph.display(id).to_string();
            assert_eq!(graph.read("printed", &text), Ok(id), "seed {seed}:\n{text}");
            let (fresh, root) = Graph::parse("printed", &text).unwrap();
            assert_eq!(fresh.display(root).to_string(), text, "the text depends on the order of nodes");
            seen.insert(graph.op(id));
        }
    }
    let missed: Vec<Op> = Op::all()
        .filter(|op| !matches!(op, Op::Invalid | Op::Command(_) | Op::Tensor(_)) && !seen.contains(op))
        .collect();
    assert_eq!(missed, []);
}
