//! The balance that a round's nodes spend from. A few of its statements fail, before or after they commit.

use std::sync::Mutex;

use cache_core::{Balances, Taken};
use fastrand::Rng;

use crate::ms;

pub struct Bank(Mutex<(u64, Rng)>);

impl Bank {
    pub fn new(rng: Rng) -> Self {
        Self(Mutex::new((0, rng)))
    }

    pub fn top_up(&self, amount: u64) {
        self.0.lock().unwrap().0 += amount;
    }

    pub fn balance(&self) -> u64 {
        self.0.lock().unwrap().0
    }

    async fn run<T>(&self, statement: impl FnOnce(&mut u64) -> T) -> Result<T, ()> {
        let luck = self.0.lock().unwrap().1.u64(..100);
        tokio::time::sleep(ms(luck % 3)).await;
        if luck == 0 {
            return Err(());
        }
        let output = statement(&mut self.0.lock().unwrap().0);
        if luck == 1 { Err(()) } else { Ok(output) }
    }
}

impl Balances<()> for Bank {
    type Error = ();

    async fn take(&self, (): &(), want: u64) -> Result<Taken, ()> {
        self.run(|balance| {
            let amount = want.min(*balance);
            *balance -= amount;
            Taken { amount, left: *balance }
        })
        .await
    }

    async fn give_back(&self, (): &(), amount: u64) -> Result<(), ()> {
        self.run(|balance| *balance += amount).await
    }
}
