//! Where the run's time goes. Whatever is timed records it here, warm-up and tuning included.

use std::{cell::RefCell, collections::BTreeMap, fmt::Display};

use crate::{
    cluster::world::Group,
    report::{Calls, Spent},
};

#[derive(Default, serde::Serialize, serde::Deserialize)]
struct TimeAccount {
    compute: f64,
    communication: f64,
    calls: BTreeMap<String, Calls>,
}

thread_local! {
    static ACCOUNT: RefCell<TimeAccount> = RefCell::default();
}

impl TimeAccount {
    fn add_calls(&mut self, more: Calls, weight: f64) {
        let none = Calls { call: more.call.clone(), count: 0.0, bytes: 0.0, seconds: 0.0 };
        let sum = self.calls.entry(more.call).or_insert(none);
        sum.count += weight * more.count;
        sum.bytes += weight * more.bytes;
        sum.seconds += weight * more.seconds;
    }
}

/// Records seconds in kernels, and seconds in transfers while no kernel ran.
pub fn spend(compute: f64, communication: f64) {
    ACCOUNT.with_borrow_mut(|account| {
        account.compute += compute;
        account.communication += communication;
    });
}

/// Records `calls` calls of one kind, each of `bytes`, which took `seconds` in all.
pub fn count(call: impl Display, calls: usize, bytes: usize, seconds: f64) {
    let more =
        Calls { call: call.to_string(), count: calls as f64, bytes: calls as f64 * bytes as f64, seconds };
    ACCOUNT.with_borrow_mut(|account| account.add_calls(more, 1.0));
}

/// The mean over the ranks, on rank 0, for a run that took `seconds`. All ranks must call it.
pub fn close(all: &Group, seconds: f64) -> Option<Spent> {
    let weight = (all.size() as f64).recip();
    let mut mean = TimeAccount::default();
    for own in all.gather(&ACCOUNT.take())? {
        mean.compute += weight * own.compute;
        mean.communication += weight * own.communication;
        for calls in own.calls.into_values() {
            mean.add_calls(calls, weight);
        }
    }
    let TimeAccount { compute, communication, calls } = mean;
    let other = (seconds - compute - communication).max(0.0);
    Some(Spent { compute, communication, other, calls: calls.into_values().collect() })
}
