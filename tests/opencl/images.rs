//! Kernels in raw OpenCL C: images, and what the compiler says.

use std::sync::Arc;

use half::f16;
use uopc::uop::{Access, Arg, BufferDecl, Code, DType, Graph, Op, Program, Role};
use uopc::{Compiled, Registry};

use crate::common::{fails, options};
use crate::on_device;
use crate::support::Trial;

pub fn trials() -> Vec<Trial> {
    on_device![half_and_float_images_are_arguments, faults_in_source_are_explained]
}

const HEIGHT: usize = 3;
const WIDTH: usize = 64;
const SIZE: usize = HEIGHT * WIDTH * 4;

/// Mirrors the first two rows, and leaves the third.
const MIRROR: &str = "// image 0: f32[3, 64, 4]
// image 1: f16[3, 64, 4]
__kernel void mirror(write_only image2d_t to, read_only image2d_t from) {
  int x = get_global_id(0), y = get_global_id(1);
  write_imagef(to, (int2)(x, y), read_imagef(from, (int2)(63 - x, y)).wzyx);
}";

fn compile(registry: &Registry, source: &str) -> uopc::Result<Compiled> {
    let mut graph = Graph::new();
    let y = graph.buffer(DType::F32, BufferDecl::new("y", Role::State, &[SIZE as u64]));
    let x = graph.buffer(DType::F16, BufferDecl::new("x", Role::Input, &[SIZE as u64]));
    let sizes = [WIDTH as i64 / 4, 2, 1, 4, 1, 1].map(|size| graph.index(size));
    let code = graph.apply_with(
        Op::Code,
        &sizes,
        Arg::Code(Arc::new(Code::new("mirror", source, vec![Access::Write, Access::Read]))),
    );
    let call = graph.apply(Op::Call, &[code, y, x]);
    let program = Program::new(graph, "mirror", &[x, y], &[call])?;
    registry.open("opencl")?.compile_with(&program, &options(|options| options.allow_code = true))
}

fn half_and_float_images_are_arguments(registry: Registry) {
    let device = registry.open("opencl").unwrap();
    let mut instance = compile(&registry, MIRROR).unwrap().instantiate().unwrap();
    instance.write("y", &[-1f32; SIZE]).unwrap();
    // At offsets that an image can share a buffer at, and at one where it cannot.
    for offset in [0, 3, 4096] {
        let values: Vec<f16> = (0..SIZE).map(|at| f16::from_f32((at + offset % 100) as f32)).collect();
        let x = device.allocate(DType::F16, 8192).unwrap().view(offset as u64, SIZE as u64).unwrap();
        x.write(&values).unwrap();
        instance.bind("x", &x).unwrap();
        instance.submit().unwrap();
        let mirrored = values.chunks(4 * WIDTH).take(2).flat_map(|row| row.iter().rev().map(|value| value.to_f32()));
        assert_eq!(instance.read::<f32>("y").unwrap(), mirrored.chain([-1.0; 4 * WIDTH]).collect::<Vec<_>>());
    }
}

fn faults_in_source_are_explained(registry: Registry) {
    let with = |old: &str, new: &str| compile(&registry, &MIRROR.replace(old, new));
    fails(with("63 - x", "unheard_of"), "CL_BUILD_PROGRAM_FAILURE (-11)");
    fails(with("63 - x", "unheard_of"), "unheard_of");
    fails(with("void mirror", "void other"), "has no `__kernel` of that name");
    fails(with("f16[3, 64, 4]", "f16[4, 64, 4]"), "image 1 has no buffer of its size");
    fails(with("f16[3, 64, 4]", "i8[3, 64, 4]"), "is not like");
    let mut instance = with("from) {", "from, int extra) {").unwrap().instantiate().unwrap();
    instance.write("x", &[f16::ZERO; SIZE]).unwrap();
    fails(instance.run(), "command 0 (exec mirror): clEnqueueNDRangeKernel failed: CL_INVALID_KERNEL_ARGS (-52)");
}
