//! A body that holds a permit.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use cache_core::Permit;
use http_body::{Body, Frame, SizeHint};
use pin_project::pin_project;

/// The body of a response from a limit or a budget. It keeps any permit until it ends or is dropped.
#[pin_project]
pub struct LimitedBody<B> {
    /// A refusal has none.
    #[pin]
    inner: Option<B>,
    permit: Option<Permit>,
}

impl<B: Body> LimitedBody<B> {
    pub(crate) fn new(inner: B, permit: Option<Permit>) -> Self {
        Self { permit: permit.filter(|_| !inner.is_end_stream()), inner: Some(inner) }
    }
}

impl<B> Default for LimitedBody<B> {
    fn default() -> Self {
        Self { inner: None, permit: None }
    }
}

impl<B: Body> Body for LimitedBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let this = self.project();
        let Some(mut inner) = this.inner.as_pin_mut() else { return Poll::Ready(None) };
        let frame = ready!(inner.as_mut().poll_frame(cx));
        if !matches!(&frame, Some(Ok(frame)) if frame.is_data()) || inner.is_end_stream() {
            *this.permit = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.as_ref().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.as_ref().map_or(SizeHint::with_exact(0), B::size_hint)
    }
}

impl<B> fmt::Debug for LimitedBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimitedBody").field("permit", &self.permit).finish_non_exhaustive()
    }
}
