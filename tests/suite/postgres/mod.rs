//! The feed of changes from PostgreSQL.
