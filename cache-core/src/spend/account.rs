//! One key of a budget on this node: its credit, and the callers who wait for more.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::purse::Purse;
use super::teller::Teller;
use super::{Balances, Bank, Budget, BudgetKey, Hold, SpendError};
use crate::clock::Instant;
use crate::key::Key;

pub(super) type Answer<E> = Result<Hold, SpendError<E>>;

type NowOrLater<T> = Result<T, oneshot::Receiver<T>>;

pub(super) type Accounts<K, B> =
    papaya::HashMap<K, Arc<Account<K, B>>, foldhash::fast::RandomState>;

pub(super) struct Account<K: BudgetKey, B: Balances<K>> {
    pub(super) key: K,
    pub(super) bank: Arc<Bank<B>>,
    pub(super) purse: Arc<Purse>,
    pub(super) state: Mutex<State<B::Error>>,
    runtime: Handle,
}

pub(super) struct State<E> {
    pub(super) waiters: Vec<Waiter<E>>,
    /// The balance in the store, as far as this node knows it.
    pub(super) left: Option<u64>,
    /// Until then, a spend that `left` cannot cover is refused without a statement.
    pub(super) refuse_until: Instant,
    /// A closed account has left the map, and takes neither credit nor waiters.
    pub(super) is_closed: bool,
}

pub(super) struct Waiter<E> {
    pub(super) amount: u64,
    /// Whether a statement has been run for it, whose failure it shares.
    pub(super) has_statement: bool,
    pub(super) answer: oneshot::Sender<Answer<E>>,
}

/// What a [`Hold`] returns credit to.
pub(super) trait Refund: Send + Sync {
    fn refund(self: Arc<Self>, amount: u64);
}

impl<K: BudgetKey, B: Balances<K>> Budget<K, B> {
    /// The key's account, which is opened if there is none. It may close at any moment.
    pub(super) fn account(&self, key: &K, runtime: &Handle) -> Arc<Account<K, B>> {
        let accounts = self.accounts.pin();
        if let Some(account) = accounts.get(key) {
            return account.clone();
        }
        let state = State {
            waiters: Vec::new(),
            left: None,
            refuse_until: Instant::LONG_AGO,
            is_closed: false,
        };
        let account = Arc::new(Account {
            key: key.clone(),
            bank: self.bank.clone(),
            purse: Arc::default(),
            state: state.into(),
            runtime: runtime.clone(),
        });
        match accounts.try_insert(key.clone(), account.clone()) {
            Ok(_) => drop(account.spawn(Teller::new(&account, &self.accounts).run())),
            Err(taken) => return taken.current.clone(),
        }
        account
    }
}

impl<K: BudgetKey, B: Balances<K>> Account<K, B> {
    /// The key as notices and logs have it. All that cannot be serialized share one.
    pub(super) fn address(&self) -> Key {
        Key::encode(&self.key, None).unwrap_or_else(|_| Key::any())
    }

    pub(super) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.bank.holders.tasks.spawn_on(task, &self.runtime)
    }

    /// Takes `amount` from the node's credit, if that has it.
    #[inline]
    pub(super) fn hold(self: &Arc<Self>, amount: u64) -> Option<Hold> {
        self.purse.debit(amount).then(|| Hold { amount, account: Some(self.clone()) })
    }

    /// The answer for a caller whom the credit did not cover, or the place to wait for it. Gives
    /// `None` if the account has closed.
    pub(super) fn ask(self: &Arc<Self>, amount: u64) -> Option<NowOrLater<Answer<B::Error>>> {
        let mut state = self.state.lock();
        if state.is_closed {
            return None;
        } else if let Some(hold) = self.hold(amount) {
            return Some(Ok(Ok(hold)));
        }
        let at_most = self.purse.credit().saturating_add(state.left.unwrap_or(u64::MAX));
        if amount > at_most && self.bank.holders.hub.node.clock.now() < state.refuse_until {
            return Some(Ok(Err(SpendError::Exhausted)));
        }
        let (answer, answered) = oneshot::channel();
        state.waiters.push(Waiter { amount, has_statement: false, answer });
        self.purse.bell.notify_one();
        Some(Err(answered))
    }

    /// Adds to the node's credit. What a closed or full account cannot take goes to the store.
    pub(super) fn deposit(self: &Arc<Self>, amount: u64) {
        let state = self.state.lock();
        let is_added = amount == 0 || !state.is_closed && self.purse.add(amount);
        if is_added && (!state.waiters.is_empty() || self.purse.claim.load(SeqCst) == 0) {
            self.purse.bell.notify_one();
        }
        drop(state);
        if !is_added {
            self.give_back(amount);
        }
    }
}

impl<K: BudgetKey, B: Balances<K>> Refund for Account<K, B> {
    fn refund(self: Arc<Self>, amount: u64) {
        self.deposit(amount);
    }
}
