//! Ending a job that has stalled or crashed, with the report saved and the ranks at fault named.
//!
//! Each rank has one watchdog thread, from before MPI starts. It fires once: when a phase outlasts its timeout, when
//! its rank crashes or, on rank 0, when another rank has crashed or a signal asks the job to stop. It then learns the
//! ranks at fault from the [`RollCall`], and hands them to the callback that saves the report. Until then, rank 0's
//! also passes on the notes of ranks that cannot use MPI in the middle of a case.

use std::{
    io,
    path::Path,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use super::{
    Group, abort, crash, launcher,
    roll_call::{Answer, RollCall},
};
use crate::{
    error::{self, Exit},
    files::signals::{self, Deferred},
    profiling::progress,
    report::{Lost, Outcome},
};

const THREAD_NAME: &str = "watchdog";
const TICK: Duration = Duration::from_millis(100);
/// How long a rank leaves it to a better informed one to end the job.
const PRECEDENCE: Duration = Duration::from_secs(5);
/// After this long the job ends even if the file system has stopped answering.
const LONGEST_ENDING: Duration = Duration::from_secs(240);

/// Why a run ended early.
pub struct Interruption {
    pub outcome: Outcome,
    pub lost: Vec<Lost>,
}

type Rescue = Arc<dyn Fn(Interruption) + Send + Sync>;
type NoteReader = Arc<dyn Fn(Vec<String>) + Send + Sync>;

#[derive(Clone)]
struct Phase {
    /// `None` while rank 0 saves the report, when a delay is no host's fault.
    name: Option<String>,
    began: Instant,
    seconds: f64,
}

impl Phase {
    fn is_overdue(&self) -> bool {
        self.began.elapsed().as_secs_f64() > self.seconds
    }
}

#[derive(Clone)]
struct State {
    phase: Option<Phase>,
    /// From when MPI is up.
    roll_call: Option<Arc<RollCall>>,
    /// While there is a report to save.
    rescue: Option<Rescue>,
    /// On rank 0, while there is a report to add notes to.
    note_reader: Option<NoteReader>,
    /// Why this rank is failing.
    crash: Option<String>,
}

static STATE: Mutex<State> =
    Mutex::new(State { phase: None, roll_call: None, rescue: None, note_reader: None, crash: None });
/// On rank 0, it keeps a signal such as SIGTERM waiting while there is a report to save.
static STOP: Mutex<Option<Deferred>> = Mutex::new(None);
static HAS_LEFT_NOTE: AtomicBool = AtomicBool::new(false);
static HAS_FIRED: AtomicBool = AtomicBool::new(false);
static CRASH_IS_RECORDED: AtomicBool = AtomicBool::new(false);
/// How many [`Waiting`] exist.
static WAITS: AtomicUsize = AtomicUsize::new(0);

/// While it lives, this rank answers a roll call as one that is waiting for others.
pub struct Waiting(());

pub fn waiting() -> Waiting {
    WAITS.fetch_add(1, Ordering::Relaxed);
    Waiting(())
}

impl Drop for Waiting {
    fn drop(&mut self) {
        WAITS.fetch_sub(1, Ordering::Relaxed);
    }
}

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn defer_stop(deferred: Option<Deferred>) {
    *STOP.lock().unwrap_or_else(PoisonError::into_inner) = deferred;
}

/// The process's watchdog. Dropping it ends its timeouts.
pub struct Watchdog(());

impl Watchdog {
    /// Call it once.
    pub fn start() -> io::Result<Self> {
        thread::Builder::new().name(THREAD_NAME.to_owned()).spawn(watch).map(|_| Self(()))
    }

    /// Holds any roll call of `all` under `folder`, which their hosts should share. All ranks must call it.
    pub fn join(&self, all: &Group, folder: &Path) {
        let roll_call = Arc::new(RollCall::new(all, folder));
        state().roll_call = Some(roll_call);
    }

    /// Starts a phase that may take so many seconds. Call it just after the ranks have met.
    pub fn expect(&self, name: &str, seconds: f64) {
        self.begin(Some(name.to_owned()), seconds);
    }

    /// Starts a phase in which rank 0 saves the report. All ranks must call it.
    pub fn expect_saving(&self, all: &Group, seconds: f64) {
        all.idle_barrier();
        self.begin(None, seconds);
    }

    fn begin(&self, name: Option<String>, seconds: f64) {
        let mut state = state();
        // Other ranks have begun the roll call, and one that went on would be missing from it.
        if HAS_FIRED.load(Ordering::SeqCst) || state.phase.as_ref().is_some_and(Phase::is_overdue) {
            drop(state);
            await_the_end();
        }
        state.phase = Some(Phase { name, began: Instant::now(), seconds });
    }

    /// Sets how to save the report if the run ends early. Only one rank's callback runs: rank 0's, if it can.
    pub fn on_interruption(&self, rescue: impl Fn(Interruption) + Send + Sync + 'static) {
        let mut state = state();
        state.rescue = Some(Arc::new(rescue));
        crash::catch();
        defer_stop(state.is_root().then(Deferred::begin));
    }

    /// Sets what rank 0 does with each [`tell_root`].
    pub fn on_notes(&self, read: impl Fn(Vec<String>) + Send + Sync + 'static) {
        state().note_reader = Some(Arc::new(read));
    }

    /// Withdraws the callbacks, once the report is complete.
    pub fn forget_report(&self) {
        state().rescue = None;
        state().note_reader = None;
        defer_stop(None);
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        state().phase = None;
        self.forget_report();
        if let Some(roll_call) = state().roll_call.as_ref().filter(|_| HAS_LEFT_NOTE.load(Ordering::SeqCst)) {
            roll_call.close();
        }
    }
}

/// Passes a note to rank 0, from any thread and without waiting for it.
pub fn tell_root(note: String) -> io::Result<()> {
    let State { note_reader, roll_call, .. } = state().clone();
    match (note_reader, roll_call) {
        (Some(read), _) => read(vec![note]),
        (None, Some(roll_call)) => {
            HAS_LEFT_NOTE.store(true, Ordering::SeqCst);
            roll_call.leave_note(&note)?;
        }
        (None, None) => {}
    }
    Ok(())
}

fn await_the_end() -> ! {
    let _waiting = waiting();
    loop {
        thread::park();
    }
}

fn say(message: &str) {
    progress::end();
    error::say(format!("tpbench: {message}"));
}

/// Says something about this rank, and names it if the job has others.
fn say_of_this_rank(message: &str) {
    let rank = launcher::rank().filter(|_| launcher::ranks() > Some(1));
    let who = rank.map(|rank| format!("rank {rank} on {}: ", launcher::host())).unwrap_or_default();
    say(&format!("{who}{message}"));
}

/// Ends the whole job for a failure of this rank, once the report names it.
pub fn fail(exit: Exit, cause: &str) -> ! {
    let is_watchdog = thread::current().name() == Some(THREAD_NAME);
    if !is_watchdog && HAS_FIRED.load(Ordering::SeqCst) {
        // This failure most likely follows from the one that the watchdog is recording.
        await_the_end();
    }
    say_of_this_rank(cause);
    let mut state = state();
    let is_watched = !is_watchdog && state.rescue.is_some();
    state.crash.get_or_insert_with(|| cause.to_owned());
    drop(state);
    while is_watched && !CRASH_IS_RECORDED.load(Ordering::SeqCst) {
        thread::sleep(TICK / 10);
    }
    abort(exit as u8)
}

enum Trigger {
    Timeout(Phase),
    OwnCrash(String),
    OtherRanksCrash,
    Termination,
}

impl State {
    fn trigger(&self) -> Option<Trigger> {
        let hears_crash = || {
            let roll_call = self.roll_call.as_ref().filter(|_| self.rescue.is_some());
            roll_call.is_some_and(|roll_call| roll_call.is_root() && roll_call.has_crashes())
        };
        match (crash::caught(), &self.crash, &self.phase) {
            (Some(signal), ..) => Some(Trigger::OwnCrash(format!("it received {signal}"))),
            (_, Some(cause), _) => Some(Trigger::OwnCrash(cause.clone())),
            (.., Some(phase)) if phase.is_overdue() => Some(Trigger::Timeout(phase.clone())),
            _ if hears_crash() => Some(Trigger::OtherRanksCrash),
            _ if self.rescue.is_some() && self.is_root() && signals::is_pending() => {
                Some(Trigger::Termination)
            }
            _ => None,
        }
    }

    fn is_root(&self) -> bool {
        self.roll_call
            .as_ref()
            .map_or_else(|| launcher::rank().unwrap_or(0) == 0, |roll_call| roll_call.is_root())
    }

    fn read_notes(&self) {
        if let Some((read, roll_call)) = self.note_reader.as_ref().zip(self.roll_call.as_ref()) {
            let notes = roll_call.take_notes();
            if !notes.is_empty() {
                read(notes);
            }
        }
    }

    fn save(&self, outcome: Outcome, lost: Vec<Lost>) {
        progress::end();
        if let Some(rescue) = &self.rescue {
            rescue(Interruption { outcome, lost });
        }
    }

    fn time_out(&self, phase: &Phase) {
        let answer = if WAITS.load(Ordering::Relaxed) > 0 { Answer::Waiting } else { Answer::Working };
        let name = phase.name.as_deref().unwrap_or("saving the report");
        let what = format!("{name} has not finished in {}", crate::types::units::duration(phase.seconds));
        let blame_self = || say_of_this_rank(&format!("{what}. Check this node"));
        let Some(roll_call) = self.roll_call.as_ref().filter(|_| phase.name.is_some()) else {
            let is_root = self.is_root();
            match (&phase.name, answer) {
                (None, _) if is_root => {
                    say(&format!("{what}: check its file system, or choose another --output"))
                }
                (Some(_), Answer::Working) => blame_self(),
                (Some(_), Answer::Waiting) if is_root => {
                    thread::sleep(PRECEDENCE);
                    say(&format!(
                        "{what}: check the network and that all ranks started, or raise --start-timeout"
                    ));
                }
                _ => thread::sleep(3 * PRECEDENCE),
            }
            return;
        };
        if let Some(absence) = roll_call.call(answer, &what, blame_self) {
            let flag = if self.rescue.is_some() { "--timeout" } else { "--start-timeout" };
            // The message comes first, since all that follows needs the file system.
            say(&format!("{what}: {}, or raise {flag}", absence.message));
            self.save(Outcome::TimedOut, absence.lost);
            roll_call.close();
        }
    }

    /// Has rank 0 save the report with the ranks that crashed. `own` is this rank's reason, if it is one of them.
    fn record_crashes(&self, own: Option<String>) {
        let Some(roll_call) = self.roll_call.as_ref().filter(|_| self.rescue.is_some()) else { return };
        let own = own.map(|cause| format!("crashed: {cause}"));
        if !roll_call.is_root() {
            // Rank 0 cannot be told without the folder, and the job ends either way.
            let _ = roll_call.tell_crash(&own.unwrap_or_default());
            return;
        }
        // The answer keeps the ranks that crashed from ending the job, and the pause lets more of them tell.
        let _ = roll_call.answer(Answer::Working);
        thread::sleep(2 * TICK);
        self.save(Outcome::Incomplete, roll_call.crashes(own));
        roll_call.close();
    }
}

fn watch() {
    let (state, trigger) = loop {
        thread::sleep(TICK);
        // A copy, so that the main thread never waits for a look at the file system.
        let state = state().clone();
        state.read_notes();
        if let Some(trigger) = state.trigger() {
            break (state, trigger);
        }
    };
    HAS_FIRED.store(true, Ordering::SeqCst);
    let exit = if matches!(trigger, Trigger::Timeout(_)) { Exit::Timeout } else { Exit::Broken };
    let is_root = state.is_root();
    thread::spawn(move || {
        thread::sleep(LONGEST_ENDING);
        if is_root {
            say("the job has stalled or crashed, and the report cannot be saved: check its file system");
        }
        abort(exit as u8)
    });
    match trigger {
        Trigger::Timeout(phase) => {
            state.time_out(&phase);
            abort(exit as u8);
        }
        Trigger::OwnCrash(cause) => state.record_crashes(Some(cause)),
        Trigger::OtherRanksCrash => state.record_crashes(None),
        Trigger::Termination => {
            state.save(Outcome::Incomplete, Vec::new());
            if let Some(roll_call) = &state.roll_call {
                roll_call.close();
            }
        }
    }
    // The rank that failed ends the job, with its own status or signal.
    CRASH_IS_RECORDED.store(true, Ordering::SeqCst);
    crash::release();
    defer_stop(None);
    thread::sleep(PRECEDENCE);
    abort(exit as u8)
}
