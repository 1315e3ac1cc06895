-- The tags of the transactions that had not committed as of the snapshot `since`, or null if they
-- are past the bound. Transactions commit out of order, so a cursor must be a whole snapshot.
with changes as materialized (
    select at, size, tags from {{schema}}.outbox
    where xid >= pg_snapshot_xmax({{since}}) and xid < pg_snapshot_xmax(pg_current_snapshot())
        or xid = any (array(select pg_snapshot_xip({{since}})))
    limit {{max_tags}} + 1
)
select json_build_object(
    'term', (select term from {{schema}}.state),
    'snapshot', pg_current_snapshot()::text,
    'read_at', greatest(max(at), clock_timestamp()),
    'count', count(*),
    'tags', case when coalesce(sum(size), 0) <= {{readable}} then
        array(select distinct unnest(tags) from changes)
    end
)
from changes
