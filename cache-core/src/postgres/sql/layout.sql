-- What the catalog says of the watched tables and their partitions, and what it said before.
-- A catalog row's xmin changes with the row, even if the change is undone afterwards.
with recursive roots as (
    select watched.*, pg_class.oid as root, to_regproc('{{schema}}.' || function)::oid as function_id
    from {{schema}}.watched
    left join pg_namespace using (nspname)
    left join pg_class on relnamespace = pg_namespace.oid and pg_class.relname = watched.relname
), tree (name, relid, link) as (
    select name, root, '' from roots where root is not null
    union
    select name, inhrelid, pg_inherits.xmin::text from tree join pg_inherits on inhparent = relid
), members as (
    select name, relid, relid = root as is_root, relfilenode, relkind, link, triggers.*,
        -- A crash empties an unlogged table, and resets the statistics too.
        case relpersistence when 'u' then date_part('epoch', pg_stat_get_bgwriter_stat_reset_time()) end as crash,
        (select string_agg(concat_ws(':', attname, attnum, atttypid, atttypmod), ' ' order by attnum)
         from pg_attribute where attrelid = root and attname = any (columns)) as columns,
        function, patterns
    from (select name, relid, max(link) as link from tree group by name, relid) tree
    join roots using (name)
    join pg_class on pg_class.oid = relid
    cross join lateral (
        -- In tgtype, 1 is for each row and 32 is TRUNCATE.
        select count(*) filter (where tgtype & 33 = 1) as for_rows,
            count(*) filter (where tgtype & 33 = 0) as for_statements,
            string_agg(oid || ':' || xmin, ' ' order by oid) filter (where tgtype & 32 = 0) as writes,
            string_agg(oid || ':' || xmin, ' ') filter (where tgtype & 32 = 32) as truncates
        from pg_trigger
        -- Logical replication fires only those that are enabled ALWAYS.
        where tgrelid = relid and tgfoid = function_id and (
            tgenabled = 'A'
            or tgenabled = 'O' and not exists (select from pg_subscription_rel where srrelid in (relid, root))
        )
    ) triggers
)
select json_build_object(
    'before', (select layout from {{schema}}.state),
    'now', json_build_object(
        'term', (select term from {{schema}}.state),
        'members', (
            select coalesce(json_object_agg(function || '/' || relid, json_build_object(
                'id', relid::bigint,
                'is_local_child', not is_root and relkind <> 'f',
                'definition', concat_ws(' / ', link, columns, writes, crash),
                'patterns', patterns,
                'file', relfilenode::bigint,
                'truncate_trigger', truncates
            )), '{}')
            from members
        )
    ),
    'missing_tables', array(select name from roots where root is null),
    'missing_columns', array(
        select array[name, wanted] from roots, unnest(columns) wanted
        where root is not null
            and not exists (select from pg_attribute where attrelid = root and attname = wanted)
    ),
    'unwatched_tables', array(
        select distinct name from members
        where for_rows = 0 and (
            for_statements < 3
            or exists (select from pg_inherits where relid in (inhrelid, inhparent))
            or exists (select from pg_subscription_rel where srrelid = relid)
        )
    )
)
