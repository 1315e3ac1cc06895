//! Patterns such as `item:{id}`, each of which stands for many tags.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::recent::Moment;
use super::{TagId, Target};
use crate::clock::Instant;
use crate::key::Key;

/// A name in braces stands for any text.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Pattern(pub(crate) Arc<str>);

impl TagId {
    /// Every tag that the pattern can give. One without braces gives only itself.
    pub(crate) fn of_pattern(pattern: &str) -> Self {
        if pattern.contains('{') {
            Self::Matching(Pattern(pattern.into()))
        } else {
            Self::Named(Key::of_text(pattern))
        }
    }
}

impl Pattern {
    /// A tag whose text is not known, as that of a very long one is not, may be any.
    pub(crate) fn covers(&self, target: &Target) -> bool {
        let Target::Tag(TagId::Named(tag)) = target else { return false };
        tag.as_text().is_none_or(|text| self.matches(&text))
    }

    fn matches(&self, text: &str) -> bool {
        let mut literals = self.0.split(['{', '}']).step_by(2);
        let mut rest = literals.next().and_then(|first| text.strip_prefix(first));
        let mut last = "";
        for literal in literals {
            rest = rest.and_then(|rest| rest.split_once(last)).map(|(_, after)| after);
            last = literal;
        }
        rest.is_some_and(|rest| rest.ends_with(last))
    }
}

/// When this node last learnt that each pattern was invalidated.
#[derive(Default)]
pub(super) struct RecentPatterns(RwLock<HashMap<Pattern, Moment>>);

impl RecentPatterns {
    /// Also forgets what is older than `keep_for`.
    pub(super) fn record(&self, pattern: &Pattern, moment: Moment, keep_for: Duration) {
        let mut moments = self.0.write();
        moments.retain(|_, (at, _)| moment.0 < *at + keep_for);
        let known = moments.entry(pattern.clone()).or_insert(moment);
        *known = moment.max(*known);
    }

    /// The latest of the patterns that `counts` accepts.
    pub(super) fn last(&self, counts: impl Fn(&Pattern) -> bool) -> Moment {
        let moments = self.0.read();
        let counted = moments.iter().filter(|(pattern, _)| counts(pattern));
        counted.map(|(_, moment)| *moment).max().unwrap_or((Instant::LONG_AGO, 0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn covers(pattern: &str, tag: &str) -> bool {
        Pattern(pattern.into()).covers(&Target::Tag(TagId::Named(Key::of_text(tag))))
    }

    #[test]
    fn a_pattern_covers_every_tag_that_it_can_give() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut text = || -> String {
            (0..rng.usize(..4)).map(|_| rng.choice(['a', 'b', ':', 'é']).unwrap()).collect()
        };
        for _ in 0..10_000 {
            let [first, one, middle, other, last] = [(); 5].map(|()| text());
            let pattern = format!("{first}{{one}}{middle}{{other}}{last}");
            let tag = format!("{first}{one}{middle}{other}{last}");
            assert!(covers(&pattern, &tag), "{pattern} {tag}");
        }
        assert!(covers("item:{id}", &format!("item:{}", "7".repeat(5000))));
    }

    #[test]
    fn a_pattern_spares_the_tags_that_it_cannot_give() {
        for (pattern, tag) in [
            ("item:{id}", "items:7"),
            ("item:{id}", "an item:7"),
            ("{shop}:items", "7:items:1"),
            ("shop:{shop}:item:{id}", "shop:1:order:2"),
            ("ab{x}ba", "aba"),
            ("{x}a{y}a", "a"),
        ] {
            assert!(!covers(pattern, tag), "{pattern} {tag}");
        }
    }
}
