//! Follows PostgreSQL: a committed change invalidates by itself.
