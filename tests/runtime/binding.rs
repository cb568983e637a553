//! Buffers, variables and weights by name.

use uopc::exec::Memory;
use uopc::uop::DType;
use uopc::{Compiled, Device, Error, ErrorKind, Instance};

use crate::common::{STEP, fails, instance};
use crate::simulated;
use crate::support::{Trial, tests};

pub fn trials() -> Vec<Trial> {
    tests![
        what_is_missing_or_does_not_fit_is_named,
        the_last_output_can_be_the_next_input,
        one_buffer_can_be_read_twice_but_not_also_written,
        lent_device_memory_is_checked_by_its_real_address,
        derived_buffers_follow_their_weights,
        instances_share_weights_across_threads,
        a_failed_write_leaves_the_input_missing,
        empty_programs_and_buffers_run,
    ]
}

const SCALED: &str = "
    var n in 1..=4
    input x: f32[4]
    weight a: f32[4]
    weight b: f32[4]
    weight c: f32[4]
    derived twice: f32[4]
    derived both: f32[4]
    output y: f32[4]
    kernel sum(to: f32[4], p: f32[4], q: f32[4]) { for i in 4 { to[i] = p[i] + q[i] } }
    kernel scale(to: f32[4], p: f32[4], q: f32[4], r: f32[4]) { for i in n { to[i] = p[i] * q[i] + r[i] } }
    sum(twice, a, a)
    sum(both, b, c)
    scale(y, x, twice, both)
";

fn scaled(device: &Device) -> Instance {
    let mut instance = instance(device, SCALED);
    for (name, value) in [("x", 2f32), ("a", 3.0), ("b", 100.0), ("c", 1000.0)] {
        instance.write(name, &[value; 4]).unwrap();
    }
    instance.set_var("n", 4).unwrap();
    instance
}

fn result(instance: &mut Instance) -> f32 {
    instance.run().unwrap();
    instance.read::<f32>("y").unwrap()[3]
}

