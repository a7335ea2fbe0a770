//! Pinned threads that can start a task within a microsecond.
//!
//! Waking a thread takes as long as a GEMM of several MFLOP. So a thread spins for a moment before it sleeps, as those of
//! OpenMP and of a BLAS do, and the caller stands in for the thread whose core it is on. rayon's `broadcast` does neither.

use std::{
    hint, io, mem,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, Thread},
    time::{Duration, Instant},
};

/// Long enough to bridge the gap between two kernels in a row.
const SPIN: Duration = Duration::from_micros(300);

struct Order {
    task: &'static (dyn Fn(usize) + Sync),
    index: usize,
    caller: Thread,
}

/// Each has cache lines to itself.
#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    /// Set by the caller once the order is there, and cleared by the worker once it is carried out.
    is_busy: AtomicBool,
    /// Without one, the worker ends.
    order: Mutex<Option<Order>>,
}

struct Worker {
    thread: Thread,
    mailbox: Arc<Mailbox>,
    cpu: Option<i32>,
}

pub struct Crew {
    /// Locked for the length of a task.
    workers: Mutex<Vec<Worker>>,
    spin: Duration,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn current_cpu() -> i32 {
    // SAFETY: the call has no preconditions.
    unsafe { libc::sched_getcpu() }
}

/// Whoever makes `is_done` true must then unpark this thread.
fn wait(spin: Duration, is_done: impl Fn() -> bool) {
    let began = Instant::now();
    while !is_done() {
        if began.elapsed() < spin { hint::spin_loop() } else { thread::park() }
    }
}

impl Worker {
    fn start(index: usize, spin: Duration) -> io::Result<Self> {
        let mailbox = Arc::<Mailbox>::default();
        let own = Arc::clone(&mailbox);
        let serve = move || {
            loop {
                wait(spin, || own.is_busy.load(Ordering::Acquire));
                let Some(Order { task, index, caller }) = lock(&own.order).take() else { return };
                task(index);
                own.is_busy.store(false, Ordering::Release);
                caller.unpark();
            }
        };
        let thread = thread::Builder::new().name(format!("tpbench-{index}")).spawn(serve)?.thread().clone();
        Ok(Self { thread, mailbox, cpu: None })
    }

    fn post(&self, order: Option<Order>) {
        *lock(&self.mailbox.order) = order;
        self.mailbox.is_busy.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.post(None);
    }
}

impl Crew {
    /// Each thread first calls `pin` with its index.
    pub fn new(threads: usize, pin: &(dyn Fn(usize) + Sync)) -> io::Result<Self> {
        let has_own_cores = thread::available_parallelism().is_ok_and(|cores| threads <= cores.get());
        let spin = if has_own_cores { SPIN } else { Duration::ZERO };
        let workers = (0..threads).map(|index| Worker::start(index, spin)).collect::<io::Result<_>>()?;
        let crew = Self { workers: Mutex::new(workers), spin };
        let cpus = crew.each(threads, |index| {
            pin(index);
            current_cpu()
        });
        for (worker, cpu) in lock(&crew.workers).iter_mut().zip(cpus) {
            worker.cpu = Some(cpu);
        }
        Ok(crew)
    }

    /// Runs `task` on `count` evenly spaced threads, each with its index among those. A task must not call this.
    pub fn each<T: Send>(&self, count: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let outcomes: Vec<Mutex<Option<thread::Result<T>>>> = (0..count).map(|_| Mutex::default()).collect();
        let run = |index: usize| {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| task(index)));
            *lock(&outcomes[index]) = Some(outcome);
        };
        // SAFETY: nothing below unwinds, and no worker uses the task once it has cleared `is_busy`, which is awaited.
        let task =
            unsafe { mem::transmute::<&(dyn Fn(usize) + Sync), &'static (dyn Fn(usize) + Sync)>(&run) };
        let workers = lock(&self.workers);
        assert!(count <= workers.len());
        let chosen = (0..count).map(|index| &workers[(index * workers.len()).div_ceil(count)]);
        let cpu = Some(current_cpu());
        let own = chosen.clone().position(|worker| worker.cpu == cpu);
        for (index, worker) in chosen.clone().enumerate().filter(|&(index, _)| Some(index) != own) {
            worker.post(Some(Order { task, index, caller: thread::current() }));
        }
        if let Some(index) = own {
            run(index);
        }
        wait(self.spin, || chosen.clone().all(|worker| !worker.mailbox.is_busy.load(Ordering::Acquire)));
        let outcomes = outcomes.iter().filter_map(|outcome| lock(outcome).take());
        outcomes.map(|outcome| outcome.unwrap_or_else(|cause| panic::resume_unwind(cause))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_index_runs_once_whether_the_threads_spin_or_sleep() {
        for threads in [2, 5] {
            let crew = Crew::new(threads, &|_| {}).unwrap();
            for round in 0..200 {
                if round % 50 == 0 {
                    thread::sleep(2 * SPIN);
                }
                let count = 1 + round % threads;
                assert_eq!(crew.each(count, |index| round + index), Vec::from_iter(round..round + count));
            }
        }
    }

    #[test]
    fn each_thread_pins_itself_and_some_of_them_are_evenly_spaced() {
        let name = || thread::current().name().unwrap().to_owned();
        let crew = Crew::new(6, &|index| assert_eq!(name(), format!("tpbench-{index}"))).unwrap();
        lock(&crew.workers).iter_mut().for_each(|worker| worker.cpu = None);
        assert_eq!(crew.each(3, |_| name()), ["tpbench-0", "tpbench-2", "tpbench-4"]);
    }

    #[test]
    fn a_panic_reaches_the_caller_after_the_other_threads_have_finished() {
        let crew = Crew::new(3, &|_| {}).unwrap();
        let has_finished = AtomicBool::new(false);
        let task = |index| {
            assert_eq!(index, 1);
            thread::sleep(10 * SPIN);
            has_finished.store(true, Ordering::Relaxed);
        };
        assert!(panic::catch_unwind(AssertUnwindSafe(|| crew.each(3, task))).is_err());
        assert!(has_finished.load(Ordering::Relaxed));
        assert_eq!(crew.each(3, |index| index), [0, 1, 2]);
    }
}
