//! The task-locals that a background load takes along from the call that started it.

use futures::future::BoxFuture;
use parking_lot::RwLock;
use tokio::task::LocalKey;

type Task = BoxFuture<'static, ()>;

/// A task-local's address, and what gives a task its current value.
type Local = (usize, Box<dyn Fn(Task) -> Task + Send + Sync>);

#[derive(Default)]
pub(crate) struct Carried(RwLock<Vec<Local>>);

impl Carried {
    pub(crate) fn add<T: Clone + Send + 'static>(&self, local: &'static LocalKey<T>) {
        let (address, mut locals) = (std::ptr::from_ref(local).addr(), self.0.write());
        let carry = move |task: Task| -> Task {
            match local.try_with(T::clone) {
                Ok(value) => Box::pin(local.scope(value, task)),
                Err(_) => task,
            }
        };
        if locals.iter().all(|(known, _)| *known != address) {
            locals.push((address, Box::new(carry)));
        }
    }

    /// Runs `task` in the background, with the caller's task-locals and inside its tracing span.
    pub(crate) fn spawn(&self, mut task: Task) {
        for (_, carry) in self.0.read().iter() {
            task = carry(task);
        }
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(tracing::Instrument::in_current_span(task));
        }
    }
}
