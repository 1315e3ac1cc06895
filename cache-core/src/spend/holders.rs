//! Who holds credit from the balances of one budget, and the recall of it.
//!
//! An account makes a *claim* before it takes, and drops it once it has given everything back. A
//! recall waits for the claims that it found to go. Claims only make a refusal right and quick: the
//! balance is safe without them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use super::purse::Purse;
use super::report::Counts;
use crate::hub::Hub;
use crate::key::Key;
use crate::node::{Event, Listener, News, Topic};
use crate::redis::script::{HOLDERS, Request};
use crate::redis::{Remote, Renewal};

const LEASE: Duration = Duration::from_secs(3);

/// How long a recall waits for a holder that is slow or dead.
const RECALL_WAIT: Duration = Duration::from_millis(500);

/// What the budgets of one name on one backend share, whatever their types.
pub(super) struct Holders {
    pub(super) name: Arc<str>,
    pub(super) hub: Arc<Hub>,
    topic: Arc<str>,
    /// By the hash of their key, and then by their address.
    purses: Mutex<BTreeMap<(u64, usize), Arc<Purse>>>,
    /// How many budgets share this.
    pub(super) budgets: AtomicUsize,
    pub(super) counts: Counts,
    /// The accounts' tasks and the statements, which a shutdown waits for.
    pub(super) tasks: TaskTracker,
    pub(super) is_shut_down: AtomicBool,
}

/// One account's place among the [`Holders`].
pub(super) struct Holder {
    holders: Arc<Holders>,
    key: Key,
    purse: Arc<Purse>,
}

impl Holders {
    pub(super) fn new(hub: &Arc<Hub>, name: &str) -> Arc<Self> {
        let holders = Arc::new(Self {
            name: name.into(),
            hub: hub.clone(),
            topic: Topic::reserved("budget", name),
            purses: Mutex::default(),
            budgets: 0.into(),
            counts: Counts::default(),
            tasks: TaskTracker::new(),
            is_shut_down: false.into(),
        });
        let listener = Arc::downgrade(&holders) as Weak<Self>;
        hub.node.listen(Topic::Cache(holders.topic.clone()), listener);
        holders
    }

    pub(super) fn join(self: &Arc<Self>, key: Key, purse: &Arc<Purse>) -> Holder {
        let holder = Holder { holders: self.clone(), key, purse: purse.clone() };
        self.purses.lock().insert(holder.place(), purse.clone());
        holder
    }

    pub(super) fn purses(&self) -> Vec<Arc<Purse>> {
        self.purses.lock().values().cloned().collect()
    }

    /// Those that have a claim on this key.
    fn claiming(&self, key: &Key) -> Vec<Arc<Purse>> {
        let purses = self.purses.lock();
        let of_key = purses.range((key.hash, 0)..=(key.hash, usize::MAX)).map(|(_, purse)| purse);
        of_key.filter(|purse| purse.claim.load(SeqCst) != 0).cloned().collect()
    }

    /// Whether there is nobody to recall from.
    pub(super) fn is_alone(&self) -> bool {
        self.hub.remote.is_none() && self.budgets.load(SeqCst) == 1
    }
}

impl Listener for Holders {
    fn hear(&self, news: News<'_>) {
        if let News::Changed(key) = news {
            self.claiming(key).iter().for_each(|purse| purse.recall());
        }
    }
}

impl Holder {
    fn place(&self) -> (u64, usize) {
        (self.key.hash, Arc::as_ptr(&self.purse).addr())
    }

    fn request(&self, remote: &Remote, action: &str) -> Request {
        HOLDERS.on(&remote.names.key("budget", &self.holders.name, Some(&self.key))).arg(action)
    }

    /// Lets others know that this account may have credit.
    pub(super) async fn claim(&self) {
        if self.purse.claim.load(SeqCst) != 0 {
            return;
        }
        let claim = self.holders.hub.node.nonce();
        self.purse.claim.store(claim, SeqCst);
        if let Some(remote) = &self.holders.hub.remote {
            let request = Arc::new(self.request(remote, "a").arg(claim).millis(LEASE));
            let renewal = Renewal::Request(request.clone());
            remote.keep_lease(claim, renewal, LEASE, cache_options::LONGEST);
            let _ = remote.link.run::<()>(&request).await;
        }
    }

    /// Drops the claim, and gives it if there was one.
    pub(super) fn release(&self) -> Option<u64> {
        let claim = Some(self.purse.claim.swap(0, SeqCst)).filter(|claim| *claim != 0)?;
        if let Some(remote) = &self.holders.hub.remote {
            remote.drop_lease(claim);
            // It is not worth a retry, since the claim soon expires.
            let (request, sender) = (self.request(remote, "d").arg(claim), remote.clone());
            remote.spawn(async move { drop(sender.link.run::<()>(&request).await) });
        }
        Some(claim)
    }

    /// Asks every other holder to give back what it has, and waits until they have.
    pub(super) async fn recall(&self) {
        let (holders, own) = (&self.holders, self.release());
        let event = Event::Changed(holders.topic.clone(), self.key.clone());
        let wait = async {
            let mut awaited = self.claims(Some(&event)).await;
            awaited.retain(|claim| Some(*claim) != own);
            holders.hear(News::Changed(&self.key));
            let mut pause = Duration::from_millis(1);
            while !awaited.is_empty() {
                tokio::time::sleep(pause).await;
                pause = (2 * pause).min(RECALL_WAIT / 16);
                let claims = self.claims(None).await;
                awaited.retain(|claim| claims.contains(claim));
            }
        };
        let _ = tokio::time::timeout(RECALL_WAIT, wait).await;
    }

    /// The claims on the key, as far as they can be known. Redis sends `recall` to those it lists.
    async fn claims(&self, recall: Option<&Event>) -> Vec<u64> {
        let here = self.holders.claiming(&self.key);
        let mut claims: Vec<u64> = here.iter().map(|purse| purse.claim.load(SeqCst)).collect();
        if let Some(remote) = &self.holders.hub.remote {
            let request = match recall {
                Some(event) => {
                    self.request(remote, "r").arg(&remote.names.notices).arg(remote.notice(event))
                }
                None => self.request(remote, "l"),
            };
            claims.extend(remote.link.run::<Vec<u64>>(&request).await.unwrap_or_default());
        }
        claims
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.release();
        self.holders.purses.lock().remove(&self.place());
    }
}
