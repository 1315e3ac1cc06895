//! Notices about the fleet itself.
//!
//! Release 0.1 takes a kind of notice that it does not know for a gap. So a signal travels as the
//! change of an entry, in a cache with a reserved name, which those nodes ignore.

use std::sync::{Arc, Weak};

use crate::RedisError;
use crate::key::Key;
use crate::node::{Event, Listener, News, Node, Topic};
use crate::redis::Remote;
use crate::redis::script::Request;

#[derive(Clone, Copy)]
pub(crate) enum Signal {
    /// Some node serves the admin API, so every node should report.
    Report,
    /// A cache was turned off or on.
    Switched,
    /// A search waits for answers. The key is its id.
    Search,
}

impl Signal {
    fn name(self) -> Arc<str> {
        let name = match self {
            Self::Report => "report",
            Self::Switched => "switched",
            Self::Search => "search",
        };
        Topic::reserved("fleet", name)
    }

    pub(super) fn notice(self, remote: &Remote, key: Key) -> Vec<u8> {
        remote.notice(&Event::Changed(self.name(), key))
    }

    /// Gives the number of nodes that it was sent to, which counts this one.
    pub(super) async fn send(self, remote: &Remote, key: Key) -> Result<usize, RedisError> {
        let publish = Request::command("PUBLISH").arg(&remote.names.notices);
        remote.link.run(&publish.arg(self.notice(remote, key))).await
    }

    /// `hear` gets the key of each signal from another node, and `None` if one may have been missed.
    pub(crate) fn subscribe(
        self,
        node: &Node,
        hear: impl Fn(Option<&Key>) + Send + Sync + 'static,
    ) -> Arc<Subscriber> {
        let subscriber = Arc::new(Subscriber(Box::new(hear)));
        node.listen(Topic::Cache(self.name()), Arc::downgrade(&subscriber) as Weak<Subscriber>);
        subscriber
    }
}

type Hear = dyn Fn(Option<&Key>) + Send + Sync;

/// Hears one signal until it is dropped.
pub(crate) struct Subscriber(Box<Hear>);

impl Listener for Subscriber {
    fn hear(&self, news: News<'_>) {
        match news {
            News::Changed(key) => self.0(Some(key)),
            News::Gap => self.0(None),
            _ => {}
        }
    }
}
