//! The CPU's other queues: a FIFO of tasks that make progress only when polled.

use std::{cell::RefCell, collections::VecDeque};

/// Advances some work without blocking, and says whether it is done.
type Task = Box<dyn FnMut() -> bool>;

/// Tasks run one after another, as on a GPU's stream.
#[derive(Default)]
pub struct Background(RefCell<VecDeque<Task>>);

impl Background {
    pub fn push(&self, task: impl FnMut() -> bool + 'static) {
        self.0.borrow_mut().push_back(Box::new(task));
        self.advance();
    }

    pub fn is_idle(&self) -> bool {
        self.0.borrow().is_empty()
    }

    /// Goes as far as the tasks can without waiting.
    pub fn advance(&self) {
        let mut tasks = self.0.borrow_mut();
        while tasks.front_mut().is_some_and(|task| task()) {
            tasks.pop_front();
        }
    }

    pub fn advance_until(&self, done: impl Fn() -> bool) {
        while !done() {
            self.advance();
        }
    }
}
