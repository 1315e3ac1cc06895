//! Finds limits by name, whichever node has used them.

use super::Console;
use crate::fleet::{LimitKind, Override};
use crate::observe::LimitReport;
use crate::{Limiter, RateLimiter, RedisError};

impl Console {
    /// This node's concurrency limits, by name.
    pub fn limits(&self) -> Vec<LimitReport> {
        Limiter::reports(self.0.ledgers()).into_iter().map(|(report, _)| report).collect()
    }

    /// A concurrency limit as the code of some node has set it up, or the one for a key of it.
    pub async fn limiter(&self, name: &str, key: Option<&str>) -> Option<Limiter> {
        let ledgers = self.0.ledgers();
        let own = ledgers.tallies.find(name).map(|tally| Limiter::of_tally(ledgers, &tally));
        if own.is_some() && key.is_none() {
            return own;
        }
        let fleet = self.other_nodes().await;
        let others: Vec<_> = fleet.nodes.iter().filter_map(|node| node.terms.get(name)).collect();
        let limiter = own.or_else(|| Some(Limiter::of_terms(ledgers, name, others.first()?)))?;
        Some(match key {
            Some(key) => limiter.for_key_text(key, &others),
            None => limiter,
        })
    }

    /// A rate as the code of some node has set it up, or the one for a key of it. With it comes the
    /// limit in that code.
    pub async fn rate_limiter(&self, name: &str, key: Option<&str>) -> Option<(RateLimiter, u32)> {
        let rates = &self.0.0.rates;
        let (limit, period) = match rates.terms_of(name) {
            Some(terms) => terms,
            None => {
                let fleet = self.other_nodes().await;
                let mut reports = fleet.nodes.iter().flat_map(|node| &node.rates);
                reports.find(|rate| rate.name == name).map(|rate| (rate.limit, rate.period))?
            }
        };
        Some((rates.unlisted(name, limit, period, key), limit))
    }

    /// Up to 1,000 keys of limits that were [noted](Self::note_override).
    pub async fn overrides(&self) -> Result<Vec<Override>, RedisError> {
        self.0.member().fleet.overrides.list(self.remote()).await
    }

    /// Notes that an operator has set or reset the limit of a key, so that others can find it.
    pub async fn note_override(
        &self,
        kind: LimitKind,
        name: &str,
        key: &str,
        is_set: bool,
    ) -> Result<(), RedisError> {
        let item = Override { kind, name: name.into(), key: Self::usual_spelling(key) };
        self.0.member().fleet.overrides.note(self.remote(), item, is_set).await
    }

    /// A key's text as reports have it: `('a',7)` for `("a", 7)`.
    pub fn usual_spelling(key: &str) -> String {
        key.parse().map_or_else(|_| key.into(), |key: crate::key::Key| key.full_text())
    }
}
