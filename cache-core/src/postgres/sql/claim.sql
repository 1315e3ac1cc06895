-- Takes or renews the lease if it can, and then reports the state. The holder measures the backlog
-- for all nodes.
update {{schema}}.state set
    holder = {{node}},
    until = clock_timestamp() + {{lease}}::interval,
    term = case when audience = {{audience}} then term else gen_random_uuid() end,
    audience = {{audience}},
    (backlog, oldest) = (
        select count(*), min(at) from (select at from {{schema}}.outbox limit 1000000) waiting
    )
where holder = {{node}}
    or until < clock_timestamp()
    or until > clock_timestamp() + 2 * {{lease}}::interval; -- The clock was set back.

select json_build_object(
    'is_held', coalesce(holder = {{node}}, false),
    'is_ours', coalesce(audience = {{audience}}, false),
    'term', term,
    'until', until,
    'installed', (select coalesce(json_object_agg(name, patterns), '{}') from {{schema}}.watched),
    'backlog', backlog,
    'lag_seconds', greatest(date_part('epoch', clock_timestamp() - oldest), 0)
)
from {{schema}}.state
