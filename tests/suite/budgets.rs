//! Promise 17.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cache_core::{Backend, Balances, Budget, SpendError, Taken};
use tokio::time::{Instant, sleep};

use crate::harness::*;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Quirk {
    #[default]
    None,
    Fails,
    /// It fails after it has changed the balance.
    FailsLate,
    Slow(Duration),
    GivesExtra(u64),
    Panics,
}

/// A table of balances.
#[derive(Default)]
pub struct Bank {
    balances: Mutex<HashMap<u64, u64>>,
    quirk: Mutex<Quirk>,
    statements: AtomicUsize,
}

impl Bank {
    /// Key 1 has this balance.
    pub fn with(balance: u64) -> Arc<Self> {
        let bank = Arc::<Self>::default();
        bank.set(1, balance);
        bank
    }

    pub fn set(&self, key: u64, balance: u64) {
        self.balances.lock().unwrap().insert(key, balance);
    }

    pub fn balance(&self) -> u64 {
        self.balances.lock().unwrap()[&1]
    }

    pub fn behave(&self, quirk: Quirk) {
        *self.quirk.lock().unwrap() = quirk;
    }

    fn statements(&self) -> usize {
        self.statements.load(SeqCst)
    }

    async fn run<T>(
        &self,
        key: u64,
        statement: impl FnOnce(&mut u64, Quirk) -> T,
    ) -> Result<T, Failure> {
        let quirk = *self.quirk.lock().unwrap();
        self.statements.fetch_add(1, SeqCst);
        match quirk {
            Quirk::Fails => return Err(Failure::Origin),
            Quirk::Panics => std::panic::resume_unwind(Box::new(())),
            Quirk::Slow(time) => sleep(time).await,
            _ => tokio::task::yield_now().await,
        }
        let output = statement(self.balances.lock().unwrap().entry(key).or_default(), quirk);
        if quirk == Quirk::FailsLate { Err(Failure::Origin) } else { Ok(output) }
    }
}

impl Balances<u64> for Bank {
    type Error = Failure;

    async fn take(&self, key: &u64, want: u64) -> Result<Taken, Failure> {
        self.run(*key, |balance, quirk| {
            let extra = if let Quirk::GivesExtra(extra) = quirk { extra } else { 0 };
            let amount = want.saturating_add(extra).min(*balance);
            *balance -= amount;
            Taken { amount, left: *balance }
        })
        .await
    }

    async fn give_back(&self, key: &u64, amount: u64) -> Result<(), Failure> {
        self.run(*key, |balance, _| *balance += amount).await
    }
}

type Credits = Budget<u64, Arc<Bank>>;

async fn budgets<const N: usize>(fleet: &Fleet, bank: &Arc<Bank>) -> [Credits; N] {
    let nodes = futures::future::join_all([(); N].map(|()| fleet.node())).await;
    std::array::from_fn(|at| nodes[at].budget("credits", bank.clone()))
}

/// A budget on the test's clock, whose key 1 has this balance.
fn alone(balance: u64) -> (Credits, Arc<Bank>) {
    let bank = Bank::with(balance);
    (Backend::for_tests().budget("credits", bank.clone()), bank)
}

const EXHAUSTED: Result<(), SpendError<Failure>> = Err(SpendError::Exhausted);

