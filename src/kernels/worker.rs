//! The state that the threads of one context share while they run an operation together.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::activations::{InputGroup, QuantizeKernel};
use super::encoding::{Encoding, GROUP_SIZE};
use super::output::Output;
use super::routing::{ContentId, RouteKey, RouteTable, Routing};
use super::simd::InstructionSet;

pub struct WorkerGroup {
    instructions: InstructionSet,
    states: Box<[WorkerState]>,
    input_groups: UnsafeCell<Vec<InputGroup>>,
    row_scales: UnsafeCell<Vec<f32>>,
    routes: UnsafeCell<RouteTable>,
}

// SAFETY: the cells are accessed only through `Worker`, under the conditions of `WorkerGroup::join`.
unsafe impl Sync for WorkerGroup {}

#[derive(Default)]
struct WorkerState {
    /// How many of this worker's tasks are claimed. Operations alternate, so one counter is reset while the other is used.
    claimed_counts: [CachePadded<AtomicUsize>; 2],
    local: CachePadded<UnsafeCell<LocalState>>,
}

#[derive(Default)]
#[repr(align(128))]
struct CachePadded<T>(T);

/// Equal in all workers, so that they take the same branches without communicating.
#[derive(Default)]
struct LocalState {
    operation_count: usize,
    group_capacity: usize,
    row_capacity: usize,
    input_key: Option<(ContentId, Encoding)>,
    route_key: Option<RouteKey>,
}

/// What the workers compute together before a matrix multiplication.
#[derive(Clone, Copy)]
pub(super) struct PreparedInputs<'a> {
    /// Indexed by group, then input row.
    pub groups: &'a [InputGroup],
    pub row_scales: &'a [f32],
    pub routes: &'a RouteTable,
}

impl WorkerGroup {
    pub fn new(instructions: InstructionSet, thread_count: usize) -> Self {
        Self {
            instructions,
            states: (0..thread_count).map(|_| WorkerState::default()).collect(),
            input_groups: UnsafeCell::default(),
            row_scales: UnsafeCell::default(),
            routes: UnsafeCell::default(),
        }
    }

    /// Returns one thread's handle for the next operation.
    ///
    /// # Safety
    /// Each of the group's threads joins once, with its own index, and runs the same operation. `barrier` blocks a
    /// thread until all have called it. All finish an operation before any joins the next.
    pub unsafe fn join<'a>(&'a self, index: usize, barrier: &'a dyn Fn()) -> Worker<'a> {
        // SAFETY: no other thread has this index.
        let local = unsafe { &mut *self.states[index].local.0.get() };
        Worker { group: self, index, barrier, local }
    }
}

pub struct Worker<'a> {
    group: &'a WorkerGroup,
    index: usize,
    barrier: &'a dyn Fn(),
    local: &'a mut LocalState,
}

impl<'a> Worker<'a> {
    pub(super) fn instructions(&self) -> InstructionSet {
        self.group.instructions
    }

    pub(super) fn thread_count(&self) -> usize {
        self.group.states.len()
    }

    fn get_partition(&self, worker_index: usize, count: usize) -> Range<usize> {
        count * worker_index / self.thread_count()..count * (worker_index + 1) / self.thread_count()
    }

    /// Quantizes the inputs for `encoding` and builds the route table, unless the previous call's results still apply.
    /// The result is valid until this operation ends.
    pub(super) fn prepare_inputs(
        &mut self,
        inputs: &[&[f32]],
        input_id: ContentId,
        encoding: Option<Encoding>,
        routing: Routing,
    ) -> PreparedInputs<'a> {
        let route_key = routing.get_key(inputs.len());
        let mut needs_barrier = false;
        if let Some(encoding) = encoding
            && self.local.input_key.replace((input_id, encoding)) != Some((input_id, encoding))
        {
            self.quantize_inputs(inputs, encoding);
            needs_barrier = true;
        }
        if self.local.route_key.replace(route_key) != Some(route_key) {
            if self.index == 0 {
                // SAFETY: the other workers do not access the table before the barrier.
                routing.build_table(route_key.1, unsafe { &mut *self.group.routes.get() });
            }
            needs_barrier = true;
        }
        if needs_barrier {
            (self.barrier)();
        }
        let WorkerGroup { input_groups, row_scales, routes, .. } = self.group;
        // SAFETY: nothing writes the buffers until the next operation.
        unsafe {
            PreparedInputs { groups: &*input_groups.get(), row_scales: &*row_scales.get(), routes: &*routes.get() }
        }
    }

    fn quantize_inputs(&mut self, inputs: &[&[f32]], encoding: Encoding) {
        let (groups, row_scales) = (self.group.input_groups.get(), self.group.row_scales.get());
        let (row_count, group_count) = (inputs.len(), inputs.len() * inputs[0].len() / GROUP_SIZE);
        if self.local.group_capacity < group_count || self.local.row_capacity < row_count {
            self.local.group_capacity = self.local.group_capacity.max(group_count);
            self.local.row_capacity = self.local.row_capacity.max(row_count);
            if self.index == 0 {
                // SAFETY: every worker takes this branch, and the others only wait.
                unsafe {
                    (*groups).resize(self.local.group_capacity, InputGroup::default());
                    (*row_scales).resize(self.local.row_capacity, 0.0);
                }
            }
            (self.barrier)();
        }
        // SAFETY: the vectors have these lengths, each worker writes its own rows, and none reads before the barrier.
        let (groups, row_scales) = unsafe {
            (
                Output::new((*groups).as_ptr().cast_mut(), group_count),
                Output::new((*row_scales).as_ptr().cast_mut(), row_count),
            )
        };
        let rows = self.get_partition(self.index, row_count);
        self.instructions().run(QuantizeKernel { inputs, rows, encoding, groups, row_scales });
    }

    /// Runs each of `task_count` tasks on some thread, and ends the operation. A worker runs its own consecutive
    /// partition, which keeps its reads sequential, and then steals from the others.
    pub(super) fn run_tasks(self, task_count: usize, mut run_task: impl FnMut(usize)) {
        let (states, parity) = (&self.group.states, self.local.operation_count % 2);
        self.local.operation_count += 1;
        states[self.index].claimed_counts[1 - parity].0.store(0, Relaxed);
        for owner in (self.index..states.len()).chain(0..self.index) {
            let (tasks, claimed_count) =
                (self.get_partition(owner, task_count), &states[owner].claimed_counts[parity].0);
            while claimed_count.load(Relaxed) < tasks.len() {
                if let Some(index) = tasks.clone().nth(claimed_count.fetch_add(1, Relaxed)) {
                    run_task(index);
                }
            }
        }
    }
}
