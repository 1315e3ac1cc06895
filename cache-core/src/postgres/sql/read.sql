-- The changes of the transactions that had not committed as of the snapshot `since`. If their tags
-- are past the bound, it gives the patterns of their tables instead.
-- Transactions commit out of order, so a cursor must be a whole snapshot.
with all_changes as not materialized (
    select at, size, tags, patterns from {{schema}}.outbox
    where xid >= pg_snapshot_xmax({{since}}) and xid < pg_snapshot_xmax(pg_current_snapshot())
        or xid = any (array(select pg_snapshot_xip({{since}})))
), changes as materialized (
    select * from all_changes limit {{max_tags}} + 1
), totals as (
    select count(*), max(at) as at, coalesce(sum(size), 0) <= {{readable}} as fits from changes
)
select json_build_object(
    'term', (select term from {{schema}}.state),
    'snapshot', pg_current_snapshot()::text,
    'read_at', greatest(at, clock_timestamp()),
    'count', count,
    'tags', array(select distinct unnest(tags) from changes where fits),
    'patterns', case
        when fits then array(select distinct unnest(patterns) from changes where tags is null)
        else array(select distinct unnest(patterns) from (select distinct patterns from all_changes) tables)
    end
)
from totals