on_both! {
    async fn racing_nodes_spend_a_balance_to_exactly_zero_with_few_statements(fleet) {
        let bank = Bank::with(100_000);
        let nodes: [_; 3] = budgets(fleet, &bank).await;
        let spenders = (0..24).map(|at| {
            let credits = nodes[at % 3].clone();
            tokio::spawn(async move {
                let mut spent = 0;
                while credits.spend(&1, 1).await.is_ok() {
                    spent += 1;
                    tokio::task::yield_now().await;
                }
                spent
            })
        });
        assert_eq!((all(spenders).await.iter().sum::<u64>(), bank.balance()), (100_000, 0));
        assert!(bank.statements() < 1000, "{}", bank.statements());
    }

    async fn what_another_node_holds_is_recalled_before_a_refusal(fleet) {
        for _ in 0..5 {
            let bank = Bank::with(10_000);
            let [a, b] = budgets(fleet, &bank).await;
            for _ in 0..300 {
                a.spend(&1, 1).await.unwrap();
            }
            assert!(bank.balance() < 9700);
            assert_eq!((b.spend(&1, 9700).await, a.spend(&1, 1).await), (Ok(()), EXHAUSTED));
        }
    }

    async fn what_a_hold_refunds_after_a_recall_is_recalled_too(fleet) {
        let bank = Bank::with(1000);
        let [a, b, c] = budgets(fleet, &bank).await;
        let hold = a.reserve(&1, 900).await.unwrap();
        assert_eq!(b.spend(&1, 200).await, EXHAUSTED);
        hold.settle(10);
        sleep(ms(300)).await;
        assert_eq!(c.spend(&1, 990).await, Ok(()));
    }

    async fn a_shutdown_gives_everything_back(fleet) {
        let (bank, node) = (Bank::with(10_000), fleet.node().await);
        let credits = node.budget("credits", bank.clone());
        for _ in 0..300 {
            credits.spend(&1, 1).await.unwrap();
        }
        let hold = credits.reserve(&1, 50).await.unwrap();
        promptly(node.shutdown()).await;
        assert_eq!(bank.balance(), 9650);
        hold.settle(20);
        eventually(async || bank.balance() == 9680).await;
    }
}

