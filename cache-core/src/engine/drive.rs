//! Takes one call through the engine's steps in the foreground.
//!
//! It is a state machine that is lent the loader for each poll. So it is compiled once, and the
//! caller's future is `Send` exactly if the loader is.

use std::any::Any;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::BoxFuture;

use super::{Engine, Hit, Kept, Soon, Step, Ticket};
use crate::value::Erased;

/// The caller's loader, which holds on to its own result.
pub(crate) trait Origin {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()>;

    /// What it gave, once it is ready.
    fn result(&self, engine: &Engine) -> Loaded<'_>;
}

pub(crate) enum Loaded<'a> {
    Value(&'a dyn Any),
    Failed { may_stand_in: bool },
}

/// What the caller is to return.
pub(crate) enum End {
    Cached(Erased),
    /// Its loader's result. An error comes in the same poll as it was made in.
    Own,
    TimedOut,
}

pub(crate) enum Driver {
    Beginning(Soon<Step>),
    /// Asking for the turn to refresh this value.
    Acquiring(BoxFuture<'static, Result<Ticket, Hit>>),
    Loading(Ticket),
    Filling(Soon<Kept>),
    Ended,
}

impl Driver {
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>, loader: &mut dyn Origin) -> Poll<End> {
        loop {
            *self = match self {
                Self::Beginning(step) => match ready!(step.poll_unpin(cx)) {
                    Step::Load(ticket) => Self::Loading(ticket),
                    Step::Hit(hit) => return Poll::Ready(End::Cached(hit.value)),
                    Step::Stale(stale, refresh) => Self::Acquiring(Box::pin(
                        refresh.acquire().map(|turn| turn.map_err(|newer| newer.unwrap_or(stale))),
                    )),
                    Step::TimedOut => return Poll::Ready(End::TimedOut),
                },
                Self::Acquiring(turn) => match ready!(turn.poll_unpin(cx)) {
                    Ok(ticket) => Self::Loading(ticket),
                    Err(hit) => return Poll::Ready(End::Cached(hit.value)),
                },
                Self::Loading(ticket) => {
                    let outcome =
                        ready!(ticket.poll_load(cx, &mut |cx| loader.poll(cx), &|_| true));
                    let (Self::Loading(ticket), Ok(())) =
                        (std::mem::replace(self, Self::Ended), &outcome)
                    else {
                        return Poll::Ready(
                            outcome.err().map_or(End::Own, |stand_in| End::Cached(stand_in.value)),
                        );
                    };
                    match loader.result(ticket.engine()) {
                        Loaded::Value(value) => Self::Filling(ticket.fill(value)),
                        Loaded::Failed { may_stand_in } => {
                            return Poll::Ready(
                                ticket
                                    .fail(may_stand_in)
                                    .map_or(End::Own, |hit| End::Cached(hit.value)),
                            );
                        }
                    }
                }
                Self::Filling(filling) => return filling.poll_unpin(cx).map(|_| End::Own),
                Self::Ended => return Poll::Pending,
            };
        }
    }
}
