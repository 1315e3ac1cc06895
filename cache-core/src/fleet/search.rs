//! Carries a search to every node, and their answers back.
//!
//! Redis has no index from a tag to its entries, since that would cost every write. So the nodes
//! look through their local tiers. The question and each answer are fields of one short-lived hash.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::members::Members;
use super::{Match, Matches, Question, Signal, Subject, encode, id_text, post};
use crate::RedisError;
use crate::key::Key;
use crate::redis::Remote;
use crate::redis::script::Request;

/// How long the other nodes have to answer.
const PATIENCE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(20);
const LIFE: Duration = Duration::from_secs(15);
const QUESTION: &str = "q";

/// How many searches a node looks through its entries for at once.
const MAX_SCANS: usize = 2;

type Answer = Vec<(Subject, Match)>;

pub(crate) struct Searches {
    scans: Arc<Semaphore>,
}

impl Default for Searches {
    fn default() -> Self {
        Self { scans: Arc::new(Semaphore::new(MAX_SCANS)) }
    }
}

impl Searches {
    /// Runs `scan` away from the runtime's threads. Gives `None` if the node is too busy with others.
    pub(crate) async fn scan(
        &self,
        scan: impl FnOnce() -> Matches + Send + 'static,
    ) -> Option<Answer> {
        let turn = tokio::time::timeout(PATIENCE, self.scans.clone().acquire_owned()).await.ok()?;
        let matches = tokio::task::spawn_blocking(move || (scan(), turn).0).await.ok()?;
        Some(matches.by_subject.into_iter().collect())
    }

    /// The answers of the other nodes by their ids, and the number of those that gave none.
    pub(crate) async fn ask(
        remote: &Remote,
        question: &Question,
    ) -> Result<(Vec<(String, Answer)>, usize), RedisError> {
        let id = Key::of_text(&id_text(remote.node.nonce()));
        let key = redis_key(remote, &id);
        post(remote, &key, QUESTION, &encode(question), LIFE).await?;
        // A node that has just started only listens, and one that is cut off is only listed.
        let (listening, listed) =
            tokio::try_join!(Signal::Search.send(remote, id), Members::list(remote))?;
        let expected = listening.saturating_sub(remote.is_subscribed().into()).max(listed.len());

        let (deadline, fields) = (remote.node.clock.now() + PATIENCE, Request::command("HKEYS"));
        let fields = fields.arg(&key);
        let mut nodes: Vec<String> = Vec::new();
        while nodes.len() < expected && remote.node.clock.now() < deadline {
            tokio::time::sleep(POLL).await;
            nodes = remote.link.run(&fields).await?;
            nodes.retain(|field| field != QUESTION);
        }
        let mut answers = Vec::new();
        if !nodes.is_empty() {
            let read = Request::command("HMGET").arg(&key).arg(&nodes);
            let encoded: Vec<Option<Vec<u8>>> = remote.link.transfer(&read).await?;
            for (node, bytes) in nodes.into_iter().zip(encoded) {
                if let Ok(answer) = rmp_serde::from_slice(&bytes.unwrap_or_default()) {
                    answers.push((node, answer));
                }
            }
        }
        let unanswered = expected.saturating_sub(answers.len());
        Ok((answers, unanswered))
    }

    /// The question of another node's search, unless it has expired.
    pub(crate) async fn question(remote: &Remote, id: &Key) -> Option<Question> {
        let read = Request::command("HGET").arg(redis_key(remote, id)).arg(QUESTION);
        let bytes: Option<Vec<u8>> = remote.link.run(&read).await.ok()?;
        rmp_serde::from_slice(&bytes?).ok()
    }

    pub(crate) async fn answer(remote: &Remote, id: &Key, answer: &Answer) {
        let node = id_text(remote.node.id);
        // If this fails, the node that asked counts this one as not having answered.
        let _ = post(remote, &redis_key(remote, id), &node, &encode(answer), LIFE).await;
    }
}

fn redis_key(remote: &Remote, id: &Key) -> String {
    remote.names.key("fleet", "search", Some(id))
}
