-- Makes each committed change to these tables invalidate its cache tags. It can be run again, and
-- then locks only the tables whose tags have changed.
do $install$
declare
    tables constant jsonb := {{tables}};
    -- In it, 1 is a row's tags, 2 their number, 3 the table's patterns, and 4 a setting of its own.
    template constant text := $template$
{{trigger}}$template$;
    entry record;
    member record;
    wanted record;
    root regclass;
    by_row boolean;
    pattern text;
    part text[];
    parts text[];
    tags text[];
    columns text[];
    settings text;
    body text;
    id text;
    kept text[] := '{}';
    stale regprocedure;
begin
    perform pg_advisory_xact_lock({{lock}} + 1);

    if to_regnamespace('{{schema}}') is null then
        create schema {{schema}};
    end if;
    if to_regclass('{{schema}}.outbox') is null then
        -- It has no sequence, which would change what lastval() gives to the writer.
        create table {{schema}}.outbox (
            xid xid8 not null default pg_current_xact_id(),
            at timestamptz not null default clock_timestamp(),
            size integer not null,   -- What it counts for towards the bound.
            tags text[],             -- Null stands for all that the patterns can give.
            patterns text[] not null -- Those of the table that was changed.
        ) with (
            autovacuum_vacuum_scale_factor = 0,
            autovacuum_vacuum_threshold = 5000,
            vacuum_truncate = false
        );
        create index on {{schema}}.outbox (xid);
        -- Without this, a publication of all tables would forbid deletes.
        alter table {{schema}}.outbox replica identity full;

        create table {{schema}}.state (
            only_row boolean primary key default true check (only_row),
            holder text,                                  -- The node that has the lease.
            until timestamptz not null default 'epoch',   -- When the lease ends.
            audience text,                                -- Whom that node's invalidations reach.
            term uuid not null default gen_random_uuid(), -- It changes with the audience.
            backlog bigint,
            oldest timestamptz,
            layout jsonb                                  -- The tables as the feed last saw them.
        );
        insert into {{schema}}.state default values;

        create table {{schema}}.watched (
            name text primary key,
            patterns jsonb not null,
            columns text[] not null,
            nspname name not null,
            relname name not null,
            function name not null
        );
    end if;

    -- While no feed works, this replaces an outbox that is past its bound with one row.
    create or replace function {{schema}}.collapse() returns void language plpgsql as $collapse$
    begin
        if (select until < clock_timestamp() from {{schema}}.state) then
            if (select sum(size) > {{max_tags}} from {{schema}}.outbox) then
                with gone as (
                    delete from {{schema}}.outbox
                    where ctid = any (array(select ctid from {{schema}}.outbox for update skip locked))
                    returning at, patterns
                )
                insert into {{schema}}.outbox (at, size, patterns)
                select min(at), {{max_tags}} + 1, array(select distinct unnest(patterns) from gone)
                from gone having count(*) > 0;
            end if;
        end if;
    exception when serialization_failure then
        -- Someone has deleted rows since this transaction's snapshot. A later writer tries again.
    end
    $collapse$;

    delete from {{schema}}.watched;
    for entry in select key as name, value as patterns from jsonb_each(tables) loop
        root := coalesce(
            to_regclass(quote_ident(entry.name)),
            to_regclass(
                quote_ident(substring(entry.name from '^([^.]+)[.].')) || '.'
                || quote_ident(substring(entry.name from '^[^.]+[.](.+)'))
            )
        );
        if not exists (select from pg_class where oid = root and relkind in ('r', 'p')) then
            raise undefined_table using message = format('there is no table "%s"', entry.name);
        end if;

        tags := '{}';
        columns := '{}';
        for pattern in select jsonb_array_elements_text(entry.patterns) loop
            if pattern !~ '^([{][^{}]+[}]|[^{}])+$' then
                raise invalid_parameter_value using message = format('"%s" is not a tag pattern', pattern);
            end if;
            parts := '{}';
            for part in select regexp_matches(pattern, '[{]([^{}]+)[}]|([^{}]+)', 'g') loop
                if part[1] is null then
                    parts := parts || quote_literal(part[2]);
                elsif exists (
                    select from pg_attribute where attrelid = root and attname = part[1] and attgenerated = 'v'
                ) then
                    raise feature_not_supported using message = format(
                        'triggers cannot see the virtual column "%s" of "%s"; make it STORED', part[1], entry.name
                    );
                elsif exists (
                    select from pg_attribute where attrelid = root and attname = part[1] and attnum > 0
                ) then
                    parts := parts || format('(r.%I::text collate "C")', part[1]);
                    columns := columns || part[1];
                else
                    raise undefined_column
                    using message = format('the table "%s" has no column "%s"', entry.name, part[1]);
                end if;
            end loop;
            tags := tags || array_to_string(parts, ' || ');
        end loop;

        -- The text of a date, a float and the like depends on settings that a writer could change.
        settings := case when exists (
            select from pg_attribute
            where attrelid = root and attname = any (columns)
                and atttypid <> all ('{int2, int4, int8, text, varchar, uuid, bool}'::regtype[])
        ) then
            'set datestyle = iso set timezone = ''UTC'' set intervalstyle = iso_8601
             set extra_float_digits = 1 set bytea_output = hex'
        else '' end;

        -- A statement's triggers fire only on the table that it names, and not for logical replication.
        by_row := exists (select from pg_class where oid = root and relkind = 'p')
            or exists (select from pg_inherits where root in (inhrelid, inhparent))
            or exists (select from pg_subscription_rel where srrelid = root);

        -- New tags get new triggers. Making those waits for the writers that used the old ones.
        id := 'cache_feed_' || left(encode(sha256(convert_to(
            row('{{schema}}', entry.name, tags, by_row)::text, 'UTF8'
        )), 'hex'), 16);
        kept := kept || id;
        body := format(
            template,
            format('array[%s]::text[]', array_to_string(tags, ', ')),
            cardinality(tags),
            array(select jsonb_array_elements_text(entry.patterns)),
            'cache_feed.' || id
        );
        execute format(
            'create or replace function {{schema}}.%I() returns trigger language plpgsql
             security definer set search_path = pg_catalog, pg_temp %s as %L',
            id, settings, body
        );
        insert into {{schema}}.watched
        select entry.name, entry.patterns, columns, nspname, relname, id
        from pg_class join pg_namespace on pg_namespace.oid = relnamespace
        where pg_class.oid = root;

        -- Parents come first, as a partition is given a copy of its parent's trigger for rows.
        for member in
            with recursive tree (relid, depth) as (
                select root::oid, 0
                union
                select inhrelid, depth + 1 from tree join pg_inherits on inhparent = relid
            )
            select relid::regclass, relkind, pg_has_role(relowner, 'usage') as is_ours
            from tree join pg_class on oid = relid
            order by depth
        loop
            for wanted in
                select id || suffix as name, event, scope
                from (values
                    (not by_row, '_insert', 'after insert', 'referencing new table as new_rows'),
                    (not by_row, '_update', 'after update', 'referencing old table as old_rows new table as new_rows'),
                    (not by_row, '_delete', 'after delete', 'referencing old table as old_rows'),
                    (by_row, '_row', 'after insert or update or delete', 'for each row'),
                    (member.relkind <> 'f', '_truncate', 'before truncate', '')
                ) as triggers (applies, suffix, event, scope)
                where applies
            loop
                if not exists (select from pg_trigger where tgrelid = member.relid and tgname = wanted.name) then
                    execute format(
                        'create trigger %I %s on %s %s execute function {{schema}}.%I()',
                        wanted.name, wanted.event, member.relid, wanted.scope, id
                    );
                end if;
                -- It then fires under session_replication_role = replica too.
                if member.is_ours and exists (
                    select from pg_trigger
                    where tgrelid = member.relid and tgname = wanted.name and tgenabled <> 'A'
                ) then
                    execute format('alter table %s enable always trigger %I', member.relid, wanted.name);
                end if;
            end loop;
        end loop;
    end loop;

    for stale in
        select oid from pg_proc
        where pronamespace = to_regnamespace('{{schema}}')
            and prorettype = 'trigger'::regtype and proname <> all (kept)
    loop
        execute format('drop function %s cascade', stale);
    end loop;
end
$install$;