on_redis! {
    async fn it_works_while_redis_is_down(fleet) {
        let bank = Bank::with(5000);
        let [a, b] = budgets(fleet, &bank).await;
        fleet.redis_mut().stop();
        let mut spent = 0;
        while spent < 5000 {
            for credits in [&a, &b] {
                spent += u64::from(credits.spend(&1, 1).await.is_ok());
            }
            tokio::task::yield_now().await;
        }
        assert_eq!((a.spend(&1, 1).await, b.spend(&1, 1).await, bank.balance()), (EXHAUSTED, EXHAUSTED, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_holds_at_most_a_second_of_spending_and_a_sixteenth_and_idle_credit_goes_back() {
    for (start, pause) in [(1_000_000, 2), (4000, 2), (1000, 700)] {
        let ((credits, bank), mut left) = (alone(start), start);
        for _ in 0..3000 / pause {
            credits.spend(&1, 1).await.unwrap();
            left -= 1;
            assert!(left - bank.balance() <= (1000 / pause + 1).min(left / 15), "{left}");
            sleep(ms(pause)).await;
        }
        assert!(bank.statements() < 40);
        sleep(secs(2) - ms(pause)).await;
        assert_eq!((bank.balance(), credits.stats().keys), (left, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn an_exhausted_key_costs_a_statement_a_second_and_a_top_up_is_seen_within_one() {
    for remainder in [0, 2] {
        let (credits, bank) = alone(remainder);
        for _ in 0..1000 {
            assert_eq!(credits.spend(&1, 3).await, EXHAUSTED);
            sleep(ms(10)).await;
        }
        assert!(bank.statements() <= 13 && bank.balance() == remainder, "{}", bank.statements());
        bank.set(1, 100);
        let topped_up = Instant::now();
        while credits.spend(&1, 3).await.is_err() {
            sleep(ms(10)).await;
        }
        assert!(topped_up.elapsed() < secs(1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_hold_spends_what_it_settles_and_never_more_than_it_has() {
    let (credits, bank) = alone(1000);
    let hold = credits.reserve(&1, 900).await.unwrap();
    assert_eq!(credits.spend(&1, 101).await, EXHAUSTED);
    assert_eq!((hold.amount(), hold.settle(320)), (900, 0));
    drop(credits.reserve(&1, 680).await.unwrap());
    assert_eq!(credits.reserve(&1, 80).await.unwrap().settle(100), 20);
    let long = credits.reserve(&1, 600).await.unwrap();
    sleep(MINUTE).await;
    drop((long, credits));
    sleep(secs(2)).await;
    assert_eq!((bank.balance(), Arc::strong_count(&bank)), (600, 1));
}

#[tokio::test(start_paused = true)]
async fn what_a_long_hold_refunds_can_be_spent_at_once() {
    let (credits, bank) = alone(1000);
    let hold = credits.reserve(&1, 1000).await.unwrap();
    sleep(secs(10)).await;
    bank.behave(Quirk::Slow(ms(100)));
    hold.settle(100);
    sleep(ms(1)).await;
    bank.behave(Quirk::None);
    assert_eq!(credits.spend(&1, 900).await, Ok(()));
}

#[tokio::test(start_paused = true)]
async fn zero_and_the_largest_amounts_make_and_lose_nothing() {
    let (credits, bank) = alone(1000);
    assert_eq!((credits.spend(&2, 0).await, bank.statements()), (Ok(()), 0));
    let (huge, small, other) = tokio::join!(
        credits.spend(&1, u64::MAX),
        credits.spend(&1, 5),
        credits.spend(&1, u64::MAX - 1)
    );
    assert_eq!((huge, small, other, bank.balance()), (EXHAUSTED, Ok(()), EXHAUSTED, 995));

    let (credits, bank) = alone(u64::MAX);
    let hold = credits.reserve(&1, u64::MAX).await.unwrap();
    hold.settle(1);
    assert_eq!(credits.spend(&1, u64::MAX).await, EXHAUSTED);
    assert_eq!(credits.spend(&1, u64::MAX - 1).await, Ok(()));
    assert_eq!((bank.balance(), credits.stats().in_doubt), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_statement_whose_outcome_is_unknown_is_counted_and_logged_and_never_repeated() {
    let ((credits, bank), log) = (alone(1000), Log::start(tracing::Level::ERROR));
    bank.behave(Quirk::FailsLate);
    let failed = Err(SpendError::Store(Failure::Origin.into()));
    assert_eq!(tokio::join!(credits.spend(&1, 7), credits.spend(&1, 4)), (failed.clone(), failed));
    bank.behave(Quirk::None);
    drop(credits.reserve(&1, 30).await.unwrap());
    bank.behave(Quirk::Fails);
    sleep(MINUTE).await;
    assert_eq!((bank.statements(), bank.balance(), credits.stats().in_doubt), (3, 959, 41));
    assert_eq!(log.text().matches("credit may be lost").count(), 2);
    bank.behave(Quirk::Panics);
    assert_eq!(credits.spend(&1, 1).await, Err(SpendError::NoAnswer));
}

#[tokio::test(start_paused = true)]
async fn credit_that_comes_late_or_unasked_or_for_a_cancelled_spend_goes_back() {
    let (credits, bank) = alone(1000);
    bank.behave(Quirk::Slow(secs(20)));
    let asked = Instant::now();
    assert_eq!((credits.spend(&1, 7).await, asked.elapsed()), (Err(SpendError::NoAnswer), secs(5)));
    bank.behave(Quirk::Slow(ms(100)));
    assert!(tokio::time::timeout(ms(50), credits.spend(&1, 9)).await.is_err());
    sleep(secs(3)).await;
    bank.behave(Quirk::GivesExtra(500));
    assert_eq!((credits.spend(&1, 1).await, bank.balance()), (Ok(()), 999));
    sleep(secs(20)).await;
    assert_eq!((bank.balance(), credits.stats().in_doubt), (999, 0));

    bank.behave(Quirk::Slow(60 * MINUTE));
    assert_eq!(credits.spend(&1, 7).await, Err(SpendError::NoAnswer));
    sleep(MINUTE).await;
    assert_eq!(credits.stats().in_doubt, 7);
}

#[tokio::test(start_paused = true)]
async fn keys_are_bounded_in_memory() {
    let (credits, bank) = alone(0);
    let credits = credits.max_keys(100);
    for key in 0..3000 {
        bank.set(key, key % 2);
        assert_eq!(credits.spend(&key, 1).await.is_ok(), key % 2 == 1);
        assert!(credits.stats().keys <= 102);
    }
}
