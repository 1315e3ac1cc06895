//! Makes a backend's feeds from PostgreSQL.
