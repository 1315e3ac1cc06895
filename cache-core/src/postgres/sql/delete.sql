-- Deletes what read.sql gave, and nothing that has committed since. It never waits for a writer.
delete from {{schema}}.outbox where ctid = any (array(
    select ctid from {{schema}}.outbox
    where (
            xid >= pg_snapshot_xmax({{since}}) and xid < pg_snapshot_xmax({{snapshot}})
            or xid = any (array(select pg_snapshot_xip({{since}})))
        )
        and pg_visible_in_snapshot(xid, {{snapshot}})
        -- After a failover behind a pooler, the same ids can belong to new transactions.
        and at <= {{read_at}}
        and (select term from {{schema}}.state) = {{term}}
    for update skip locked
))
