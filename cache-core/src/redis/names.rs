//! The names of keys and channels. Each is `NAMESPACE:KIND/REST`, and no two things share one.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::key::Key;
use crate::node::{TagId, Target};

/// The separators, and the braces that would steer a key to another Cluster slot.
const IN_NAMES: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'#').add(b'{').add(b'}');
const IN_NAMESPACES: &AsciiSet = &IN_NAMES.add(b'/');

pub(crate) struct Names {
    namespace: String,
    /// Where every node hears of invalidations and ended leases.
    pub(crate) notices: String,
}

impl Names {
    /// For keys that never leave the process.
    pub(crate) const NONE: &Self = &Self { namespace: String::new(), notices: String::new() };

    pub(super) fn new(namespace: &str, database: i64) -> Self {
        let namespace = utf8_percent_encode(namespace, IN_NAMESPACES).to_string();
        // All databases share the channels.
        Self { notices: format!("{namespace}:notices/{database}"), namespace }
    }

    /// What the nodes that hear each other have in common: the namespace, and any database but 0.
    #[cfg(feature = "postgres")]
    pub(crate) fn fleet(&self) -> String {
        match self.notices.rsplit_once('/') {
            Some((_, database)) if database != "0" => format!("{}/{database}", self.namespace),
            _ => self.namespace.clone(),
        }
    }

    /// Where one node hears its own heartbeat, and of permits that it was handed.
    pub(crate) fn inbox(&self, node: u64) -> String {
        format!("{}/{node:016x}", self.notices)
    }

    pub(crate) fn key(&self, kind: &str, name: &str, key: Option<&Key>) -> String {
        let mut text = String::with_capacity(96);
        text.extend(
            [&self.namespace, ":", kind, "/"]
                .into_iter()
                .chain(utf8_percent_encode(name, IN_NAMES)),
        );
        if let Some(key) = key {
            text.push('#');
            key.write_text(&mut text);
        }
        text
    }

    pub(crate) fn entry(&self, cache: &str, key: &Key) -> String {
        self.key("cache", cache, Some(key))
    }

    /// A node's mark on one master. On a Cluster, `hash_tag` picks the master.
    pub(super) fn mark(&self, node: u64, hash_tag: u32) -> String {
        format!("{}:node/{node:016x}{{{hash_tag}}}", self.namespace)
    }

    fn tag(&self, id: &TagId) -> String {
        match id {
            TagId::All | TagId::Matching(_) => self.key("all", "", None),
            TagId::Cache(cache) => self.key("cache", cache, None),
            TagId::Named(tag) => self.key("tag", "", Some(tag)),
        }
    }

    pub(crate) fn of(&self, target: &Target) -> String {
        match target {
            Target::Entry(cache, key) => self.entry(cache, key),
            Target::Tag(id) => self.tag(id),
            Target::Preload(name) => self.key("preload", name, None),
        }
    }
}
