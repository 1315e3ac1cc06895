//! A real PostgreSQL on a free port.
