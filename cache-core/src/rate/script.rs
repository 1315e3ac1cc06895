//! Requests to `rate.lua`, and its replies.

use std::time::Duration;

use super::{Demand, Grant, RateUsage, Terms};
use crate::RedisError;
use crate::redis::Remote;
use crate::redis::script::RATE;

/// What a request does to the operator's limit.
#[derive(Clone, Copy)]
pub(super) enum Override {
    Keep,
    Set(u32),
    Clear,
}

pub(super) async fn run(
    remote: &Remote,
    key: &str,
    terms: Terms,
    demand: Demand,
    change: Override,
) -> Result<(Grant, RateUsage), RedisError> {
    let change = match change {
        Override::Keep => String::new(),
        Override::Set(limit) => limit.to_string(),
        Override::Clear => "-".into(),
    };
    let request = RATE
        .on(key)
        .arg(terms.limit)
        .arg(terms.period.as_micros() as u64)
        .arg(demand.all)
        .arg(demand.patient)
        .arg(demand.patience.as_micros() as u64)
        .arg(change);
    let (admitted, wait, room_in, limit, used, overridden): (u32, u64, u64, u32, u32, u8) =
        remote.link.run(&request).await?;
    let [wait, room_in] = [wait, room_in].map(Duration::from_micros);
    Ok((
        Grant { admitted, wait, room_in },
        RateUsage { limit, period: terms.period, used, is_overridden: overridden == 1 },
    ))
}
