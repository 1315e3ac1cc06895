//! The task of one account. It takes credit for those who wait, gives back what is idle or
//! recalled, and closes the account when nothing is left to remember.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::account::{Account, Accounts, Waiter};
use super::holders::Holder;
use super::pace::{Pace, TICK};
use super::statement::InFlight;
use super::{Balances, BudgetKey, SpendError};
use crate::clock::{Clock, Instant};

/// For how long a balance that was too low is believed. A top-up is seen after this.
const REFUSAL: Duration = Duration::from_millis(900);

pub(super) struct Teller<K: BudgetKey, B: Balances<K>> {
    account: Arc<Account<K, B>>,
    accounts: Arc<Accounts<K, B>>,
    holder: Holder,
    clock: Clock,
    pace: Pace,
    next_tick: Instant,
}

impl<K: BudgetKey, B: Balances<K>> Teller<K, B> {
    pub(super) fn new(account: &Arc<Account<K, B>>, accounts: &Arc<Accounts<K, B>>) -> Self {
        let holders = &account.bank.holders;
        let clock = holders.hub.node.clock.clone();
        Self {
            holder: holders.join(account.address(), &account.purse),
            account: account.clone(),
            accounts: accounts.clone(),
            pace: Pace::default(),
            next_tick: clock.now() + TICK,
            clock,
        }
    }

    pub(super) async fn run(mut self) {
        let purse = self.account.purse.clone();
        self.clock.before(self.next_tick, purse.bell.notified()).await;
        loop {
            let has_waiters = self.serve();
            if purse.is_recalled.swap(false, SeqCst) || !has_waiters && !self.may_keep_credit() {
                self.give_back(u64::MAX).await;
                self.holder.release();
            }
            if purse.credit() > 0 {
                // A hold can be refunded after a recall, and the next recall must find that credit.
                self.holder.claim().await;
            }
            if self.clock.now() >= self.next_tick {
                self.tick().await;
            }
            if has_waiters {
                Box::pin(self.take_for_waiters()).await;
            } else if self.close_if_done() {
                return;
            } else {
                self.clock.before(self.next_tick, purse.bell.notified()).await;
            }
        }
    }

    fn may_keep_credit(&self) -> bool {
        let bank = &self.account.bank;
        !bank.holders.is_shut_down.load(SeqCst) && self.accounts.len() <= bank.max_keys.load(SeqCst)
    }

    /// Answers the waiters whom the credit covers, and says whether any are left.
    fn serve(&self) -> bool {
        let (mut served, mut state) = (Vec::new(), self.account.state.lock());
        for waiter in std::mem::take(&mut state.waiters) {
            if waiter.answer.is_closed() {
                continue;
            }
            match self.account.hold(waiter.amount) {
                Some(hold) => served.push((waiter, hold)),
                None => state.waiters.push(waiter),
            }
        }
        let has_waiters = !state.waiters.is_empty();
        drop(state);
        // A hold that does not reach its caller is dropped, and refunds itself.
        served.into_iter().for_each(|(waiter, hold)| drop(waiter.answer.send(Ok(hold))));
        has_waiters
    }

    fn refuse(&self, error: &SpendError<B::Error>, is_refused: impl Fn(&Waiter<B::Error>) -> bool) {
        let refused: Vec<Waiter<_>> =
            self.account.state.lock().waiters.extract_if(.., |waiter| is_refused(waiter)).collect();
        refused.into_iter().for_each(|waiter| drop(waiter.answer.send(Err(error.clone()))));
    }

    /// How much the waiters need beyond the credit, and whether that is for all of them. It leaves
    /// out those whom the balance is known not to cover.
    fn need(&self) -> (u64, bool) {
        let (state, credit) = (self.account.state.lock(), self.account.purse.credit());
        let (mut sum, mut is_for_all) = (0_u64, true);
        for waiter in &state.waiters {
            let with_it = sum.saturating_add(waiter.amount);
            match state.left {
                Some(left) if with_it > credit.saturating_add(left) => is_for_all = false,
                _ => sum = with_it,
            }
        }
        (sum.saturating_sub(credit), is_for_all)
    }

