//! The locks and atomics of flights, tags and the local tier. Unit tests get shuttle's, so that it
//! can try their interleavings.

#[cfg(not(test))]
pub(crate) use std::{sync::atomic, thread_local};

#[cfg(not(test))]
pub(crate) use parking_lot::Mutex;
#[cfg(test)]
pub(crate) use shuttle::{sync::atomic, thread_local};

#[cfg(test)]
#[derive(Default)]
pub(crate) struct Mutex<T>(shuttle::sync::Mutex<T>);

#[cfg(test)]
impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap()
    }

    pub(crate) fn lock(&self) -> shuttle::sync::MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }
}

/// Runs `test` under this many seeded schedules.
#[cfg(test)]
pub(crate) fn explore(schedules: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut config = shuttle::Config::new();
    (config.max_steps, config.stack_size) = (shuttle::MaxSteps::None, 1 << 20);
    (config.silence_warnings, config.failure_persistence) =
        (true, shuttle::FailurePersistence::Print);
    shuttle::Runner::new(shuttle::scheduler::RandomScheduler::new_from_seed(1, schedules), config)
        .run(test);
}
