//! What needs a GPU. CI has none, so these are ignored without one even where tools are required.

use libtest_mimic::Completion;
use uopc::uop::{DType, Program};
use uopc::{Device, ErrorKind};

use crate::support::Trial;

const DOUBLE: &str = "input x: f32[4096]\noutput y: f32[4096]\ntemp t: f32[4096]\nvar n: index in 0..=4096
kernel double(to: f32[4096], from: f32[4096]) { for i in 4096 { to[i] = from[i] * 2 } }
kernel first(to: f32[4096], from: f32[4096]) { for i in n { to[i] = from[i] + from[4095 - i] } }
double(t, x)\nfirst(y, t)";

fn on_card(name: String, device: &'static str, body: impl FnOnce(Device) + Send + 'static) -> Trial {
    Trial::ignorable_test(format!("card::{name}"), move || match Device::open(device) {
        Ok(device) => {
            body(device);
            Ok(Completion::Completed)
        }
        Err(error) => Ok(Completion::ignored_with(error.to_string())),
    })
}

fn a_graph_follows_its_bindings_and_grids(device: Device) {
    let mut options = uopc::CompileOptions::default();
    options.lower = options.lower.with_fuse(false);
    let compiled = device.compile_with(&Program::parse("double", DOUBLE).unwrap(), &options).unwrap();
    let (mut instance, whole) = (compiled.instantiate().unwrap(), device.allocate(DType::F32, 5000).unwrap());
    whole.write(&(0..5000).map(|at| at as f32).collect::<Vec<_>>()).unwrap();
    // An odd offset is not aligned for wide loads, and a count of 0 leaves a grid empty.
    for (offset, count) in [(0, 4096), (1, 100), (4, 0), (3, 4096), (8, 0), (0, 7)] {
        instance.bind("x", &whole.view(offset, 4096).unwrap()).unwrap();
        instance.buffer("y").unwrap().write(&[-1f32; 4096]).unwrap();
        instance.set_var("n", count).unwrap();
        instance.run().unwrap();
        let want: Vec<f32> = (0..4096).map(|at| if at < count { (4 * offset + 8190) as f32 } else { -1.0 }).collect();
        assert_eq!(instance.read::<f32>("y").unwrap(), want);
    }
}

fn running_out_of_memory_leaves_the_device_usable(device: Device) {
    assert_eq!(device.allocate(DType::U8, 1 << 44).err().map(|error| error.kind()), Some(ErrorKind::OutOfMemory));
    let values: Vec<u32> = (0..3_000_001).collect();
    let buffer = device.allocate(DType::U32, values.len() as u64).unwrap();
    buffer.write(&values).unwrap();
    assert!(buffer.read::<u32>().unwrap() == values);
}

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![
        on_card("a_graph_follows_its_bindings_and_grids".into(), "cuda", a_graph_follows_its_bindings_and_grids),
        on_card(
            "running_out_of_memory_leaves_the_device_usable".into(),
            "cuda",
            running_out_of_memory_leaves_the_device_usable,
        ),
    ];
    for device in ["cuda", "cuda:sm_80"] {
        trials.extend(crate::kernels().into_iter().map(|(name, program)| {
            on_card(format!("{name} on {device}"), device, move |device| {
                crate::assert_agrees_with_evaluator(&program, &device.compile(&program).unwrap());
            })
        }));
    }
    trials
}
