//! Device `interp`: kernels run as they are, on the reference evaluator.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::encode::{QueueModel, kernel_variables};
use crate::error::{Result, ensure};
use crate::exec::kit::lock;
use crate::exec::{Backend, Description, Driver, HostQueue, Kernel, Queue, QueueRequest};
use crate::rewrite::PatternMatcher;
use crate::uop::eval::Evaluator;
use crate::uop::{Access, Graph, Id, verify_kernel};

pub(crate) struct Interp;

struct InterpDriver(Description);

// SAFETY: the one rule fits `evaluate`, and the evaluator stays inside the slices that it is given.
unsafe impl Backend for Interp {
    fn name(&self) -> &str {
        "interp"
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        ensure!(variant.is_none(), Device, "there is only `interp`");
        let rules = PatternMatcher::parse("interp/queue.rules", include_str!("queue.rules"))? + HostQueue::rules()?;
        let mut queues = QueueModel::on_host(rules);
        // Others are judged against this device, so it does not lean on the memory plan.
        queues.pools_memory = false;
        Ok(Description::new("the reference evaluator", None, queues))
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(InterpDriver(self.describe(variant)?)))
    }
}

impl Driver for InterpDriver {
    fn description(&self) -> Description {
        self.0.clone()
    }

    fn load_unlowered(&self, graph: &Graph, kernel: Id) -> Result<Box<dyn Kernel>> {
        let param = |(id, access)| Param {
            slot: graph.slot(id).unwrap_or(0) as usize,
            bytes: graph.size(id) as usize * graph.dtype(id).bytes(),
            written: access != Access::Read,
        };
        Ok(Box::new(Evaluated {
            evaluator: Mutex::new(Evaluator::new(graph, kernel)?),
            params: verify_kernel(graph, kernel)?.into_iter().map(param).collect(),
            variables: kernel_variables(graph, kernel),
        }))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(HostQueue::new(request, (), &[("evaluate", evaluate as *const () as u64)])))
    }
}

struct Param {
    slot: usize,
    bytes: usize,
    written: bool,
}

struct Evaluated {
    evaluator: Mutex<Evaluator>,
    params: Vec<Param>,
    variables: Vec<Id>,
}

impl Kernel for Evaluated {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}

/// The evaluator takes every buffer as `&mut`. Those that are only read may overlap, be mapped read-only, or be in use
/// by another thread, so it gets copies of them.
unsafe extern "C" fn evaluate(
    queue: &HostQueue<()>,
    kernel: &Evaluated,
    buffers: *const u64,
    length: usize,
    variables: *const u64,
) -> i32 {
    // SAFETY: the rule passes the launch's words, which are aligned.
    let (addresses, values) = unsafe {
        (std::slice::from_raw_parts(buffers, length / 8), std::slice::from_raw_parts(variables, kernel.variables.len()))
    };
    let place = |param: &Param| addresses[param.slot] as usize..addresses[param.slot] as usize + param.bytes;
    let (mut places, mut slots) = (Vec::<(Range<usize>, bool)>::new(), vec![0; addresses.len()]);
    for param in &kernel.params {
        slots[param.slot] = places.iter().position(|(known, _)| *known == place(param)).unwrap_or(places.len());
        match places.get_mut(slots[param.slot]) {
            Some((_, written)) => *written |= param.written,
            None => places.push((place(param), param.written)),
        }
    }
    // SAFETY: each place is a region of the launch.
    let read = |place: &Range<usize>| unsafe { std::slice::from_raw_parts(place.start as *const u8, place.len()) };
    let mut copies: Vec<Vec<u8>> =
        places.iter().map(|(place, written)| if *written { Vec::new() } else { read(place).to_vec() }).collect();
    let mut memory: Vec<&mut [u8]> = Vec::new();
    for ((place, written), copy) in places.iter().zip(&mut copies) {
        memory.push(match written {
            // SAFETY: a region that is written overlaps no other, and nothing else uses it during the launch.
            true => unsafe { std::slice::from_raw_parts_mut(place.start as *mut u8, place.len()) },
            false => copy,
        });
    }
    let variable = |id| Some(vec![values[kernel.variables.iter().position(|&known| known == id)?]]);
    let mut evaluator = lock(&kernel.evaluator);
    queue.status(evaluator.run(&mut memory, &slots, variable).map(drop))
}