    /// Runs one `take`. If the balance seems too low it recalls first, and refuses afterwards.
    async fn take_for_waiters(&mut self) {
        let account = self.account.clone();
        let is_short = !self.need().1;
        if is_short && !account.bank.holders.is_alone() {
            // Two nodes that each kept a part could both be refused what one of them could have had.
            self.give_back(u64::MAX).await;
            self.holder.recall().await;
        }
        let left = {
            let mut state = account.state.lock();
            state.waiters.iter_mut().for_each(|waiter| waiter.has_statement = true);
            // Asking an empty balance for all that is needed costs no more than reading it.
            state.left.take_if(|left| *left == 0);
            state.left.unwrap_or(0)
        };
        let need = self.need().0;
        let block = match !is_short && self.may_keep_credit() {
            true => self.pace.block(account.purse.credit(), left.saturating_sub(need)),
            false => 0,
        };
        if need == 0 && !is_short {
            return;
        }
        let (want, asked) = (need.saturating_add(block), self.clock.now());
        let take = tokio::time::timeout(account.bank.timeout(), account.take(want));
        let taken = match tokio::join!(self.holder.claim(), take).1 {
            Ok(Ok(Ok(taken))) => taken,
            failure => {
                account.state.lock().left = None;
                let error = failure.ok().and_then(Result::ok).and_then(Result::err);
                self.serve();
                return self
                    .refuse(&error.unwrap_or(SpendError::NoAnswer), |waiter| waiter.has_statement);
            }
        };
        self.pace.took(taken.amount);
        // A store that gives nothing is not asked again at once, whatever it says is left.
        let left = if taken.amount == 0 && want > 0 { 0 } else { taken.left };
        account.state.lock().left = Some(left);
        if self.serve() && (is_short || account.bank.holders.is_alone()) {
            self.refuse_uncovered(left, asked).await;
        }
    }

    async fn refuse_uncovered(&mut self, left: u64, asked: Instant) {
        let at_most = self.account.purse.credit().saturating_add(left);
        let is_last = {
            let mut state = self.account.state.lock();
            if state.waiters.iter().all(|waiter| waiter.amount <= at_most) {
                return;
            }
            state.refuse_until = asked + REFUSAL;
            state.waiters.iter().all(|waiter| waiter.amount > at_most)
        };
        if is_last {
            // What was taken towards a spend that fails may be the whole balance.
            self.give_back(u64::MAX).await;
            self.holder.release();
        }
        self.refuse(&SpendError::Exhausted, |waiter| waiter.amount > at_most);
    }

    async fn tick(&mut self) {
        let (now, mut idle) = (self.clock.now(), 0);
        // After a stall, more than a few ticks would change nothing.
        self.next_tick = self.next_tick.max(now - 8 * TICK);
        while self.next_tick <= now {
            self.next_tick = self.next_tick + TICK;
            idle = self.pace.tick(self.account.purse.credit());
        }
        self.give_back(idle).await;
    }

    async fn give_back(&mut self, most: u64) {
        let amount = self.account.purse.debit_up_to(most);
        if amount > 0 {
            self.pace.gave_back(amount);
            let _ =
                tokio::time::timeout(self.account.bank.timeout(), self.account.give_back(amount))
                    .await;
            let left = &mut self.account.state.lock().left;
            *left = left.map(|left| left.saturating_add(amount));
        }
    }

    fn close_if_done(&self) -> bool {
        let mut state = self.account.state.lock();
        // Beyond the map and this task, only holds and statements keep the account. A refund to a
        // closed one would race with the next account's `take`.
        let has_holds = Arc::strong_count(&self.account) > 2;
        let is_remembered =
            !self.pace.is_still() || self.clock.now() < state.refuse_until || has_holds;
        let is_done = state.waiters.is_empty()
            && self.account.purse.credit() == 0
            && !(is_remembered && self.may_keep_credit());
        if is_done {
            state.is_closed = true;
            self.accounts.pin().remove(&self.account.key);
        }
        is_done
    }
}

/// If the runtime stops, the credit is lost as in a crash, and the next caller opens a new account.
impl<K: BudgetKey, B: Balances<K>> Drop for Teller<K, B> {
    fn drop(&mut self) {
        let (account, mut state) = (self.account.clone(), self.account.state.lock());
        if !std::mem::replace(&mut state.is_closed, true) {
            self.accounts.pin().remove(&account.key);
            state.waiters.clear();
            let (amount, what) = (
                account.purse.debit_up_to(u64::MAX),
                "the runtime ended before `Backend::shutdown`",
            );
            drop(InFlight { account, amount, what });
        }
    }
}