fn what_is_missing_or_does_not_fit_is_named() {
    let (registry, _) = simulated::registry();
    let device = registry.open("interp").unwrap();
    let mut instance = instance(&device, SCALED);
    fails(instance.run(), r#"input "x" (f32[4]) has not been given, nor have 3 more"#);
    fails(instance.read::<f32>("x"), r#"input "x" has not been given"#);
    fails(instance.write("x", &[0f32; 3]), r#"input "x": it holds f32[4], but f32[3] was given"#);
    fails(instance.write("x", &[0i32; 4]), "but i32[4] was given");
    fails(instance.write_bytes("a", &[0; 15]), "which is 16 bytes, but 15 were given");
    fails(instance.write("twice", &[0f32; 4]), r#"has no input, output, weight or state "twice"; it has "x", "a""#);
    fails(instance.read::<u8>("y"), r#"output "y": it holds f32, not u8"#);
    fails(instance.set_var("n", 5), r#"variable "n" is 5, outside its range of 1 to 4"#);
    fails(instance.set_var("m", 1), r#"has no variable "m"; it has "n""#);
    fails(
        instance.bind("x", &registry.open("sim").unwrap().allocate(DType::F32, 4).unwrap()),
        "lives on interp, but the buffer is on sim",
    );
    let odd = device.allocate(DType::U8, 17).unwrap().view(1, 16).unwrap().bitcast(DType::F32).unwrap();
    fails(instance.bind("x", &odd), "does not start at a multiple of 4 bytes");
    fails(odd.view(2, 3), "outside a buffer of 4");
    ["x", "a", "b", "c"].iter().for_each(|name| instance.write(name, &[0f32; 4]).unwrap());
    fails(instance.submit(), r#"variable "n" has not been set"#);
    fails(Device::open("tpu"), r#"unknown device "tpu"; the backends are cpu, "#);
}

fn the_last_output_can_be_the_next_input() {
    for name in ["cpu", "sim"] {
        let mut instance = instance(&simulated::registry().0.open(name).unwrap(), STEP);
        instance.write("x", &[0; 8]).unwrap();
        for _ in 0..50 {
            instance.submit().unwrap();
            let (x, y) = (instance.buffer("x").unwrap(), instance.buffer("y").unwrap());
            instance.bind("x", &y).unwrap();
            fails(instance.submit(), r#"are bound to the same memory, which the program writes"#);
            instance.bind("y", &x).unwrap();
        }
        assert_eq!(instance.read::<i32>("x").unwrap(), [50; 8]);
        assert_eq!(instance.read::<i32>("total").unwrap(), [49 * 25; 8]);
    }
}

fn one_buffer_can_be_read_twice_but_not_also_written() {
    let text = "input p: i32[4]\ninput q: i32[4]\noutput y: i32[4]
        kernel sum(to: i32[4], p: i32[4], q: i32[4]) { for i in 4 { to[i] = p[i] + q[i] } }\nsum(y, p, q)";
    for name in ["cpu", "interp", "sim"] {
        let device = simulated::registry().0.open(name).unwrap();
        let (mut instance, all) = (instance(&device, text), device.allocate(DType::I32, 9).unwrap());
        all.write(&[1, 2, 3, 4, 5, 0, 0, 0, 0]).unwrap();
        [("p", 0), ("q", 1), ("y", 4)]
            .iter()
            .for_each(|&(name, first)| instance.bind(name, &all.view(first, 4).unwrap()).unwrap());
        fails(instance.run(), r#"input "q" and output "y" are bound to the same memory"#);
        instance.bind("y", &all.view(5, 4).unwrap()).unwrap();
        instance.submit().unwrap();
        assert_eq!(all.read::<i32>().unwrap(), [1, 2, 3, 4, 5, 3, 5, 7, 9]);
    }
}

/// Four `i32` of a device's memory, which no replay gets to touch unless they are apart.
struct Lent(u64);

#[allow(unsafe_code)]
// SAFETY: the test keeps the memory behind it for longer.
unsafe impl Memory for Lent {
    fn handle(&self) -> u64 {
        self.0
    }

    fn bytes(&self) -> usize {
        16
    }
}

fn lent_device_memory_is_checked_by_its_real_address() {
    let text = "input x: i32[4]\noutput y: i32[4]
        kernel next(to: i32[4], from: i32[4]) { for i in 4 { to[i] = from[i] + 1 } }\nnext(y, x)";
    let mut memory = [1, 2, 3, 4, 0, 0, 0, 0];
    let start = memory.as_mut_ptr() as u64;
    let run = |name: &str, offset: u64| {
        let device = simulated::registry().0.open(name)?;
        let mut instance = instance(&device, text);
        for (name, address) in [("x", start), ("y", start + offset)] {
            #[allow(unsafe_code)]
            // SAFETY: the address is within `memory`, which outlives the instance.
            instance.bind(name, &unsafe { device.wrap(Lent(address)) }.bitcast(DType::I32)?)?;
        }
        instance.run()
    };
    for (name, offset) in [("sim", 0), ("sim:addresses", 0), ("sim:addresses", 12)] {
        fails(run(name, offset), "are bound to the same memory");
    }
    fails(run("sim:addresses", 14), "does not start at a multiple of 4 bytes");
    run("sim:addresses", 16).unwrap();
    assert_eq!(memory, [1, 2, 3, 4, 2, 3, 4, 5]);
}

fn derived_buffers_follow_their_weights() {
    for name in ["cpu", "sim"] {
        let mut instance = scaled(&simulated::registry().0.open(name).unwrap());
        assert_eq!(instance.compiled().launches(), 1);
        assert_eq!(result(&mut instance), 1112.0);
        fails(instance.read::<f32>("a"), "kept only in the form that its kernels read");
        instance.write("a", &[5f32; 4]).unwrap();
        instance.write("c", &[2000f32; 4]).unwrap();
        assert_eq!(result(&mut instance), 2120.0);
    }
}

fn instances_share_weights_across_threads() {
    fn is_shareable<T: Send + Sync>() {}
    is_shareable::<(Device, Compiled, Instance, uopc::Buffer)>();
    let mut first = scaled(&Device::open("cpu").unwrap());
    let others: Vec<Instance> = (0..3).map(|_| first.share_weights().unwrap()).collect();
    first.write("a", &[0f32; 4]).unwrap();
    std::thread::scope(|scope| {
        for (mut other, x) in others.into_iter().zip([1f32, 2.0, 3.0]) {
            scope.spawn(move || {
                other.write("x", &[x; 4]).unwrap();
                other.set_var("n", 4).unwrap();
                (0..200).for_each(|_| assert_eq!(result(&mut other), 6.0 * x + 1100.0));
            });
        }
    });
    assert_eq!(result(&mut first), 1100.0);
}

fn a_failed_write_leaves_the_input_missing() {
    let mut instance = scaled(&Device::open("interp").unwrap());
    result(&mut instance);
    fails(instance.write_with("x", |_| Err(Error::new(ErrorKind::Io, "cut short"))), r#"input "x": cut short"#);
    fails(instance.run(), "has not been given");
}

fn empty_programs_and_buffers_run() {
    let text = "input x: f32[0]\noutput y: f32[0]\noutput z: bool[2]\ncopy(y, x)";
    for name in ["cpu", "interp", "sim"] {
        let mut instance = instance(&simulated::registry().0.open(name).unwrap(), text);
        instance.write::<f32>("x", &[]).unwrap();
        instance.submit().unwrap();
        instance.run().unwrap();
        assert!(instance.read::<f32>("y").unwrap().is_empty());
        instance.write_bytes("z", &[0, 7]).unwrap();
        assert_eq!(instance.read_bytes("z").unwrap(), [0, 1]);
    }
}
