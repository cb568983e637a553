//! One `tasks` command. Each run of its launches is a HIP graph, which is instantiated when linking, and after that only
//! nodes that change are touched. Copies go on the stream between those, since a copy's node cannot take any address.

use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::api::*;
use super::context::{Context, Object, call};
use crate::backends::amd::services::Loaded;
use crate::error::{Result, bail};
use crate::exec::kit::{LastError, StatusCodes};

/// The first word of a launch. That of a copy is its kind.
const LAUNCH: u64 = 0;

/// What a queue lends to its graphs.
#[derive(Clone)]
pub(super) struct Launcher {
    pub context: Context,
    pub stream: Handle,
    pub last_error: Arc<LastError>,
}

#[derive(Default)]
struct Task {
    /// As the queue rules lay it out.
    words: Vec<u64>,
    follows: Vec<u64>,
    node: Handle,
    /// Its node has other words.
    is_stale: bool,
}

impl Task {
    fn is_launch(&self) -> bool {
        self.words.first() == Some(&LAUNCH)
    }

    fn has_no_groups(&self) -> bool {
        self.is_launch() && self.words[2..5].iter().any(|&groups| groups as i64 <= 0)
    }

    /// Lends the description of a launch, with at least one group.
    fn with_node<T>(&self, work: impl FnOnce(&KernelNode) -> T) -> T {
        let sizes = |first: usize| [0, 1, 2].map(|axis| (self.words[first + axis] as i64).max(1) as u32);
        let (arguments, bytes) = (self.words[9..].as_ptr() as u64, size_of_val(&self.words[9..]));
        let extra = [BUFFER_POINTER.into(), arguments, BUFFER_SIZE.into(), &raw const bytes as u64, END_OF_LIST.into()];
        // SAFETY: the rule passes a kernel's handle, and kernels outlive the instances that use them.
        let (func, extra) = (unsafe { &*(self.words[1] as *const Loaded) }.entry, extra.as_ptr() as u64);
        work(&KernelNode { blockDim: sizes(5), extra, func, gridDim: sizes(2), ..KernelNode::default() })
    }

    /// It must have the addresses of its regions.
    unsafe fn run(&self, Launcher { context, stream, .. }: &Launcher) -> Result<()> {
        // SAFETY: the caller vouches for the addresses, and the runtime copies the arguments.
        unsafe {
            match self.words[..] {
                _ if self.has_no_groups() => Ok(()),
                [LAUNCH, ..] => self.with_node(|node| {
                    let ([x, y, z], [ix, iy, iz], extra) = (node.gridDim, node.blockDim, node.extra as *const u64);
                    call!(context, hipModuleLaunchKernel(node.func, x, y, z, ix, iy, iz, 0, *stream, null(), extra))
                }),
                [kind, to, from, bytes] => {
                    call!(context, hipMemcpyAsync(to, from, bytes as usize, kind as u32, *stream))
                }
                _ => bail!(Rewrite, "a task of HIP is neither a launch nor a copy"),
            }
        }
    }
}

pub(super) struct TaskGraph {
    launcher: Launcher,
    tasks: Vec<Task>,
    /// The tasks in runs, each with any executable graph and the graph that that was made from.
    runs: Vec<(Range<usize>, Option<[Object; 2]>)>,
}

impl TaskGraph {
    pub extern "C" fn create(launcher: &Launcher, _number: u64, tasks: usize, result: &mut *mut Self) -> Status {
        let tasks = (0..tasks).map(|_| Task::default()).collect();
        *result = Box::into_raw(Box::new(Self { launcher: launcher.clone(), tasks, runs: Vec::new() }));
        0
    }

    pub extern "C" fn destroy(self: Box<Self>) {}

    /// `task` holds the number of tasks that it follows, their positions, and its own words.
    pub unsafe extern "C" fn set_task(&mut self, position: usize, task: *const u64, bytes: usize) -> Status {
        // SAFETY: the rule passes a block of words and its length.
        let (task, own) = (unsafe { std::slice::from_raw_parts(task, bytes / 8) }, &mut self.tasks[position]);
        let (follows, words) = task[1..].split_at(task[0] as usize);
        own.is_stale |= own.words != words;
        follows.clone_into(&mut own.follows);
        words.clone_into(&mut own.words);
        0
    }

    pub extern "C" fn instantiate(&mut self) -> Status {
        let (context, mut first) = (&self.launcher.context, 0);
        let runs = self.tasks.chunk_by_mut(|a, b| a.is_launch() && b.is_launch()).map(|tasks| {
            // A lone task starts sooner without a graph around it.
            let graph = if tasks.len() > 1 { build(context, tasks, first)? } else { None };
            first += tasks.len();
            Ok((first - tasks.len()..first, graph))
        });
        self.launcher.last_error.output(runs.collect(), &mut self.runs)
    }

    pub extern "C" fn launch(&mut self) -> Status {
        let launcher @ Launcher { context, stream, last_error } = &self.launcher;
        // SAFETY: the queue rules have given each task the addresses of its regions, and the nodes are the graph's.
        last_error.status(self.runs.iter().try_for_each(|(run, graph)| unsafe {
            let tasks = &mut self.tasks[run.clone()];
            // A node cannot have no groups, and not every runtime can turn one off.
            let Some([graph, _]) = graph.as_ref().filter(|_| !tasks.iter().any(Task::has_no_groups)) else {
                return tasks.iter().try_for_each(|task| task.run(launcher));
            };
            for task in tasks.iter_mut().filter(|task| task.is_stale) {
                task.with_node(|node| {
                    call!(context, hipGraphExecKernelNodeSetParams(graph.handle, task.node, node.bytes()))
                })?;
                task.is_stale = false;
            }
            call!(context, hipGraphLaunch(graph.handle, *stream))
        }))
    }
}

impl KernelNode {
    fn bytes(&self) -> *const u8 {
        std::ptr::from_ref(self).cast()
    }
}

/// The graph of the launches from position `first` on; `None` if the runtime is too old to take a module's functions there.
fn build(context: &Context, tasks: &mut [Task], first: usize) -> Result<Option<[Object; 2]>> {
    // SAFETY: all handles are of this graph, and the runtime copies what it is given.
    unsafe {
        let (graph, api) = (context.own(call!(context, hipGraphCreate(_, 0))?, Hip::hipGraphDestroy), context.enter()?);
        for position in 0..tasks.len() {
            let within = tasks[position].follows.iter().filter_map(|&before| (before as usize).checked_sub(first));
            let (earlier, mut own) = (Vec::from_iter(within.map(|before| tasks[before].node)), 0);
            let add = |node: &KernelNode| {
                api.hipGraphAddKernelNode(&mut own, graph.handle, earlier.as_ptr(), earlier.len(), node.bytes())
            };
            match tasks[position].with_node(add) {
                status if status == hipErrorInvalidDeviceFunction => return Ok(None),
                status => api.check("hipGraphAddKernelNode", status)?,
            }
            (tasks[position].node, tasks[position].is_stale) = (own, false);
        }
        let executable = call!(context, hipGraphInstantiate(_, graph.handle, null_mut(), null_mut(), 0))?;
        Ok(Some([context.own(executable, Hip::hipGraphExecDestroy), graph]))
    }
}
