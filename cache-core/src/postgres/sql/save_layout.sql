-- Records the layout that the caches are now right for.
update {{schema}}.state set layout = {{layout}} where term = {{term}};
-- Rows from a dump of another server can have ids that this one has not reached. Restoring the dump
-- changed the layout, so they are dealt with.
delete from {{schema}}.outbox where xid >= pg_snapshot_xmax(pg_current_snapshot())
