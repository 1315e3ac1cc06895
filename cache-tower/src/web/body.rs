//! Reading a body as far as is reasonable, and giving back all that was read.

use std::collections::VecDeque;
use std::fmt;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use cache_core::Invalidation;
use futures::FutureExt;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use pin_project::pin_project;

/// The body of a response from a caching layer: a kept one, or the inner service's `B`.
#[pin_project]
pub struct CacheBody<B: Body>(#[pin] Kind<B>);

#[pin_project(project = Projection)]
enum Kind<B: Body> {
    Whole {
        data: Bytes,
        trailers: Option<Box<HeaderMap>>,
    },
    Untouched(#[pin] B),
    Resumed(Box<Resumed<B>>),
    /// The stream that answers a write, and what to invalidate when it ends.
    Writing(#[pin] B, Vec<Invalidation>),
}

struct Resumed<B: Body> {
    read: VecDeque<Result<Frame<Bytes>, B::Error>>,
    rest: Option<Pin<Box<B>>>,
}

impl<B: Body> CacheBody<B> {
    pub(crate) fn whole(data: Bytes, trailers: Option<Box<HeaderMap>>) -> Self {
        Self(Kind::Whole { data, trailers })
    }

    pub(crate) fn untouched(body: B) -> Self {
        Self(Kind::Untouched(body))
    }

    pub(crate) fn writing(body: B, guards: Vec<Invalidation>) -> Self {
        Self(Kind::Writing(body, guards))
    }
}

impl<B: Body> Default for CacheBody<B> {
    fn default() -> Self {
        Self::whole(Bytes::new(), None)
    }
}

impl<B: Body<Data = Bytes>> Body for CacheBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project().0.project() {
            Projection::Whole { data, .. } if !data.is_empty() => {
                Poll::Ready(Some(Ok(Frame::data(std::mem::take(data)))))
            }
            Projection::Whole { trailers, .. } => {
                Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(*trailers))))
            }
            Projection::Untouched(body) => body.poll_frame(cx),
            Projection::Writing(mut body, guards) => {
                let frame = ready!(body.as_mut().poll_frame(cx));
                let is_last = |frame: &Frame<_>| frame.is_trailers() || body.is_end_stream();
                if frame.as_ref().is_none_or(|frame| frame.as_ref().is_ok_and(is_last)) {
                    // One poll invalidates on this node, and the rest goes on in the background.
                    guards.drain(..).for_each(|guard| _ = guard.committed().now_or_never());
                }
                Poll::Ready(frame)
            }
            Projection::Resumed(body) => match (body.read.pop_front(), &mut body.rest) {
                (None, Some(rest)) => rest.as_mut().poll_frame(cx),
                (frame, _) => Poll::Ready(frame),
            },
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Whole { data, trailers } => data.is_empty() && trailers.is_none(),
            Kind::Untouched(body) | Kind::Writing(body, _) => body.is_end_stream(),
            Kind::Resumed(body) => {
                body.read.is_empty() && body.rest.as_ref().is_none_or(|rest| rest.is_end_stream())
            }
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Whole { data, trailers: None } => SizeHint::with_exact(data.len() as u64),
            Kind::Untouched(body) | Kind::Writing(body, _) => body.size_hint(),
            // With a length, HTTP/1 would send no trailers, and a body that fails would look whole.
            Kind::Whole { .. } | Kind::Resumed(_) => SizeHint::default(),
        }
    }
}

impl<B: Body> fmt::Debug for CacheBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CacheBody").finish_non_exhaustive()
    }
}

/// A request body that can be put together again after a layer has read it, as gRPC needs.
pub trait ReplayBody: Body<Data = Bytes> + Sized {
    /// A body that gives the same frames.
    fn replay(body: CacheBody<Self>) -> Self;
}

#[cfg(feature = "axum")]
impl ReplayBody for axum::body::Body {
    fn replay(body: CacheBody<Self>) -> Self {
        Self::new(body)
    }
}

#[cfg(feature = "grpc")]
impl ReplayBody for tonic::body::Body {
    fn replay(body: CacheBody<Self>) -> Self {
        Self::new(body)
    }
}

impl<E: Send + 'static> ReplayBody for http_body_util::combinators::UnsyncBoxBody<Bytes, E> {
    fn replay(body: CacheBody<Self>) -> Self {
        Self::new(body)
    }
}

/// Why the reading of a body stopped.
pub(crate) enum End {
    Whole(Bytes, Option<HeaderMap>),
    TooLarge,
    TooSlow,
    Broken,
}

pub(crate) struct Buffered<B: Body> {
    /// Gives what the original would have.
    pub(crate) body: CacheBody<B>,
    pub(crate) end: End,
}

impl<B: Body<Data = Bytes>> Buffered<B> {
    pub(crate) async fn read(body: B, max_size: usize, max_time: Duration) -> Self {
        if body.size_hint().lower() > max_size as u64 {
            return Self { body: CacheBody::untouched(body), end: End::TooLarge };
        }
        let (mut rest, mut size) = (Box::pin(body), 0_usize);
        let mut read = VecDeque::<Result<Frame<Bytes>, B::Error>>::new();
        // The timer is made only if the body makes us wait.
        let mut timeout = pin!(
            async {
                if !max_time.is_zero() {
                    tokio::time::sleep(max_time).await
                }
            }
            .fuse()
        );
        let end = loop {
            let frame = match futures::future::select(rest.frame(), timeout.as_mut()).await {
                futures::future::Either::Left((Some(frame), _)) => frame,
                futures::future::Either::Left((None, _)) => return Self::whole(read, size),
                futures::future::Either::Right(_) => break End::TooSlow,
            };
            size = size.saturating_add(
                frame.as_ref().ok().and_then(Frame::data_ref).map_or(0, Bytes::len),
            );
            let failed = frame.is_err();
            read.push_back(frame);
            if failed {
                break End::Broken;
            }
            // The count ends an endless run of empty frames.
            if size > max_size || read.len() > max_size.saturating_add(2) {
                break End::TooLarge;
            }
        };
        let rest = (!matches!(end, End::Broken)).then_some(rest);
        Self { body: CacheBody(Kind::Resumed(Box::new(Resumed { read, rest }))), end }
    }

    /// Copies the data, since a frame may be a small part of a large buffer that it keeps alive.
    fn whole(frames: VecDeque<Result<Frame<Bytes>, B::Error>>, size: usize) -> Self {
        let (mut data, mut trailers) = (Vec::with_capacity(size), None::<HeaderMap>);
        for frame in frames.into_iter().flatten() {
            match frame.into_data() {
                Ok(chunk) => data.extend_from_slice(&chunk),
                Err(frame) => trailers
                    .get_or_insert_default()
                    .extend(frame.into_trailers().unwrap_or_default()),
            }
        }
        let data = Bytes::from(data);
        Self {
            body: CacheBody::whole(data.clone(), trailers.clone().map(Box::new)),
            end: End::Whole(data, trailers),
        }
    }
}
